"""The transport and the checkpoint store of a Redis Streams sink, which share one Lua script."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.resources import files
from typing import Any, TypeVar

import msgpack
import redis

from pumphouse import positions
from pumphouse.coordination import connection
from pumphouse.errors import Blocked, Transient
from pumphouse.fencing import FencedOut, Token
from pumphouse.formats import checkpoint_codec
from pumphouse.positions import Position
from pumphouse.progress import Checkpoint, CheckpointDelta
from pumphouse.tables import Table
from pumphouse_workers.events.event import MESSAGE_OPS, Event
from pumphouse_workers.events.messages import Format, Message
from pumphouse_workers.events.sink import Transport
from pumphouse_workers.protocols import ConnectorContext
from pumphouse_workers.stores.fencing import fenced

T = TypeVar("T")
_SCRIPT = (files(__package__) / "append.lua").read_text("utf-8")


def call(action: Callable[[], T]) -> T:
    """Run a Redis command with no retry. Its errors name the sink, and not the cluster's Redis."""
    try:
        return connection.call(action, deadline_seconds=0)
    except Transient as error:
        cause = f"The sink's {error.cause}"
        if error.code == "redis_denied":
            raise Blocked("sink_login", cause, error.remedy, recheck=True) from None
        remedy = "Check its host and port." if error.code == "redis_unreachable" else error.remedy
        raise Transient(error.code.replace("redis", "sink"), cause, remedy) from None


def checkpoint_key(pipeline_id: str, sink: str) -> str:
    return f"pumphouse-sink:{pipeline_id}:{sink}"


def read_fields(client: redis.Redis, key: str | bytes) -> checkpoint_codec.Fields:
    fields: Any = call(partial(client.hgetall, key))
    return checkpoint_codec.decoded(fields)


def token_of(fields: checkpoint_codec.Fields) -> Token | None:
    return Token(*json.loads(fields["token"])) if "token" in fields else None


class Streams(Transport):
    """Appends events and moves the checkpoint atomically. It is also the `CheckpointStore`.

    A change is appended at once, and skipped on a replay by the position last appended.
    A backfill's rows come again under other positions, so they wait for their cursor's commit.
    A `schema` event that has a change's position is appended with that change.
    """

    max_events = 2000
    max_bytes = 4 * 2**20

    def __init__(
        self,
        client: redis.Redis,
        context: ConnectorContext,
        message_format: Format,
        stream_of: Callable[[Table], str],
        max_length: int | None,
    ) -> None:
        super().__init__(context, message_format)
        self._client = client
        self._script = client.register_script(_SCRIPT)
        self._stream_of = stream_of
        self._max_length = max_length or 0
        self._key = checkpoint_key(context.pipeline_id, context.sink or "")
        self._seen: dict[str, str] = {}
        self._buffered: list[Message] = []

    def fence(self) -> Checkpoint:
        fields, token = read_fields(self._client, self._key), self.context.token
        checkpoint, stored = checkpoint_codec.checkpoint(fields), token_of(fields)
        if stored and not token.may_replace(stored):
            raise FencedOut(stored)
        self.context.confirm()
        self._seen = {name: fields.get(name, "") for name in ("token", "appended", "position")}
        mine = json.dumps([token.placement, token.epoch, token.nonce])
        self._run([], {"token": mine, "pipeline": self.context.pipeline})
        return checkpoint

    def advance(self, position: Position, delta: CheckpointDelta) -> None:
        buffered, self._buffered = self._buffered, []
        self._run(buffered, *checkpoint_codec.changed_fields(position, delta))

    def encode(self, event: Event) -> list[Message]:
        if event.position <= self._seen["appended"] and not positions.is_boundary(event.position):
            return []
        return self.format.messages(event)

    def target_of(self, table: Table) -> str:
        return self._stream_of(table)

    def send(self, messages: Sequence[Message], retry_id: str) -> None:
        self._buffered += messages
        if messages and messages[-1].event.committed_at is not None:
            buffered, self._buffered = self._buffered, []
            self._run(buffered, {"appended": messages[-1].event.position})

    def close(self) -> None:
        self._client.close()

    def _run(
        self, messages: Sequence[Message], fields: Mapping[str, str], dropped: Sequence[str] = ()
    ) -> None:
        """Append the messages and update the checkpoint's fields, unless we are fenced out."""
        streams: dict[str, int] = {}
        numbers: dict[tuple[str, bool], int] = {}
        heads: dict[bytes, int] = {}
        # Debezium Server's word for a null.
        null = b"default" if self.format.debezium else b"null"
        entries = []
        for event, key, body, head in messages:
            aside = self.format.debezium and event.op in MESSAGE_OPS
            if (stream := numbers.get((event.table.qualified, aside))) is None:
                name = f"{self.format.pipeline}.message" if aside else self._stream_of(event.table)
                stream = streams.setdefault(name, len(streams) + 2)
                numbers[event.table.qualified, aside] = stream
            number = heads.setdefault(head, len(heads) + 1)
            entries.append((stream, event.id, key or null, number, body or null))
        arguments = {f"seen_{name}": value for name, value in self._seen.items()}
        more = {"fields": fields, "dropped": dropped, "max_length": self._max_length}
        # Redis's msgpack predates the type for bytes.
        pack = partial(msgpack.packb, use_bin_type=False)
        values: list[str | bytes] = [
            json.dumps(arguments | more),
            pack(list(heads)) + pack(entries),
        ]
        _check(call(lambda: self._script([self._key, *streams], values)).decode())
        self._seen |= {name: fields[name] for name in self._seen.keys() & fields.keys()}


def _check(outcome: str) -> None:
    if outcome == "fenced":
        raise fenced()
    if outcome == "denied":
        cause = "The sink's Redis does not let this user run XADD, HSET and HDEL."
        raise Blocked("sink_denied", cause, "Allow them in its ACL.", recheck=True)
    if outcome != "done":
        raise not_a_stream(outcome.removeprefix("occupied "))


def not_a_stream(key: str) -> Blocked:
    return Blocked(
        "target_mismatch",
        f"Key {key} at the sink is not a stream.",
        "Delete it or change the sink's `target`. Then apply the file.",
    )
