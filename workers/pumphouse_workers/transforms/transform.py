"""What one link of a sink's transform chain implements."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from pumphouse.changes import Row
from pumphouse.tables import Table


@dataclass(frozen=True)
class TransformedTable:
    """What a transform makes of one table schema."""

    table: Table
    #: Turns a row of the incoming schema into one of `table`. None if rows stay as they are.
    rewrite: Callable[[Row], Row] | None = None
    #: These join the table's lineage, so that a change to one has the table backfilled again.
    fingerprints: tuple[str, ...] = ()


class Transform(Protocol):
    def apply(self, table: Table) -> TransformedTable:
        """Return what becomes of this schema and of its rows. Called once for each new schema."""
