"""A call, and the store that keeps it from its submission until its result has expired."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeAlias

from pumphouse.fencing import Token
from pumphouse.formats import ArrayCodec, stored

#: Fixed, since another number would put an entity's pending calls into two shards.
SHARDS = 16
MAX_PENDING_CALLS = MAX_DEAD_CALLS = 10_000
MAX_PENDING_BYTES = 64 * 2**20
#: The limit for dead letters, which in Redis counts results too.
MAX_KEPT_BYTES = 256 * 2**20
MAX_READ_BYTES = 8 * 2**20
MAX_VALUE_BYTES = 4 * 2**20

#: `stored` has its result and waits for its callback. `halted` has run out of retries, and keeps
#: its place in the queue, for a sink that then blocks.
State: TypeAlias = Literal["pending", "stored", "halted", "completed", "dead"]
QUEUED: tuple[State, ...] = ("pending", "stored", "halted")
FAILED: tuple[State, ...] = ("halted", "dead")


class Call(NamedTuple):
    """One submitted call of a function, and its outcome so far. An entity's calls run in order."""

    key: str
    entity: str
    #: JSON, like the result. It is dropped once the call has completed.
    argument: str
    digest: str = ""
    #: The mark at which a finished call is released: a sink's position, or a time.
    kept_until: str = ""
    state: State = "pending"
    failures: int = 0
    #: Unix times. For a call that has failed for good, the second is when it did.
    submitted_at: float = 0
    not_before: float = 0
    #: Set while a batch that failed is being narrowed.
    batch_limit: int = 0
    result: str = "null"
    #: The error never quotes a value. Its detail may.
    error: str = ""
    detail: str = ""

    @property
    def shard(self) -> int:
        return zlib.crc32(self.entity.encode()) % SHARDS

    def encode(self) -> bytes:
        argument = "" if self.state == "completed" else self.argument
        return _CALL.pack((self.key, self.entity, argument, *self[3:]))

    @classmethod
    def decode(cls, record: bytes) -> "Call":
        return cls(*_CALL.unpack(record))


_CALL = ArrayCodec(Call._fields, stored.CALL)


def time_mark(unix_seconds: float) -> str:
    """Return the mark for a Unix time. Marks sort as text."""
    return f"t{int(unix_seconds * 1000):015}"


@dataclass(frozen=True)
class Queue:
    """A function's calls, or those of one sink. Its shards are leased under `name`."""

    name: str
    function: str
    #: Names it in its store, and stays the same through a loss of Redis.
    id: str
    #: A PostgreSQL URL as written, or None for Redis.
    store: str | None = None
    #: A call that has run out of retries holds back the later ones of its entity.
    halts: bool = False

    @property
    def belongs_to_sink(self) -> bool:
        """True if the queue belongs to a function sink."""
        return self.name != self.function


class Counts(NamedTuple):
    pending: int
    failed: int
    #: Below the receipt of a submission, if the store has lost that.
    receipt: int = 0


class CallStore(Protocol):
    """One queue's calls. Every method is atomic, and safe to repeat."""

    def submit(self, calls: Sequence[Call]) -> int | None:
        """Add, in order, the calls whose key is new and whose mark has not been released.

        Returns a receipt, or None if it added none because the queue is full.
        """

    def look(self, keys: Sequence[str]) -> list[Call | None]: ...

    def pending(self, shard: int, limit: int) -> list[Call]:
        """Return the shard's oldest queued calls, up to `limit` and a bound in bytes."""

    def failed(self) -> list[Call]: ...

    def counts(self) -> Counts: ...

    def fence(self, shard: int, token: Token) -> None:
        """Shut the shard's earlier owners out, or raise `FencedOut`."""

    def record(self, shard: int, token: Token, calls: Sequence[Call]) -> None:
        """Replace calls that are queued. Raises `Refused` unless the token is the shard's."""

    def revive(self, calls: Sequence[Call]) -> None:
        """Replace calls that have failed. A dead letter joins the end of its shard."""

    def forget(self, keys: Sequence[str]) -> None:
        """Delete the calls with these keys, if they have ended."""

    def release(self, mark: str) -> None:
        """Delete the ended calls that are kept until this mark, or an earlier one."""

    def clear(self) -> None: ...


def as_pending(call: Call) -> Call:
    """Return the call as pending, with its failures forgotten."""
    return call._replace(state="pending", failures=0, not_before=0, batch_limit=0)
