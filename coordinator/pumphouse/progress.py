"""How far a sink has come: what it stores itself, and what it tells capture through Redis."""

import secrets
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeAlias

from pydantic import Discriminator, Field

from pumphouse.formats import JsonCodec, stored
from pumphouse.positions import Position, ResumePoint
from pumphouse.schema import AppliedChange
from pumphouse.tables import Lineage, Table

#: A row's key values, as text.
KeyText = tuple[str, ...]

#: For a target that has rows when a copy begins: remove those that the source lacks at the end,
#: remove all at the start, keep them, or block because nobody has agreed to their loss.
ExistingRows: TypeAlias = Literal["sweep", "empty", "keep", "refuse"]


@dataclass(frozen=True)
class Copy:
    """One sink's unfinished copy of one table."""

    id: str
    #: Where the next chunk must start. "" is the table's start and None is its end.
    cursor: str | None = ""
    #: Keys to read one by one: rows that moved here without their large values, or need repair.
    keys_to_reread: Annotated[tuple[KeyText, ...], Field(alias="strays")] = ()
    started: bool = False
    rows: int = 0


@dataclass(frozen=True)
class TableState:
    #: The shape that the target was last made to fit, if `made`.
    table: Table
    #: A distrusted table's changes are dropped until the next catalog starts its copy again.
    #: A retired one is no longer in the catalog, and is remembered in case it comes back.
    status: Literal["followed", "distrusted", "retired"]
    #: None until a catalog has named the table.
    lineage: Lineage | None = None
    copy: Copy | None = None
    made: bool = False
    version: int = 0
    #: What the next copy does with the rows that it finds.
    existing_rows: ExistingRows = "sweep"
    #: It needs a copy, and its source cannot make one.
    incomplete: bool = False
    #: For a sink for events: the shape that its consumers still have, while the `schema` or `drop`
    #: event of this commit has yet to be sent.
    announced: Table | None = None


@dataclass(frozen=True)
class BackfillCommand:
    """An order to copy tables again, or only some rows of one."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    #: None is every table.
    tables: tuple[str, ...] | None = None
    reset: bool = False
    keys: tuple[KeyText, ...] = ()
    #: Where a new era begins. A copy must not start in the one that is over.
    since: Position = ""
    kind: Literal["backfill"] = "backfill"


@dataclass(frozen=True)
class Approval:
    #: That of the schema change.
    id: str
    by: str
    kind: Literal["approval"] = "approval"


@dataclass(frozen=True)
class Resend:
    """An order to an event sink, to send dead letters again."""

    letters: tuple[str, ...]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    kind: Literal["resend"] = "resend"


@dataclass(frozen=True)
class LostCheckpoint:
    """Blocks a delivery until it has an order to copy every table."""

    id: str = "lost"
    kind: Literal["lost"] = "lost"


@dataclass(frozen=True)
class Recopy:
    """An order to copy again those of these tables that the sink has, since a filter was widened.

    The narrower filter may have dropped changes in a backlog before any catalog showed it.
    """

    tables: tuple[str, ...]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    kind: Literal["recopy"] = "recopy"


@dataclass(frozen=True)
class ClearColumns:
    """An order to erase the values that a sink got before their columns were excluded."""

    #: By table.
    columns: dict[str, tuple[str, ...]]
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    kind: Literal["clear_columns"] = "clear_columns"


#: An operator's word to a delivery. The sink keeps it, so that it survives a loss of Redis.
SinkCommand: TypeAlias = (
    BackfillCommand | Approval | Resend | LostCheckpoint | Recopy | ClearColumns
)

COMMAND = JsonCodec[SinkCommand](Annotated[SinkCommand, Discriminator("kind")], stored.COMMAND)
TABLE_STATE = JsonCodec[TableState](TableState, stored.TABLE_STATE)


@dataclass
class Checkpoint:
    """What a sink holds durably. Its position is a boundary, or None before it has joined."""

    position: Position | None = None
    tables: dict[str, TableState] = field(default_factory=dict)
    commands: list[SinkCommand] = field(default_factory=list)
    resume: str = ""


@dataclass
class CheckpointDelta:
    """What changes in a checkpoint with one commit, beside its position."""

    tables: dict[str, TableState] = field(default_factory=dict)
    finished_commands: list[str] = field(default_factory=list)
    schema_changes: list[AppliedChange] = field(default_factory=list)
    #: The position's resume token.
    resume: str = ""


@dataclass(frozen=True)
class SinkReport:
    """What a sink needs from capture, and how far its backfill is."""

    #: The digest and the `wait` request of the last catalog that it committed.
    catalog: str = ""
    sync: int = 0
    #: The next few copies, by table.
    copies: dict[str, Copy] = field(default_factory=dict)
    tables: int = 0
    tables_pending: int = 0
    rows_copied: int = 0
    rows_estimated: int = 0
    dead_letters: int = 0
    #: The first few.
    incomplete: tuple[str, ...] = ()
    #: Tables that are no longer captured and whose targets still exist. The first hundred.
    retired: tuple[str, ...] = ()
    #: The checkpoint that the delivery started from, which capture compares with the source's log.
    started_from: ResumePoint | None = None

    @property
    def backfilling(self) -> bool:
        return self.tables_pending > 0 or not (self.tables or self.catalog)
