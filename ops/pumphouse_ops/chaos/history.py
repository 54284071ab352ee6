"""What a chaos run saw. It holds facts, and leaves judging them to the checker.

Times are Unix times, and tables are named without their schema.
"""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from pumphouse_ops.local.bank import Balances

SCHEMA = "public"
#: The one that faults exclude or mask.
FILTERED_COLUMN = "documents.pin"
#: How long status may take to show that a sink stands still.
STALL_NOTICE_SECONDS = 15

Row: TypeAlias = dict[str, Any]
Tables: TypeAlias = dict[str, list[Row]]
#: A rule's code, and an example of how it was broken.
Finding: TypeAlias = tuple[str, str]


@dataclass(frozen=True)
class Fault:
    kind: str
    detail: str
    began: float
    healed: float
    recovered: float | None
    #: Whether it is known to have hit something.
    bit: bool
    trouble: str | None = None


class RowChange(NamedTuple):
    """Whole rows. An insert has no `before`, and a delete no `after`."""

    table: str
    before: Row | None
    after: Row | None


@dataclass(frozen=True)
class Transaction:
    """One that the source committed. Its number is the id of the transfer in it."""

    number: int
    at: float
    changes: list[RowChange]


@dataclass(frozen=True)
class Write:
    """One write to a sink's bookkeeping, recorded there by a trigger in the same transaction."""

    at: float
    kind: Literal["fence", "commit", "copy", "removal"]
    #: The server process that made it.
    backend: int
    placement: int
    epoch: int
    nonce: str
    position: str
    #: For a copy.
    table: str = ""


class Read(NamedTuple):
    at: float
    balances: Balances


@dataclass
class SinkHistory:
    """What was seen of a PostgreSQL sink while the workload ran."""

    reads: list[Read] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    #: The error, if a read failed while the server was up.
    unreadable: str | None = None


class Delivered(NamedTuple):
    #: The event, as JSON.
    text: str
    #: Order holds within one: a Kafka partition, a function's row, or the whole sink.
    ordering_key: str = ""


@dataclass
class EventHistory:
    #: In the order of arrival.
    events: list[Delivered]
    #: Those that it takes.
    tables: list[str]
    exactly_once: bool = False
    #: Its checkpoint is in Redis, which some faults empty.
    may_copy_again: bool = False


@dataclass(frozen=True)
class Snapshot:
    """Every table, with the workload stopped and the sinks given time to catch up.

    One is taken after each fault, so that a later copy cannot hide a wrong one.
    """

    #: The fault that it followed.
    after: str
    at: float
    source: Tables
    #: For each sink with tables, those that it takes.
    tables: dict[str, Tables]
    #: For each event sink, how many events it had.
    event_counts: dict[str, int]
    #: Each sink and table for which something since the previous snapshot called for a copy.
    copies: frozenset[tuple[str, str]] = frozenset()


@dataclass(frozen=True)
class Hold:
    """A time in which a sink was not to get newer transactions, or newer values of a column."""

    reason: Literal["pause", "gap", "column_rule"]
    sink: str
    began: float
    ended: float
    #: The newest transaction that it could have, and the newest that it had at the end.
    allowed: int
    reached: int


@dataclass(frozen=True)
class StatusSample:
    at: float
    ready: bool
    #: Sinks that were shown as running, with a small lag.
    current: frozenset[str] = frozenset()
    #: The error codes of blocked partitions.
    blocked: frozenset[str] = frozenset()


@dataclass
class History:
    seed: int
    source: str
    began: float
    ended: float
    faults: list[Fault]
    #: The source's rows before the pipeline existed.
    initial: Tables
    #: In commit order, including those that a restore took back.
    transactions: list[Transaction]
    snapshots: list[Snapshot]
    sinks: dict[str, SinkHistory]
    event_sinks: dict[str, EventHistory] = field(default_factory=dict)
    #: For each restore of the source, the numbers of the transactions that it took back.
    restores: list[range] = field(default_factory=list)
    holds: list[Hold] = field(default_factory=list)
    status: list[StatusSample] = field(default_factory=list)

    def may_copy(self, sink: str, table: str, at: float) -> bool:
        """Whether anything called for a copy, between the two snapshots around that time."""
        index = bisect_left(self.snapshots, at, key=lambda each: each.at)
        return index < len(self.snapshots) and (sink, table) in self.snapshots[index].copies
