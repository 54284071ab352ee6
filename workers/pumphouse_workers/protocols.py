"""What the pumps and `apply` ask of a connector.

A connector raises `Transient` for what will mend itself and `Blocked` for what needs a person.
After either, its `Source` or `Sink` is closed and a new one is opened.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, Protocol, TypeAlias

from pumphouse.changes import Batch, Chunk
from pumphouse.errors import Blocked, PumphouseError
from pumphouse.fencing import Token
from pumphouse.positions import Position
from pumphouse.progress import Bookkeeping, Checkpoint, Copy, ExistingRows, KeyText, Order
from pumphouse.schema import SchemaChange
from pumphouse.tables import Catalog, Table


@dataclass(frozen=True)
class Ownership:
    """On whose behalf a source or sink is opened."""

    pipeline: str
    pipeline_id: str
    sink: str | None
    token: Token
    #: Raises unless the claim still holds. To evict a former owner, list its connections,
    #: then confirm, then end exactly those: a successor's cannot be among them.
    confirm: Callable[[], None]


class Source(Protocol):
    """Reads one database's log for one claim."""

    @property
    def lag_seconds(self) -> float:
        """How old the last change was when it was read. 0 once nothing is left to read."""

    @property
    def silent_seconds(self) -> float:
        """How long `read` has heard nothing, while a healthy source would have said something."""

    def start(self, boundary: Position | None, furthest: Position | None) -> Position:
        """Starts at `boundary`, or as soon after it as the source can, and returns where.

        No sink is beyond `furthest`. It is None until every sink has reported.
        """

    def read(self, timeout_seconds: float) -> list[Batch]:
        """The next batches, each starting where the last one ended.

        A change has the same position on every read. A quiet source gives an empty batch every
        few seconds if its log has moved.
        """

    def interrupt(self) -> None:
        """From another thread: makes the `read` that is waiting, or the next one, return now."""

    def keep_alive(self) -> None:
        """Called in place of `read` while the outbox is full."""

    def acknowledge(self, boundary: Position) -> None:
        """Every sink holds all up to here, so the source may drop it."""

    def check_reached(self, position: Position) -> None:
        """Raises `Blocked` if the source's log has never come this far."""

    def retained_bytes(self) -> int | None: ...

    def examine(self, thorough: bool) -> tuple[Catalog, list[PumphouseError]] | None:
        """Starts to capture tables that now match, and lists all that are captured.

        Also names those that should be and cannot. None means: ask again shortly.
        Unless `thorough`, it may repeat its last answer if a quick look shows no change.
        """

    def announce(self, catalog: Catalog) -> None:
        """Has `read` deliver the catalog after all that is committed now, if it is still true."""

    def copy(self, table: str, copy: Copy) -> str | None:
        """Reads the chunk at the copy's cursor, for `read` to deliver, or says what it awaits."""

    @property
    def placing(self) -> bool:
        """True while a catalog or a chunk is on its way through the log."""

    def close(self) -> None: ...


class Sink(Protocol):
    """Writes to one target for one claim. Nothing that it is given counts until `commit`."""

    def start(self) -> Checkpoint:
        """Shuts earlier owners out and reads the checkpoint, or raises `Outbid`."""

    def missing(self, tables: Collection[Table]) -> list[Table]:
        """Those whose targets do not exist."""

    def prepare(self, table: Table, former: Table | None) -> None:
        """Creates the target, or takes it from the former shape to this one.

        Called before a table's first write in each shape. Whatever needed approval has it.
        """

    def dry_run(self, table: Table, former: Table) -> tuple[list[str], str | None]:
        """The statements that `prepare` would run, and why they would fail, if they would."""

    def has_rows(self, table: Table) -> bool: ...

    def write(self, batches: Sequence[Batch], copying: Collection[str]) -> set[str]:
        """Applies changes. A table in `copying` may lack the rows that they name.

        Returns the other tables that did, which are then copied again.
        """

    def begin_copy(self, table: Table, existing_rows: ExistingRows) -> None: ...

    def write_chunk(self, chunk: Chunk) -> None: ...

    def end_copy(self, table: Table) -> None:
        """Removes the rows that neither a chunk nor a change has touched since `begin_copy`."""

    def commit(self, position: Position, bookkeeping: Bookkeeping) -> None:
        """Durably stores all that was written, the position and the bookkeeping.

        Stores nothing if the token or the position in the sink is not the one it last saw.
        """

    def close(self) -> None: ...


