"""What the pumps and `apply` ask of a connector.

A connector raises `Transient` for what will mend itself and `Blocked` for what needs a person.
After either, its `Source` or `Sink` is closed and a new one is opened.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from pumphouse.changes import Batch, Chunk
from pumphouse.decisions import Decisions
from pumphouse.errors import Blocked, PumphouseError, Transient
from pumphouse.fencing import Token
from pumphouse.functions.queues import Queues
from pumphouse.positions import Position, ResumePoint
from pumphouse.progress import Checkpoint, CheckpointDelta, Copy, ExistingRows, SinkCommand
from pumphouse.schema import LoggedChange
from pumphouse.tables import Catalog, Table
from pumphouse_workers.dead_letters.store import DeadLetterStore
from pumphouse_workers.transforms.column_rules import Bindings
from pumphouse_workers.verify.protocols import RowReader


class CheckpointStore(Protocol):
    """Where a checkpoint is kept."""

    def fence(self) -> Checkpoint:
        """Shuts earlier owners out and reads the checkpoint, or raises `FencedOut`."""

    def advance(self, position: Position, delta: CheckpointDelta) -> None: ...


class Heartbeat(Protocol):
    """For a call that takes long. Each method raises once the claim is over."""

    def beat(self) -> None:
        """Shows that it is making progress."""

    def wait(self, seconds: float) -> None:
        """Waits for something that is going well, and that a successor can wait for too."""

    def back_off(self, trouble: Transient, seconds: float) -> None:
        """Shows the partition as retrying, and waits."""


@dataclass(frozen=True)
class ConnectorContext:
    """On whose behalf a source or sink is opened."""

    pipeline: str
    pipeline_id: str
    sink: str | None
    token: Token
    #: Raises unless the claim still holds. To evict a former owner, list its connections,
    #: then confirm, then end exactly those: a successor's cannot be among them.
    confirm: Callable[[], None]
    heartbeat: Heartbeat
    #: In Redis, for a sink that has nowhere else.
    checkpoint_store: CheckpointStore
    queues: Queues
    #: For a source: every pattern that excludes or masks a column.
    column_rules: Sequence[str] = ()


@dataclass(frozen=True)
class Retention:
    """What a source knows of its log. None is unknown, or no limit."""

    #: Kept for this pipeline, and not yet acknowledged.
    retained_bytes: int | None = None
    unacknowledged_bytes: int | None = None
    #: How much more it may write before it drops log that is needed.
    spare_bytes: int | None = None
    #: For one that drops its log by age: at what age.
    window_seconds: float | None = None
    #: The earliest that it can be read from. Only `tend` need say.
    earliest: Position | None = None


@dataclass(frozen=True)
class StartPoints:
    """What a source has to go by when it starts."""

    #: The outbox's last boundary. None after a reset.
    boundary: ResumePoint | None
    #: No sink is beyond it. None until every sink has reported.
    furthest: Position | None
    #: Of the sinks that have one.
    checkpoints: Sequence[ResumePoint] = ()
    #: What `Installer.install` or `renew` last gave, if Redis still has it.
    origin: ResumePoint | None = None
    #: The checkpoint that each delivery started from. It may have moved on before capture saw it.
    started_from: Sequence[ResumePoint] = ()


class Source(Protocol):
    """Reads one database's log for one claim."""

    @property
    def age_seconds(self) -> float:
        """How old the last change was when it was read."""

    @property
    def lag_seconds(self) -> float:
        """The same, but 0 once nothing is left to read."""

    @property
    def silent_seconds(self) -> float:
        """How long `read` has heard nothing, while a healthy source would have said something."""

    def start(self, start_points: StartPoints) -> Position | None:
        """Starts at or before the boundary, or else as early as any sink needs, and returns where.

        None means: ask again, once every sink has reported.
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

    def retention(self) -> Retention: ...

    def recall(self) -> Bindings:
        """What `remember` and the installation have stored."""

    def remember(self, bindings: Bindings) -> None:
        """Stores them where they survive a loss of Redis."""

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
    def is_injecting(self) -> bool:
        """True while a catalog or a chunk is on its way through the log."""

    def close(self) -> None: ...


#: Starts a resume token that only names the last transaction, so that a restore can be noticed.
#: Its source starts where it was last acknowledged, and not at the oldest sink's checkpoint.
LAST_COMMIT = "last-commit:"


@runtime_checkable
class ChecksHistory(Protocol):
    """A `Source` that compares the sinks' resume tokens with its log."""

    def check_history(self, start_points: StartPoints) -> None:
        """Raises `Blocked` if a token is of another history. Called before each `acknowledge`."""


