"""Plans the DDL that makes a target table fit its source table's schema. No I/O.

ClickHouse's DDL is not transactional. So each plan starts from the table as it is now, and may be
interrupted after any statement.
"""

import hashlib
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from pumphouse.errors import Blocked
from pumphouse.tables import Column, Table
from pumphouse_workers.sinks.clickhouse.column_types import ClickHouseType, holds
from pumphouse_workers.sinks.clickhouse.server import DURABLE, literal, quoted
from pumphouse_workers.sinks.clickhouse.targets import (
    DELETED,
    FLOORS,
    OWNER,
    VERSION,
    VIEW_MARK,
    Name,
    Owner,
    Target,
    TargetColumn,
    mismatch,
)

_ENGINE = re.compile(rf"\w*ReplacingMergeTree\((.*, )?{VERSION}, {DELETED}\)")
_TTL = re.compile(r"( TTL .*?)(?: SETTINGS |$)")


@dataclass(frozen=True)
class TargetSchema:
    """What a target should look like: its name, its owner, and a type for each source column."""

    name: Name
    table: Table
    types: Sequence[ClickHouseType]
    owner: Owner

    def column_comment(self, column: Column) -> str:
        """Return the comment that ties a target column to its source column through renames."""
        return f"pumphouse {self.table.id}.{column.id}"

    def type_of(self, at: int, nullable: bool = False) -> str:
        """Return the type to declare for the column at this index, with Nullable if it needs it."""
        required = at in self.table.key or (self.table.columns[at].not_null and not nullable)
        return self.types[at].name if required else f"Nullable({self.types[at].name})"


def create_floors(database: str) -> str:
    """Return the statement that creates a database's table of floors. See `Name.floor`."""
    return (
        f"create table if not exists {quoted(database, FLOORS)} (id String, floor UInt256)"
        f" engine = ReplacingMergeTree(floor) order by id {DURABLE}"
    )


def create(schema: TargetSchema) -> str:
    return _create(
        schema, schema.name, [_definition(schema, at) for at in range(len(schema.types))]
    )


def view(schema: TargetSchema) -> tuple[str, str]:
    """Return the statement for the view of current rows, and the comment that it sets.

    The comment has a hash of the query, and so shows whether an existing view is up to date.
    """
    select = (
        f"select {', '.join(quoted(each.name) for each in schema.table.columns)}"
        f" from {schema.name.sql} final"
        f" where {DELETED} = 0 and {VERSION} >= {schema.name.floor(schema.owner)}"
    )
    comment = VIEW_MARK + hashlib.sha256(select.encode()).hexdigest()[:16]
    return (
        f"create or replace view {schema.name.view.sql} as ({select}) comment '{comment}'",
        comment,
    )


def check_adoptable(schema: TargetSchema, target: Target) -> None:
    """Raise `Blocked` unless the sink can use a table that a user or another pipeline created."""
    own = [target.columns[each].type for each in (VERSION, DELETED) if each in target.columns]
    if not _ENGINE.match(target.engine) or own != ["UInt256", "UInt8"]:
        wanted = f"ReplacingMergeTree({VERSION}, {DELETED}), with a UInt256 and a UInt8"
        raise mismatch(schema.name, f"its engine must be {wanted}")
    order = re.search(r"ORDER BY (.*?)( SETTINGS | TTL | SAMPLE BY |$)", target.engine)
    if set(target.key) != set(schema.table.key_names) or (order and "(" in order[1][1:]):
        key = ", ".join(schema.table.key_names)
        raise mismatch(
            schema.name, f"it must be sorted by ({key}), and partitioned by nothing else"
        )
    for column, clickhouse_type in zip(schema.table.columns, schema.types, strict=True):
        existing = target.columns.get(column.name)
        if existing and not (
            holds(existing.base, clickhouse_type.name) or holds(clickhouse_type.name, existing.base)
        ):
            raise mismatch(schema.name, f"its column {column.name} must be {clickhouse_type.name}")