@dataclass(frozen=True)
class SourceCheck:
    problems: list[Blocked]
    tables: list[Table] = field(default_factory=list)
    #: Equal to a sink's only if the two are the same database.
    place: str = ""
    #: Pipelines of this name that it remembers.
    installed: list["Installation"] = field(default_factory=list)


@dataclass(frozen=True)
class SinkCheck:
    problems: list[Blocked]
    place: str = ""
    #: Any one of them recognises the sink after a loss of Redis, and a clone has none of them.
    fingerprints: tuple[str, ...] = ()
    #: From the checkpoint that it holds under this pipeline's and sink's names, if any.
    pipeline_id: str | None = None
    placement: int = 1
    position: Position | None = None
    #: Tables whose targets have rows that this pipeline did not put there.
    occupied: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Installation:
    """What a source remembers of a pipeline."""

    pipeline_id: str
    #: Each sink's fingerprints, by its name.
    sinks: dict[str, tuple[str, ...]]

    def recognises(self, sinks: Mapping[str, "SinkCheck"]) -> bool:
        known = {each for fingerprints in self.sinks.values() for each in fingerprints}
        return any(known.intersection(result.fingerprints) for result in sinks.values())


class Installer(Protocol):
    """Changes a source, while no other `apply` or `remove` can."""

    def find(self, pipeline: str) -> list[Installation]: ...

    def install(self, pipeline: str, installation: Installation) -> None:
        """Safe to repeat. If a first installation fails, it leaves nothing behind."""

    def renew(
        self, pipeline: str, installation: Installation, held: Sequence[Position], force: bool
    ) -> Position | None:
        """Starts a new era if the source cannot go on from the sinks' positions, and says where."""

    def uninstall(self, pipeline_id: str) -> None: ...


@dataclass(frozen=True)
class LoggedChange:
    applied_at: datetime
    approved_by: str | None
    change: SchemaChange


#: Rows with a key after the first and up to the second. None is the table's start or end.
KeyRange: TypeAlias = tuple[KeyText | None, KeyText | None]


class RowDigest(NamedTuple):
    checksum: str
    #: Of its large values alone, which an update may leave out of the log.
    large_checksum: str
    #: Changes whenever the row is written.
    version: str


class Digests(Protocol):
    """Checksums of one table, computed in the database. Equal rows give equal ones on both sides.

    In a table with no key, a row's checksum stands for its key.
    """

    def ranges(self, rows_each: int) -> Iterator[KeyRange]: ...

    def buckets(self, span: KeyRange, count: int) -> dict[int, tuple[int, int]]:
        """The rows' count and summed checksum in each bucket. A key's hash picks its bucket."""

    def rows(self, span: KeyRange, count: int, buckets: Sequence[int]) -> dict[KeyText, str]: ...

    def lookup(self, keys: Sequence[KeyText]) -> dict[KeyText, RowDigest]: ...


class SourceConnector(Protocol):
    """An entry point in `pumphouse.sources`, called with a `SourceSpec` and `Secrets`."""

    def check(self, pipeline: str) -> SourceCheck:
        """Changes nothing."""

    def probe(self) -> None:
        """Raises unless a new connection works."""

    def installer(self) -> AbstractContextManager[Installer]: ...

    def tend(self, pipeline_id: str) -> int | None:
        """For a pipeline that is not reading: keeps it harmless, and returns its retained bytes."""

    def digests(self, table: Table) -> AbstractContextManager[Digests]: ...

    def open(self, ownership: Ownership) -> Source: ...


class SinkConnector(Protocol):
    """An entry point in `pumphouse.sinks`, called with a `SinkSpec` and `Secrets`.

    It is given the source's tables, and writes each to `spec.target_of` it.
    """

    def check(self, pipeline: str, sink: str, tables: Sequence[Table]) -> SinkCheck:
        """Changes nothing."""

    def place_orders(self, pipeline_id: str, sink: str, orders: Sequence[Order]) -> None:
        """Stores them durably, for the next `Sink.start` to return."""

    def schema_log(self, pipeline_id: str, sink: str) -> list[LoggedChange]: ...

    def digests(self, pipeline: str, table: Table) -> AbstractContextManager[Digests]: ...

    def probe(self) -> None:
        """Raises unless a new connection works."""

    def forget(self, pipeline_id: str, sink: str) -> None:
        """Deletes the checkpoint, and keeps the data."""

    def open(self, ownership: Ownership) -> Sink: ...
