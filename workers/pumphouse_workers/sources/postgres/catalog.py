"""Reads the source's catalog: which tables match, and what they look like."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

from pydantic import TypeAdapter

from pumphouse.names import TablePattern, qualified
from pumphouse.tables import CatalogEntry, Column, GeneratedColumn, Table, UserType
from pumphouse_workers.postgres.connection import Connection, query, quoted
from pumphouse_workers.sources.postgres.pgoutput import Relation

_FIRST_USER_OID = 16384


@dataclass(frozen=True)
class Attribute:
    number: int
    name: str
    type: str
    type_oid: int
    type_modifier: int
    version: str
    generated: str | None


@dataclass(frozen=True)
class SourceTable:
    """One row of describe_tables.sql, and the partitions that hold its rows."""

    oid: int
    namespace: str
    name: str
    kind: str
    logged: bool
    identity: str
    file: int
    estimated_rows: int
    owner: str
    owned: bool
    readable: bool
    row_security: bool
    attributes: list[Attribute]
    key: list[int] | None
    operator_schemas: list[str]
    leaves: list["SourceTable"] = field(default_factory=list)

    @property
    def qualified(self) -> str:
        return qualified(self.namespace, self.name)

    @property
    def quoted(self) -> str:
        return quoted(self.namespace, self.name)

    @property
    def only(self) -> str:
        """For FROM and LOCK: a parent's rows without those of tables that inherit from it."""
        return self.quoted if self.kind == "p" else f"only {self.quoted}"

    @property
    def stored(self) -> list[Attribute]:
        return [attribute for attribute in self.attributes if attribute.generated is None]

    @property
    def key_names(self) -> list[str]:
        names = {attribute.number: attribute.name for attribute in self.attributes}
        return [names[number] for number in self.key or ()]


_SOURCE_TABLE = TypeAdapter(SourceTable)


class CatalogReader:
    """Remembers the types that it has read, so make a new one for each look at the catalog."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._types: dict[int, tuple[UserType, ...]] = {}

    def matching(self, patterns: Sequence[TablePattern]) -> tuple[list[SourceTable], list[str]]:
        """The tables that match, a partitioned one as one table, and every table's name."""
        listed = self._connection.execute(query(__package__, "list_tables")).fetchall()
        exact = {pattern.exact for pattern in patterns}
        wild = [pattern for pattern in patterns if pattern.exact is None]
        chosen = {
            oid
            for oid, schema, name, _ in listed
            if (schema, name) in exact or any(pattern.matches(schema, name) for pattern in wild)
        }
        parents = {oid: parent for oid, _, _, parent in listed}
        members = defaultdict(list)
        for oid in parents:
            top, ancestor = None, oid
            while ancestor:
                top = ancestor if ancestor in chosen else top
                ancestor = parents.get(ancestor)
            if top:
                members[top].append(oid)
        described = self.describe([oid for family in members.values() for oid in family])
        tables = [
            replace(described[top], leaves=_leaves(described, top, family))
            for top, family in members.items()
            if top in described
        ]
        names = [qualified(schema, name) for _, schema, name, _ in listed]
        return sorted(tables, key=lambda table: table.qualified), names

    def describe(self, oids: Collection[int]) -> dict[int, SourceTable]:
        rows = self._connection.execute(query(__package__, "describe_tables"), [list(oids)])
        return {table.oid: table for (row,) in rows if (table := _SOURCE_TABLE.validate_json(row))}

    def shape(self, source: SourceTable) -> Table:
        names = [attribute.name for attribute in source.stored]
        return Table(
            schema=source.namespace,
            name=source.name,
            columns=tuple(Column(each.name, each.type, each.number) for each in source.stored),
            key=tuple(names.index(name) for name in source.key_names if name in names),
            generated=tuple(
                GeneratedColumn(each.name, each.type, each.generated, each.number)
                for each in source.attributes
                if each.generated is not None
            ),
            types=self._user_types(each.type_oid for each in source.attributes),
        )

    def entry(self, source: SourceTable, membership_oid: int) -> CatalogEntry:
        """`membership_oid` is new each time that the table is added to the publication."""
        names = [(each.number, each.name) for each in source.attributes]
        base = (membership_oid, names, source.key)
        if source.kind == "p":
            # Attaching, detaching or truncating a partition logs no rows.
            variants: list[object] = [[(leaf.oid, leaf.file) for leaf in source.leaves]]
        else:
            # TRUNCATE and VACUUM FULL change the file alone. A rewrite changes a column too.
            variants = [source.file, [each.version for each in source.attributes]]
        marks = [hashlib.sha256(repr((base, each)).encode()).hexdigest()[:16] for each in variants]
        rows = sum(each.estimated_rows for each in source.leaves or [source])
        return CatalogEntry(self.shape(source), tuple(marks), rows)

    def shape_in_log(self, relation: Relation) -> Table:
        """The log's word on names, types and key, with what only the catalog knows.

        The catalog may be newer than the log, or have lost the table.
        """
        source = self.describe([relation.oid]).get(relation.oid)
        known = {each.name: each for each in source.stored} if source else {}
        type_names = self._connection.execute(
            "select coalesce(nullif(format_type(type, modifier), '???'), 'text')"
            " from unnest($1::oid[], $2::int[]) as t (type, modifier)",
            [list(relation.type_oids), list(relation.type_modifiers)],
        )
        columns = tuple(
            Column(name, type_name, known[name].number if name in known else 0)
            for name, (type_name,) in zip(relation.columns, type_names, strict=True)
        )
        key = source.key_names if source else []
        # With FULL identity the log flags every column, so only the catalog knows the key.
        if relation.identity != "f" and set(key) != set(relation.key):
            key = list(relation.key)
        if not set(key) <= set(relation.columns):
            key = []
        current = self.shape(source) if source else None
        same = current is not None and current.columns == columns
        return Table(
            schema=relation.namespace,
            name=relation.name,
            columns=columns,
            key=tuple(relation.columns.index(name) for name in key),
            generated=current.generated if same and current else (),
            types=current.types if same and current else self._user_types(relation.type_oids),
        )

    def _user_types(self, oids: Iterable[int | None]) -> tuple[UserType, ...]:
        """Each after those that it is built from."""
        found = [self._user_type(oid) for oid in oids if oid and oid >= _FIRST_USER_OID]
        return tuple(dict.fromkeys(each for types in found for each in types))

    def _user_type(self, oid: int) -> tuple[UserType, ...]:
        if oid not in self._types:
            self._types[oid] = ()
            row = self._connection.execute(query(__package__, "describe_type"), [oid]).fetchone()
            if row:
                schema, name, definition, parts = row
                own = (UserType(schema, name, definition),) if definition else ()
                self._types[oid] = self._user_types(parts) + own
        return self._types[oid]


def _leaves(described: dict[int, SourceTable], top: int, family: list[int]) -> list[SourceTable]:
    tables = (described.get(oid) for oid in sorted(family) if oid != top)
    return [table for table in tables if table and table.kind != "p"]