def matched(schema: TargetSchema, target: Target) -> list[TargetColumn | None]:
    """Return the target column that holds each source column, or None where there is none."""
    marked = {each.comment: each for each in target.columns.values()}
    ours = f"pumphouse {schema.table.id}."

    def find(column: Column) -> TargetColumn | None:
        named = target.columns.get(column.name)
        if not column.id:
            return named
        free = named and (named.comment == f"{ours}0" or not named.comment.startswith(ours))
        return marked.get(schema.column_comment(column)) or (named if free else None)

    return list(map(find, schema.table.columns))


def adapt(
    schema: TargetSchema, target: Target, scratch: Name, indexes: Callable[[], list[str]] = list
) -> list[str]:
    """Return the statements that make an existing target fit the schema.

    ClickHouse cannot alter a key, so a table that needs another key is rebuilt as `scratch` and
    then swapped in. Only then is `indexes` called, for the index definitions that the new table
    must keep. Raises `Blocked` if the table needs a rebuild and cannot have one.
    """
    found, table = matched(schema, target), schema.table
    key = [(table.columns[at].name, schema.types[at].name, found[at]) for at in table.key]
    if len(key) == len(target.key) and all(
        each and each.name == name and name in target.key and holds(each.base, type_name)
        for name, type_name, each in key
    ):
        return [f"alter table {schema.name.sql} {each}" for each in _alter(schema, target, found)]
    if target.engine.startswith("Replicated"):
        raise Blocked(
            "target_mismatch",
            f"Table {schema.name} in ClickHouse is replicated and needs another key, "
            "which ClickHouse cannot alter.",
            "Drop it on every replica, and create it again, empty, sorted by "
            f"({', '.join(f'{name} {type_name}' for name, type_name, _ in key)}). "
            f"Then run: pumphouse backfill {schema.owner.pipeline} "
            f"{shlex.quote(schema.owner.source)} --sink {schema.owner.sink}",
        )
    return list(_rebuild(schema, target, found, scratch, indexes()))


def _alter(
    schema: TargetSchema, target: Target, found: Sequence[TargetColumn | None]
) -> Iterator[str]:
    wanted = [column.name for column in schema.table.columns]
    names = {each.name: each.name for each in target.columns.values()}
    for name, each in zip(wanted, found, strict=True):
        if name in names and not (each and each.name == name):
            names[name] = _free_name(name, [*wanted, *names.values()])
            yield f"rename column {quoted(name)} to {quoted(names[name])}"
    for at, (column, each) in enumerate(zip(schema.table.columns, found, strict=True)):
        name, clickhouse_type = quoted(column.name), schema.types[at]
        if each and names[each.name] != column.name:
            yield f"rename column {quoted(names[each.name])} to {name}"
        if each is None or not _keeps_values(each, clickhouse_type):
            if each:
                yield f"drop column {name}"
            yield f"add column {_definition(schema, at, added=True)}"
            continue
        if at not in schema.table.key and not _fits(each, clickhouse_type, column):
            yield f"modify column {name} {schema.type_of(at, each.nullable)}"
        if column.id and each.comment != schema.column_comment(column):
            yield f"comment column {name} {literal(schema.column_comment(column))}"


