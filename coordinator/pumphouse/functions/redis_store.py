"""The `CallStore` in the home group's Redis. Its fence is the shard's own lease."""

from collections.abc import Sequence
from typing import Any

import msgpack

from pumphouse.coordination.group import Group
from pumphouse.coordination.keys import Partition, own_id
from pumphouse.coordination.scripts import Reply, refusal
from pumphouse.errors import Transient
from pumphouse.fencing import Token
from pumphouse.functions import calls as limits
from pumphouse.functions.calls import FAILED, QUEUED, Call, Counts, Queue


class RedisCallStore:
    """Keeps one queue's calls in Redis, through the calls_*.lua scripts."""

    def __init__(self, home: Group, queue: Queue) -> None:
        self._scripts = home.scripts
        self._queue = queue

    def submit(self, calls: Sequence[Call]) -> int | None:
        reply = self._run(
            "calls_submit",
            list(map(_entry, calls)),
            most_calls=limits.MAX_PENDING_CALLS,
            most_bytes=limits.MAX_PENDING_BYTES,
            most_failed=limits.MAX_DEAD_CALLS,
            most_kept=limits.MAX_KEPT_BYTES,
        )
        if reply.get("missing"):
            raise Transient("queue_missing", f"Redis no longer has {self._queue.name}.")
        return reply.get("receipt")

    def look(self, keys: Sequence[str]) -> list[Call | None]:
        return [Call.decode(each) if each else None for each in self._read(keys=keys)]

    def pending(self, shard: int, limit: int) -> list[Call]:
        records = self._read(shard=shard, limit=limit, most_bytes=limits.MAX_READ_BYTES)
        return list(map(Call.decode, records))

    def failed(self) -> list[Call]:
        return list(map(Call.decode, self._read(failed=True)))

    def counts(self) -> Counts:
        return Counts(*self._read())

    def fence(self, shard: int, token: Token) -> None:
        pass

    def record(self, shard: int, token: Token, calls: Sequence[Call]) -> None:
        entries = [
            (e.key, e.state in QUEUED, e.state in FAILED, e.kept_until, e.encode(), len(e.argument))
            for e in calls
        ]
        name = self._queue.name
        pin = {"id": own_id(name), "role": Partition(name, shard=shard).role} | vars(token)
        if refused := refusal(self._run("calls_record", entries, shard=shard, **pin)):
            raise refused

    def revive(self, calls: Sequence[Call]) -> None:
        self._run("calls_maintain", list(map(_entry, calls)), revive=True)

    def forget(self, keys: Sequence[str]) -> None:
        self._run("calls_maintain", [_entry(each) for each in self.look(keys) if each], forget=True)

    def release(self, mark: str) -> None:
        while self._run("calls_maintain", [], mark=mark).get("more"):
            pass

    def clear(self) -> None:
        """Do nothing: the keys are deleted with the service's."""

    def _read(self, **arguments: Any) -> Any:
        return self._scripts.run_raw("calls_read", {"pipeline": self._queue.name} | arguments)

    def _run(self, script: str, entries: Sequence[object], **arguments: Any) -> Reply:
        queue = self._queue
        # A sink releases its calls as it goes, so their size need not be counted.
        arguments |= {
            "pipeline": queue.name,
            "queue": queue.id,
            "weighed": not queue.belongs_to_sink,
        }
        # Redis's msgpack predates the type for bytes.
        return self._scripts.run(script, arguments, msgpack.packb(entries, use_bin_type=False))


def _entry(call: Call) -> tuple[str, int, str, bytes, int]:
    return call.key, call.shard, call.kept_until, call.encode(), len(call.argument)