@dataclass(frozen=True)
class SinkCapabilities:
    """How a sink wants to be fed."""

    #: It gets every change, whatever the state of the table's copy, and a commit after each chunk.
    takes_events: bool = False
    read_bytes: int = 4 * 2**20
    #: While little is waiting, it is written to at most once in this time.
    linger_seconds: float = 0
    #: Changes under different keys may be read out of order, as from Kafka's partitions.
    partitioned: bool = False


class Sink(Protocol):
    """Writes to one target for one claim. All since the last `commit` may be given to it again."""

    @property
    def capabilities(self) -> SinkCapabilities: ...

    @property
    def dead_letters(self) -> int: ...

    def target_of(self, table: Table) -> str: ...

    def start(self) -> Checkpoint:
        """Shuts earlier owners out and reads the checkpoint, or raises `FencedOut`."""

    def missing(self, tables: Collection[Table]) -> list[Table]:
        """Those whose targets do not exist."""

    def prepare(self, table: Table, former: Table | None) -> bool:
        """Creates the target, or takes it from the former shape to this one.

        Called before a table's first write in each shape. Whatever needed approval has it.
        Returns True if the rows at the sink must now be copied again.
        """

    def dry_run(self, table: Table, former: Table) -> tuple[list[str], str | None]:
        """The statements that `prepare` would run, and why they would fail, if they would."""

    def has_rows(self, table: Table) -> bool: ...

    def write(self, batches: Sequence[Batch], copying: Collection[str]) -> set[str]:
        """Applies changes. A table in `copying` may lack the rows that they name.

        Returns the other tables that did, which are then copied again.
        """

    def begin_copy(self, table: Table, existing_rows: ExistingRows, position: Position) -> None:
        """All that is written to the table from now on is at `position` or later."""

    def write_chunk(self, chunk: Chunk, position: Position) -> None: ...

    def end_copy(self, table: Table) -> None:
        """Removes the rows that neither a chunk nor a change has touched since `begin_copy`."""

    def commit(self, position: Position, delta: CheckpointDelta) -> None:
        """Durably stores all that was written, the position and the bookkeeping.

        Stores nothing if the token or the position in the sink is not the one it last saw.
        """

    def close(self) -> None: ...


@dataclass(frozen=True)
class Offer:
    """Optional SQL that `check --sql` prints. A pipeline runs without it."""

    reason: str
    sql: str


@dataclass(frozen=True)
class SourceCheck:
    problems: list[Blocked]
    tables: list[Table] = field(default_factory=list)
    #: Equal to a sink's only if the two are the same database.
    database_id: str = ""
    #: Pipelines of this name that it remembers.
    installed: list["Installation"] = field(default_factory=list)
    offers: list[Offer] = field(default_factory=list)
    #: Column types whose text has the right value only in a PostgreSQL sink.
    unportable_types: tuple[str, ...] = ()


@dataclass(frozen=True)
class SinkCheck:
    problems: list[Blocked]
    database_id: str = ""
    #: Any one of them recognises the sink after a loss of Redis, and a clone has none of them.
    fingerprints: tuple[str, ...] = ()
    #: From the checkpoint that it holds under this pipeline's and sink's names, if any.
    pipeline_id: str | None = None
    placement: int = 1
    position: Position | None = None
    #: Tables whose targets have rows that this pipeline did not put there.
    occupied: list[str] = field(default_factory=list)
    #: Each table's target, if no two tables at one `database_id` may have the same.
    targets: dict[str, str] = field(default_factory=dict)
    #: The resume token that goes with `position`.
    resume: str = ""