def _rebuild(
    schema: TargetSchema,
    target: Target,
    found: Sequence[TargetColumn | None],
    scratch: Name,
    indexes: Sequence[str],
) -> Iterator[str]:
    """Yield the statements that fill a new table, swap it in and drop the old one."""
    table = schema.table
    definitions, moved = [], {VERSION: VERSION, DELETED: DELETED}
    for at, each in enumerate(found):
        kept = each if each and _keeps_values(each, schema.types[at]) else None
        definitions.append(
            _definition(schema, at, added=not kept, nullable=bool(kept and kept.nullable))
        )
        if kept:
            moved[table.columns[at].name] = kept.name
    for each in target.columns.values():
        if each not in found and each.name not in (VERSION, DELETED):
            name, taken = each.name, [*table.column_types, *moved]
            if name in taken:
                name = _free_name(name, [*taken, *target.columns])
            # A column of the user's own, which a TTL may depend on, is filled by its default.
            definitions.append(
                f"{quoted(name)} {each.type} {each.default} comment {literal(each.comment)}"
            )
            if not each.default.startswith(("ALIAS", "EPHEMERAL")):
                moved[name] = each.name
    ttl = found_ttl[1] if (found_ttl := _TTL.search(target.engine)) else ""
    for new, old in moved.items():
        if old != new and re.search(rf"(?<!\w){re.escape(old)}(?!\w)", " ".join([ttl, *indexes])):
            raise Blocked(
                "target_mismatch",
                f"Table {schema.name} in ClickHouse has a TTL or an index that uses {old}, "
                f"and must be built anew with that column named {new}.",
                "Remove the TTL or the index, run `pumphouse retry`, and add it again.",
            )
    yield _create(schema, scratch, [*definitions, *indexes], ttl)
    if keeps_rows(schema, target):
        yield (
            f"insert into {scratch.sql} ({', '.join(map(quoted, moved))})"
            f" select {', '.join(map(quoted, moved.values()))} from {schema.name.sql}"
            " settings insert_allow_materialized_columns = 1"
        )
    yield f"exchange tables {scratch.sql} and {schema.name.sql}"
    yield drop_scratch(scratch)


def drop_scratch(scratch: Name) -> str:
    """Return the statement that drops a scratch table, even one over the default limit of 50 GB."""
    return f"drop table if exists {scratch.sql} settings max_table_size_to_drop = 0"


def keeps_rows(schema: TargetSchema, target: Target) -> bool:
    """Return whether a rebuild keeps the target's rows: its key must have the same columns."""
    found = matched(schema, target)
    key = [(found[at], schema.types[at].name) for at in schema.table.key]
    return len(key) == len(target.key) and all(
        existing
        and existing.name in target.key
        and (holds(type_name, existing.base) or holds(existing.base, type_name))
        for existing, type_name in key
    )


def _create(schema: TargetSchema, name: Name, definitions: Sequence[str], ttl: str = "") -> str:
    return (
        f"create table {name.sql} ({', '.join(definitions)}, {VERSION} UInt256, {DELETED} UInt8)"
        f" engine = ReplacingMergeTree({VERSION}, {DELETED})"
        f" order by ({', '.join(map(quoted, schema.table.key_names))}){ttl} {DURABLE}"
        f" comment {literal(OWNER.dump_text(schema.owner))}"
    )


def _definition(schema: TargetSchema, at: int, added: bool = False, nullable: bool = False) -> str:
    """Return a column's definition. An added one's default is the value for existing rows."""
    column, default = schema.table.columns[at], ""
    if added and (old := old_value(schema, at)):
        default = f" default {old}"
    type_name = schema.type_of(at, nullable or (added and not default))
    comment = literal(schema.column_comment(column))
    return f"{quoted(column.name)} {type_name}{default} comment {comment}"


def old_value(schema: TargetSchema, at: int) -> str | None:
    """Return the literal for rows older than the column, or None if there is none that fits."""
    text = schema.table.columns[at].old_value
    try:
        return None if text is None else schema.types[at].literal(text.encode())
    except ValueError:
        return None


def _keeps_values(existing: TargetColumn, clickhouse_type: ClickHouseType) -> bool:
    """Return whether a column can change to this type without being dropped and added again."""
    return (
        clickhouse_type.name == "String"
        or holds(clickhouse_type.name, existing.base)
        or holds(existing.base, clickhouse_type.name)
    )


def _fits(existing: TargetColumn, clickhouse_type: ClickHouseType, column: Column) -> bool:
    """Return whether an existing column needs no ALTER.

    A wider type stays, unless it is a Decimal where the source has an integer.
    """
    alike = existing.base[:3] == clickhouse_type.name[:3]
    return (
        alike
        and holds(existing.base, clickhouse_type.name)
        and (existing.nullable or column.not_null)
    )


def _free_name(name: str, taken: Sequence[str]) -> str:
    return next(each for number in count(1) if (each := f"{name}_dropped_{number}") not in taken)
