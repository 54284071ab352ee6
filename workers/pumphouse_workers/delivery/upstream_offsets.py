"""What a delivery does for changes that another tool has captured. No I/O.

They come in lanes, such as Kafka's partitions, whose order among each other differs on each read.
So a position says too little, and the resume token has each lane's offset.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from pydantic import BaseModel

from pumphouse.changes import NULL, Batch, Row, row_of, values_of
from pumphouse.column_types import holds
from pumphouse.formats import Format, JsonCodec
from pumphouse.positions import Position
from pumphouse.tables import Table


@dataclass(frozen=True)
class Lane:
    #: That of its next record.
    offset: int
    #: What else its reader needs to go on from there.
    cursor: str = ""
    #: Of its last change: the time, and the place in the database's own log.
    time: int = 0
    place: tuple[int, ...] = ()
    key: tuple[str, ...] = ()
    ruled: tuple[str, ...] = ()
    #: Checksums of the latest changes of key at that place, by which a repeat of one is known.
    moves: tuple[int, ...] = ()


class Lanes(BaseModel):
    """A resume token. A lane that it lacks is new, and must still have its first record."""

    lanes: dict[str, Lane] = {}
    #: Below these offsets, an operator has given up the records that cannot be read.
    given_up: dict[str, int] = {}
    #: The topic of each table.
    topics: dict[str, str] = {}

    @property
    def token(self) -> str:
        return LANES.dump_text(self)

    def is_within(self, other: "Lanes") -> bool:
        return all(
            name in other.lanes and each.offset <= other.lanes[name].offset
            for name, each in self.lanes.items()
        )

    def shared_with(self, other: "Lanes") -> "Lanes":
        both = self.lanes.keys() & other.lanes.keys()
        lanes = {
            name: min(self.lanes[name], other.lanes[name], key=lambda each: each.offset)
            for name in sorted(both)
        }
        return Lanes(
            lanes=lanes, given_up=self.given_up | other.given_up, topics=self.topics | other.topics
        )


LANES = JsonCodec[Lanes](
    Lanes,
    Format(
        "A Debezium source's resume token",
        {
            "Lanes": ("lanes", "given_up", "topics"),
            "Lane": ("offset", "cursor", "time", "place", "key", "ruled", "moves"),
        },
        omits_defaults=True,
    ),
)


def continues(batch: Batch, applied: Position, resume: str) -> bool:
    """Whether a sink that takes the batch misses nothing. It may get some changes again."""
    if batch.after < applied and batch.transactions:
        return False
    return batch.follows == resume or LANES.validate_json(batch.follows).is_within(
        LANES.validate_json(resume)
    )


def widened(table: Table, known: Table) -> Table:
    """With all that either has, since a lane that is behind brings the old shape back."""
    now = {each.name: each for each in table.columns}
    columns = [
        was if was.name not in now or holds(was.type, now[was.name].type) else now[was.name]
        for was in known.columns
    ]
    columns += [each for each in table.columns if each.name not in known.column_types]
    names = [each.name for each in columns]
    return replace(table, columns=tuple(columns), key=tuple(map(names.index, table.key_names)))


def in_known_schemas(batch: Batch, known: Callable[[str], Table | None]) -> Batch:
    tables, rewriters = dict(batch.tables), {}
    for number, table in batch.tables.items():
        former = known(table.qualified)
        if table.relayed and former and former.columns != table.columns:
            tables[number] = widened(table, former)
            rewriters[number] = _rewriter(table, tables[number])
    return replace(batch.with_rows(rewriters), tables=tables) if rewriters else batch


def _rewriter(table: Table, wide: Table) -> Callable[[Row], Row]:
    places = {each.name: at for at, each in enumerate(table.columns)}
    order = [places.get(each.name, -1) for each in wide.columns]

    def rewrite(row: Row) -> Row:
        values = [*values_of(row), NULL]
        return row_of([values[at] for at in order])

    return rewrite