@dataclass(frozen=True)
class Installation:
    """What a source remembers of a pipeline."""

    pipeline_id: str
    #: Each sink's fingerprints, by its name.
    sinks: dict[str, tuple[str, ...]]
    bindings: Bindings = field(default_factory=dict)

    def recognises(self, sinks: Mapping[str, "SinkCheck"]) -> bool:
        known = {each for fingerprints in self.sinks.values() for each in fingerprints}
        return any(known.intersection(result.fingerprints) for result in sinks.values())


class Installer(Protocol):
    """Changes a source, while no other `apply` or `remove` can."""

    def find(self, pipeline: str) -> list[Installation]: ...

    def install(self, pipeline: str, installation: Installation) -> ResumePoint | None:
        """Safe to repeat. If a first installation fails, it leaves nothing behind.

        A source that remembers nothing returns where a new pipeline would start.
        """

    def renew(
        self, pipeline: str, installation: Installation, held: Sequence[Position], force: bool
    ) -> ResumePoint | None:
        """Starts a new era if the source cannot go on from the sinks' positions, and says where."""

    def uninstall(self, pipeline_id: str) -> None: ...


class SourceConnector(Protocol):
    """An entry point in `pumphouse.sources`, called with a `SourceSpec` and `Secrets`."""

    #: False if it keeps no installation and takes no acknowledgement, as one that is only read.
    remembers: bool
    #: What `check` tells its user even when nothing is wrong. Usually empty.
    caveat: str

    def check(self, pipeline: str) -> SourceCheck:
        """Changes nothing."""

    def probe(self) -> None:
        """Raises unless a new connection works."""

    def installer(self) -> AbstractContextManager[Installer]: ...

    def tend(self, pipeline_id: str) -> Retention | None:
        """For a pipeline that is not reading: keeps it harmless, and looks at its log."""

    def reader(self, table: Table) -> AbstractContextManager[RowReader]: ...

    def open(self, context: ConnectorContext) -> Source: ...


@runtime_checkable
class FindsGaps(Protocol):
    """A `SourceConnector` that can tell from resume tokens alone that a source was restored."""

    def has_gap(self, pipeline_id: str, checkpoints: Sequence[ResumePoint]) -> bool:
        """Whether the source's log is of another history than these. Changes nothing."""


class SinkRecords(Protocol):
    """An operator's way to what a sink keeps for one delivery."""

    @property
    def dead_letter_store(self) -> DeadLetterStore | None: ...

    def store_commands(self, commands: Sequence[SinkCommand]) -> None:
        """Stores them durably, for the next `Sink.start` to return."""

    def schema_log(self) -> list[LoggedChange]: ...

    def forget(self) -> None:
        """Deletes the checkpoint, and keeps the data."""


class SinkConnector(Protocol):
    """An entry point in `pumphouse.sinks`, called with a `SinkSpec` and `Secrets`.

    If its class has `Options`, a `Spec`, the sink takes those keys too.
    """

    takes_events: bool

    def check(self, pipeline: str, sink: str, tables: Sequence[Table]) -> SinkCheck:
        """Changes nothing."""

    def probe(self) -> None:
        """Raises unless a new connection works."""

    def records(self, pipeline_id: str, sink: str) -> AbstractContextManager[SinkRecords | None]:
        """None if the sink uses `ConnectorContext.checkpoint_store`."""

    def open(self, context: ConnectorContext) -> Sink: ...


@runtime_checkable
class Comparable(Protocol):
    """A `SinkConnector` that `verify` can read."""

    def reader(self, pipeline: str, table: Table) -> AbstractContextManager[RowReader]: ...


@runtime_checkable
class DecisionStore(Protocol):
    """A source's or a sink's connector that can keep operators' decisions through a loss of Redis.

    `sink` is the sink's name, and is empty for a source.
    """

    def read_decisions(self, pipeline: str, sink: str) -> list[Decisions]:
        """Return the latest revision of each pipeline that has this name. Changes nothing."""

    def write_decisions(self, decided: Decisions, sink: str) -> bool:
        """Store them durably, unless a later revision of the same pipeline id is there.

        Returns False if these settings give it no place for them.
        """


@runtime_checkable
class ClearsColumns(Protocol):
    """A `Sink` that can erase the values which it got before a column was excluded."""

    def clear_columns(self, table: Table, names: Collection[str]) -> None:
        """Erase those of these columns that it once wrote. `table` no longer has any of them."""
