"""Creates the sink's tables, and keeps them able to take the source's rows."""

from dataclasses import dataclass

from pydantic import TypeAdapter

from pumphouse.errors import Blocked
from pumphouse.tables import GeneratedColumn, Table
from pumphouse_workers.postgres.connection import Connection, one, query, quoted
from pumphouse_workers.sinks.postgres.checkpoints import ensure_schema, lock_for_ddl
from pumphouse_workers.sinks.postgres.column_types import holds


@dataclass(frozen=True)
class TargetColumn:
    type: str
    cast: str
    computed: bool
    always_identity: bool


@dataclass(frozen=True)
class Target:
    """A table as it is at the sink. The user may have made it."""

    partitioned: bool
    writable: bool
    columns: dict[str, TargetColumn]
    unique_keys: list[dict[str, str]]

    def key_operators(self, table: Table) -> dict[str, str] | None:
        """From each key column to the schema of its operators. None if no index is on the key."""
        return next((key for key in self.unique_keys if key.keys() == set(table.key_names)), None)


_TARGET = TypeAdapter(Target)


def name_of(table: Table) -> str:
    return quoted(table.schema, table.name)


def describe(connection: Connection, table: Table) -> Target | None:
    found = one(connection, query(__package__, "describe_target"), name_of(table))
    return _TARGET.validate_json(found) if found else None


def prepare(connection: Connection, table: Table, former: Table) -> Target:
    _create_types(connection, table)
    target = describe(connection, table)
    if target is None:
        ensure_schema(connection, table.schema)
        steps = [_create_table(table)]
    else:
        steps = [f"alter table {name_of(table)} {step}" for step in adapt(table, former, target)]
    for step in steps:
        connection.execute(step)
    if steps or target is None:
        return prepare(connection, table, table)
    return target


def adapt(table: Table, former: Table, target: Target) -> list[str]:
    """The ALTER TABLE actions that make a target fit, where that loses nothing."""
    columns, steps = dict(target.columns), []
    names = {column.name for column in table.columns}
    former_names = {column.id: column.name for column in former.columns if column.id}
    for column in table.columns:
        name, was = quoted(column.name), former_names.get(column.id)
        if column.name not in columns and was in columns and was not in names:
            return [f"rename {quoted(was)} to {name}"]
        existing = columns.get(column.name)
        if existing is None:
            steps.append(f"add {name} {column.type}")
        elif not holds(existing.type, column.type):
            if not holds(column.type, existing.type):
                raise _misfit(
                    table,
                    f"its column {column.name} is {existing.type}, "
                    f"and the source's is {column.type}",
                )
            steps.append(f"alter {name} type {column.type}")
    steps += [f"add {_generated(each)}" for each in table.generated if each.name not in columns]
    if table.key and target.key_operators(table) is None:
        raise _misfit(table, f"it has no unique index on ({', '.join(table.key_names)})")
    if not table.key and target.unique_keys:
        raise _misfit(table, "it has a unique index, and the source's rows have no key")
    return steps


def _misfit(table: Table, reason: str) -> Blocked:
    return Blocked(
        "target_mismatch",
        f"Table {table.qualified} at the sink does not fit the source's: {reason}.",
        "Alter it to fit, or drop it to have it made and copied again. "
        "Then apply the file or run `pumphouse retry`.",
    )


def _create_types(connection: Connection, table: Table) -> None:
    for each in table.types:
        name = quoted(each.schema, each.name)
        if one(connection, "select to_regtype($1) is null", name):
            lock_for_ddl(connection)
            ensure_schema(connection, each.schema)
            if one(connection, "select to_regtype($1) is null", name):
                connection.execute(each.definition)


def _create_table(table: Table) -> str:
    """With the key and no other constraint: the source has checked those."""
    parts = [(each.id, f"{quoted(each.name)} {each.type}") for each in table.columns]
    if table.generated:
        parts = sorted(parts + [(each.id, _generated(each)) for each in table.generated])
    definitions = [definition for _, definition in parts]
    if table.key:
        definitions.append(f"primary key ({', '.join(map(quoted, table.key_names))})")
    return f"create table {name_of(table)} ({', '.join(definitions)})"


def _generated(column: GeneratedColumn) -> str:
    return f"{quoted(column.name)} {column.type} generated always as ({column.expression}) stored"
