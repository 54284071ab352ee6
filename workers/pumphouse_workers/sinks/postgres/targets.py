"""Names a table's target, and reads how it is defined. The user may have created it."""

from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from pumphouse.errors import Blocked
from pumphouse.names import TargetTemplate
from pumphouse.specs import SinkSpec
from pumphouse.tables import Table
from pumphouse_workers.drivers.postgres.connection import Connection, one, query, quoted

_MAX_NAME_BYTES = 63


@dataclass(frozen=True)
class TargetColumn:
    type: str
    cast: str
    #: Set for a generated column.
    expression: str | None
    always_identity: bool
    comment: str | None


@dataclass(frozen=True)
class Target:
    """A table at the sink, as its catalog describes it."""

    partitioned: bool
    writable: bool
    columns: dict[str, TargetColumn]
    primary_key: str | None
    unique_keys: list[dict[str, str]]

    def key_operators(self, table: Table) -> dict[str, str] | None:
        """Return the schema of each key column's operators, or None if the key has no index."""
        return next((key for key in self.unique_keys if key.keys() == set(table.key_names)), None)


_TARGET = TypeAdapter(Target)


def retarget(spec: SinkSpec, pipeline: str, table: Table) -> Table:
    """Return the table under the name that it has at the sink."""
    schema, name = TargetTemplate(spec.target).fill(pipeline, table.schema, table.name)
    if max(len(schema.encode()), len(name.encode())) > _MAX_NAME_BYTES or schema == "pumphouse":
        raise Blocked(
            "bad_target",
            f"The target of {table.qualified} would be {schema}.{name}, which is reserved "
            f"or has a part longer than {_MAX_NAME_BYTES} bytes.",
            "Change the sink's `target`.",
        )
    return replace(table, schema=schema, name=name)


def name_of(table: Table) -> str:
    return quoted(table.schema, table.name)


def describe(connection: Connection, table: Table) -> Target | None:
    found = one(connection, query(__package__, "describe_target"), name_of(table))
    return _TARGET.validate_json(found) if found else None
