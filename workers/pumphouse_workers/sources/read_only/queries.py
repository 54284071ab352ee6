"""Reads a table's rows by key, in any dialect of SQL."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pumphouse.changes import NULL, Row, row_of
from pumphouse.progress import KeyText
from pumphouse.tables import Table
from pumphouse_workers.sources.read_only import texts
from pumphouse_workers.sources.read_only.database import Database


class Unsupported(Exception):
    """A type or other feature that cannot be read. The message names it."""


@dataclass(frozen=True)
class Field:
    """How a column is read, both by a backfill and from the log."""

    #: Its type, as PostgreSQL spells it.
    type: str
    #: The expression to select, with {} for the column.
    select: str = "{}"
    text: Callable[[Any], bytes] = str.encode
    #: Turns the text back into an SQL literal. None if the column cannot be in a key.
    literal: Callable[[str], str] | None = None


#: For an excluded column, which is then never read.
OMITTED = Field("text", "null")


def selected(table: Table, fields: Sequence[Field], quoted: Callable[[str], str]) -> list[str]:
    """Return the expression to select for each column."""
    pairs = zip(fields, table.columns, strict=True)
    return [field.select.format(quoted(column.name)) for field, column in pairs]


def row_from(table: Table, fields: Sequence[Field], values: Sequence[Any]) -> Row:
    """Encode the values that a driver returned as a `Row`."""
    try:
        return row_of(
            [
                NULL if value is None else field.text(value)
                for field, value in zip(fields, values, strict=True)
            ]
        )
    except UnicodeError:
        raise texts.bad_text(table.qualified) from None


class KeyedQueries(Database):
    """A `Database` whose `rows` and `find` are SQL queries, run by `select`."""

    @abstractmethod
    def key_columns(self, table: Table) -> list[tuple[str, Callable[[str], str] | None]]:
        """Return each key column's quoted name, and the function that makes its literals."""

    @abstractmethod
    def select(self, table: Table, clauses: str, limit: int) -> Iterator[Row]:
        """Yield up to `limit` rows of the table, given the `where` and `order by` clauses."""

    def after(self, names: Sequence[str], values: Sequence[str]) -> str:
        """Return the condition for keys after this one.

        It also bounds the first column, which some planners need in order to use the index.
        """
        return f"{names[0]} >= {values[0]} and {after_key(names, values)}"

    def rows(self, table: Table, after: KeyText | None, limit: int) -> Iterator[Row]:
        names = [name for name, _ in self.key_columns(table)]
        where = f"where {self.after(names, self._literals(table, after))} " if after else ""
        return self.select(table, f"{where}order by {', '.join(names)}", limit)

    def find(self, table: Table, keys: Sequence[KeyText]) -> Iterator[Row]:
        names = [name for name, _ in self.key_columns(table)]
        each_key = (
            " and ".join(map(" = ".join, zip(names, self._literals(table, key), strict=True)))
            for key in keys
        )
        return self.select(table, f"where {' or '.join(each_key)}", len(keys))

    def _literals(self, table: Table, key: KeyText) -> list[str]:
        columns = zip(self.key_columns(table), key, strict=True)
        try:
            return [literal(text) for (_, literal), text in columns if literal]
        except (ValueError, ArithmeticError):
            raise texts.bad_text(table.qualified) from None


def after_key(names: Sequence[str], values: Sequence[str]) -> str:
    """Return `(a, b) > (x, y)` spelt out, since few planners use an index for that form."""
    equal = [f"{name} = {value}" for name, value in zip(names, values, strict=True)]
    ranges = (
        " and ".join([*equal[:at], f"{names[at]} > {values[at]}"]) for at in range(len(names))
    )
    return f"({' or '.join(ranges)})"
