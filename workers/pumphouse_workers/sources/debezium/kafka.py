"""Reads Kafka's partitions. It joins no group, and commits no offset."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from pumphouse.secrets import Secrets
from pumphouse.upstream_offsets import PartitionOffset
from pumphouse_workers.drivers.kafka import Client
from pumphouse_workers.sources.debezium.lanes import READ_BYTES, SAMPLED, Record
from pumphouse_workers.sources.read_only.assembler import HistoryLost

_FIXED = {
    "enable.auto.commit": "false",
    "auto.offset.reset": "error",
    "enable.partition.eof": "true",
    "isolation.level": "read_committed",
}
_DEFAULTS = {
    "group.id": "pumphouse",
    "queued.max.messages.kbytes": "16384",
    "fetch.wait.max.ms": "100",
    "fetch.queue.backoff.ms": "10",
}
_TIMEOUT_SECONDS = 5
_OFFSET_GONE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)


def client(url: str, config: Mapping[str, Any], secrets: Secrets) -> Client:
    return Client(url, config, secrets, _DEFAULTS, _FIXED)


class KafkaReader:
    """The `Reader` for Kafka."""

    def __init__(self, settings: Client) -> None:
        self._client = settings
        self._consumer = settings.make(Consumer)
        self._partitions: dict[str, list[int]] = {}
        self._following: set[str] = set()

    def topics(self) -> list[str]:
        with self._explained():
            listed = self._consumer.list_topics(timeout=_TIMEOUT_SECONDS).topics
        self._partitions = {name: sorted(topic.partitions) for name, topic in listed.items()}
        return sorted(listed)

    def sample(self, topics: Sequence[str]) -> list[Record]:
        found: list[Record] = []
        spans = {lane: span for lane, span in self.spans(topics).items() if span[1] > span[0]}
        for starts in (
            {lane: first for lane, (first, _) in spans.items()},
            {lane: max(first, end - SAMPLED) for lane, (first, end) in spans.items()},
        ):
            self._consumer.assign([_partition(lane, at) for lane, at in starts.items()])
            while starts and (records := self.read(_TIMEOUT_SECONDS)):
                for each in (record for record in records if record.lane in starts):
                    found.append(each)
                    if each.offset + 1 >= min(starts[each.lane] + SAMPLED, spans[each.lane][1]):
                        del starts[each.lane]
                        self._consumer.incremental_unassign([_partition(each.lane, 0)])
        return found

    def check(self, lanes: Mapping[str, PartitionOffset]) -> None:
        topics = {lane.rpartition("/")[0] for lane in lanes}.intersection(self.topics())
        starts = {}
        for lane, (first, end) in self.spans(sorted(topics)).items():
            known = lanes.get(lane) or PartitionOffset(0)
            if known.offset > end:
                raise _made_again(lane)
            if known.cursor and (offset := int(known.cursor.split()[0])) >= first:
                starts[lane] = offset
        with self._explained():
            self._consumer.incremental_assign([_partition(*each) for each in starts.items()])
        while starts:
            if not (records := self.read(_TIMEOUT_SECONDS)):
                raise self._client.explain(KafkaError(KafkaError._TIMED_OUT), "source")
            for each in (record for record in records if record.lane in starts):
                # Where another offset comes first, compaction has taken the record.
                is_same = each.stamp in ("", lanes[each.lane].cursor)
                if starts.pop(each.lane) == each.offset and not is_same:
                    raise _made_again(each.lane)
                self._consumer.incremental_unassign([_partition(each.lane, 0)])

    def follow(self, topics: Sequence[str], lanes: Mapping[str, PartitionOffset]) -> None:
        new = [lane for lane in self._lanes(topics) if lane not in self._following]
        with self._explained():
            self._consumer.incremental_assign(
                [_partition(e, lanes[e].offset if e in lanes else 0) for e in new]
            )
        self._following.update(new)

    def read(self, timeout_seconds: float) -> list[Record]:
        records, room = list[Record](), READ_BYTES
        with self._explained():
            while room > 0:
                message = self._consumer.poll(0 if records else timeout_seconds)
                if message is None:
                    break
                lane = f"{message.topic()}/{message.partition()}"
                offset, error = message.offset() or 0, message.error()
                if error is None:
                    stamp = f"{offset} {message.timestamp()[1]}"
                    records.append(Record(lane, offset, message.key(), message.value(), "", stamp))
                    room -= len(message) + 100
                elif error.code() == KafkaError._PARTITION_EOF:
                    if offset > 0:
                        records.append(Record(lane, offset - 1, None, None))
                elif error.code() in _OFFSET_GONE:
                    raise HistoryLost(f"Kafka no longer has the checkpoint of {lane}.")
                else:
                    raise KafkaException(error)
        return records

    def is_alone(self, lane: str) -> bool:
        return len(self._partitions[lane.rpartition("/")[0]]) == 1

    def close(self) -> None:
        self._consumer.close()

    def _lanes(self, topics: Sequence[str]) -> list[str]:
        return [f"{topic}/{number}" for topic in topics for number in self._partitions[topic]]

    def spans(self, topics: Sequence[str]) -> dict[str, tuple[int, int]]:
        with self._explained():
            offsets = self._consumer.get_watermark_offsets
            return {
                lane: offsets(_partition(lane, 0), timeout=_TIMEOUT_SECONDS)
                for lane in self._lanes(topics)
            }

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            self._consumer.poll(0)
            raise self._client.explain(error.args[0], "source") from None


def _made_again(lane: str) -> HistoryLost:
    return HistoryLost(f"Kafka has other records in {lane}, so it was restored or made again.")


def _partition(lane: str, offset: int) -> TopicPartition:
    topic, _, number = lane.rpartition("/")
    return TopicPartition(topic, int(number), offset)
