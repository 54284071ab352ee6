"""The shape of a source table, as it travels with its changes."""

import hashlib
from dataclasses import dataclass
from functools import cached_property, lru_cache

from pydantic import TypeAdapter

from pumphouse.names import qualified


@dataclass(frozen=True)
class Column:
    name: str
    type: str
    #: Stays the same through a rename. 0 where the source cannot tell.
    id: int = 0


@dataclass(frozen=True)
class GeneratedColumn:
    """A column that rows do not carry, since a sink can compute it."""

    name: str
    type: str
    expression: str
    id: int


@dataclass(frozen=True)
class UserType:
    """A type that a sink must have before it can create the table."""

    schema: str
    name: str
    definition: str


@dataclass(frozen=True)
class Table:
    schema: str
    name: str
    columns: tuple[Column, ...]
    #: Indexes into `columns`. Empty for a table whose rows have no key.
    key: tuple[int, ...]
    generated: tuple[GeneratedColumn, ...] = ()
    types: tuple[UserType, ...] = ()

    @cached_property
    def qualified(self) -> str:
        return qualified(self.schema, self.name)

    @cached_property
    def key_names(self) -> tuple[str, ...]:
        return tuple(self.columns[index].name for index in self.key)

    @cached_property
    def encoded(self) -> bytes:
        return _TABLE.dump_json(self)


_TABLE = TypeAdapter(Table)


@lru_cache(maxsize=4096)
def decode_table(encoded: bytes) -> Table:
    """Cached, since nearly every batch repeats the tables of the one before."""
    return _TABLE.validate_json(encoded)


@dataclass(frozen=True)
class CatalogEntry:
    table: Table
    #: The log misses some changes, such as a rewrite. A copy stays true for as long as one of
    #: these marks stays the same from one catalog to the next.
    marks: tuple[str, ...]
    estimated_rows: int = 0


@dataclass(frozen=True)
class Catalog:
    """Every table that the pipeline captures, at one place in the stream."""

    entries: tuple[CatalogEntry, ...]
    #: The newest `wait` request that had been made when the source was examined.
    sync: int = 0

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for entry in self.entries:
            digest.update(entry.table.encoded + " ".join(entry.marks).encode())
        return digest.hexdigest()[:16]
