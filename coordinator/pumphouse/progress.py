"""How far a sink has come: what it stores itself, and what it tells capture through Redis."""

from dataclasses import dataclass, field

from pumphouse.positions import Position
from pumphouse.tables import Table

#: A row's key values, as text.
KeyText = tuple[str, ...]


@dataclass(frozen=True)
class Copy:
    """One sink's unfinished copy of one table."""

    id: str
    #: Where the next chunk must start. "" is the table's start and None is its end.
    cursor: str | None = ""
    #: Keys of rows that moved here without their large values, and must be read again.
    strays: tuple[KeyText, ...] = ()
    started: bool = False
    rows: int = 0


@dataclass(frozen=True)
class TableState:
    table: Table
    marks: tuple[str, ...]
    copy: Copy | None


@dataclass
class Checkpoint:
    """What a sink holds durably. Its position is a boundary, or None before it has joined."""

    position: Position | None = None
    tables: dict[str, TableState] = field(default_factory=dict)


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

    @property
    def backfilling(self) -> bool:
        return self.tables_pending > 0 or not (self.tables or self.catalog)
