"""Small batches and tables, for tests that need no database."""

from pumphouse import positions
from pumphouse.changes import INSERT, NULL, Batch, row_of
from pumphouse.tables import Catalog, CatalogEntry, Column, Lineage, Table

ITEMS = Table(
    "public",
    "items",
    (Column("id", "integer", 1), Column("n", "text", 2), Column("body", "text", 3)),
    (0,),
)


def catalog(*marks):
    return Catalog((CatalogEntry(ITEMS, Lineage(marks or ("mark",))),))


def at(offset, ordinal=0):
    return positions.with_ordinal(positions.boundary(1, offset), ordinal)


def batch(after, through, size=1):
    """Return a batch of one transaction, which inserts the row with the id `through`."""
    change = (INSERT, 0, 1, b"", row_of([b"%d" % through, NULL, b"x" * size]))
    return Batch(at(after), at(through), {0: ITEMS}, (((at(after), 7, 0, (change,))),))
