"""The content of a `schema` event: how to turn rows with the old columns into rows with the new."""

from dataclasses import dataclass

from pumphouse.changes import NULL, Row, row_of
from pumphouse.tables import Table


@dataclass(frozen=True)
class ColumnChanges:
    """The columns that were added, renamed and dropped between two schemas of a table."""

    #: Indexes into the new table's columns.
    added: list[int]
    #: New names by old ones. They take effect together, so two columns can swap theirs.
    renamed: dict[str, str]
    dropped: list[str]

    def __bool__(self) -> bool:
        return bool(self.added or self.renamed or self.dropped)

    @classmethod
    def between(cls, former: Table, table: Table) -> "ColumnChanges":
        """Compare two schemas, whose column ids must be comparable, as after `schema.align`."""
        before = {column.id: column.name for column in former.columns}
        now = {column.id: column.name for column in table.columns}
        return cls(
            [at for at, column in enumerate(table.columns) if column.id not in before],
            {name: now[each] for each, name in before.items() if now.get(each, name) != name},
            [name for each, name in before.items() if each not in now],
        )


def old_values(table: Table) -> Row:
    """Return a row with each column's value in the rows that existed when it was added."""
    return row_of(
        NULL if each.old_value is None else each.old_value.encode() for each in table.columns
    )
