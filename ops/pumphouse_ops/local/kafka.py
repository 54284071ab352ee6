"""librdkafka's mock cluster, which speaks Kafka's protocol on loopback, in this process."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, Self

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition

from pumphouse_workers.drivers.kafka import QUIET


class MockKafka:
    """A mock broker. It creates topics on demand, with four partitions that keep 5 MB each."""

    def __enter__(self) -> Self:
        settings: dict[str, Any] = {"test.mock.num.brokers": 1, "logger": QUIET}
        self._host = Producer(settings)
        (broker,) = self._host.list_topics(timeout=10).brokers.values()
        self.brokers = f"{broker.host}:{broker.port}"
        self.url = f"kafka://{self.brokers}"
        return self

    def __exit__(self, *_: object) -> None:
        self._host.close()

    def topics(self) -> list[str]:
        return sorted(self._host.list_topics(timeout=10).topics)

    def read(
        self, wanted: Callable[[str], bool], offsets: dict[Any, int] | None = None
    ) -> Iterator[Any]:
        """Yield the messages that the wanted topics hold after `offsets`, and advance `offsets`."""
        offsets = {} if offsets is None else offsets
        waiting = {
            (name, number)
            for name, topic in self._host.list_topics(timeout=10).topics.items()
            for number in topic.partitions
            if wanted(name)
        }
        settings: dict[str, Any] = {
            "bootstrap.servers": self.brokers,
            "group.id": secrets.token_hex(4),
            "enable.partition.eof": True,
            "enable.auto.commit": False,
            "auto.offset.reset": "error",
            "fetch.wait.max.ms": 5,
            "logger": QUIET,
        }
        with closing(Consumer(settings)) as consumer:
            consumer.assign(
                [TopicPartition(*each, offsets.get(each, OFFSET_BEGINNING)) for each in waiting]
            )
            while waiting:
                message: Any = consumer.poll(30)
                error = message.error() if message is not None else None
                if message is None or (error and error.code() != KafkaError._PARTITION_EOF):
                    raise RuntimeError(f"the mock cluster could not be read: {error}")
                partition = (message.topic(), message.partition())
                if error:
                    waiting.discard(partition)
                else:
                    offsets[partition] = message.offset() + 1
                    yield message
