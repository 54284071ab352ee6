"""Chooses each source table's target name and column types, and checks that they can be used."""

import secrets

from pydantic import Field

from pumphouse.column_types import ColumnType
from pumphouse.errors import Blocked
from pumphouse.names import ColumnPattern, TargetTemplate
from pumphouse.specs import DEFAULT_TARGET, ColumnName, SinkSpec, Spec
from pumphouse.tables import Table
from pumphouse_workers.sinks.clickhouse import ddl, targets
from pumphouse_workers.sinks.clickhouse.checkpoint_store import StateTable
from pumphouse_workers.sinks.clickhouse.column_types import TEXT, clickhouse_type_of
from pumphouse_workers.sinks.clickhouse.server import Server
from pumphouse_workers.sinks.clickhouse.targets import DELETED, VERSION, Name, Owner, Target


class Options(Spec):
    """The settings that only a ClickHouse sink has."""

    as_text: list[ColumnName] = Field(default_factory=list)
    skip_generated: bool = False
    linger_seconds: float = Field(default=1, ge=0, le=60)


class Layout:
    """Maps source tables to targets, according to one sink's settings."""

    def __init__(self, spec: SinkSpec, database: str) -> None:
        """`database` is the one in the URL. Every table goes there unless `target` is set."""
        self.options = Options.model_validate(spec.options)
        own = database and spec.target == DEFAULT_TARGET
        self._template = TargetTemplate("{table}" if own else spec.target, database or "default")
        self._as_text = list(map(ColumnPattern, self.options.as_text))

    def name_of(self, pipeline: str, table: Table) -> Name:
        return Name(*self._template.fill(pipeline, table.schema, table.name))

    def schema_of(self, server: Server, owner: Owner, table: Table) -> ddl.TargetSchema:
        """Return what the table's target should look like. Raises `Blocked` if it can have none."""
        self._check(table)
        types = [
            TEXT
            if any(each.takes(table, column.name) for each in self._as_text)
            else clickhouse_type_of(ColumnType.of(table, column.type), server.has_wide_dates)
            for column in table.columns
        ]
        return ddl.TargetSchema(self.name_of(owner.pipeline, table), table, types, owner)

    def _check(self, table: Table) -> None:
        name, leave_out = table.qualified, "leave the table out of this sink's `tables`."
        if not table.key:
            cause = f"Table {name} has no key, and ClickHouse replaces and deletes rows by key."
            raise Blocked("no_key", cause, f"Give it a primary key, or {leave_out}")
        if reserved := {VERSION, DELETED} & table.column_types.keys():
            cause = f"Column {min(reserved)} of {name} has a name that this sink needs itself."
            raise Blocked("bad_target", cause, f"Rename or exclude it, or {leave_out}")
        if table.generated and not self.options.skip_generated:
            raise Blocked(
                "generated_column",
                f"Column {table.generated[0].name} of {name} is generated, so the log lacks it.",
                "To copy the table without such columns, set skip_generated = true on this sink.",
            )


def new_owner(server: Server, pipeline_id: str, pipeline: str, sink: str, table: Table) -> Owner:
    return Owner(
        pipeline_id=pipeline_id,
        pipeline=pipeline,
        sink=sink,
        source=table.qualified,
        state_database=server.home,
        era_base=0,
        floor_id=secrets.token_hex(8),
    )


def is_live(server: Server, owner: Owner) -> bool:
    """Return whether a target's owner still writes to it, according to the owner's checkpoint."""
    return StateTable(server, owner.pipeline_id, owner.sink, owner.state_database).follows(
        owner.source
    )


def check_free(server: Server, schema: ddl.TargetSchema, target: Target) -> None:
    """Raise `Blocked` unless this sink may adopt a target that it does not own yet."""
    if (other := target.owner) and is_live(server, other):
        raise Blocked(
            "target_taken",
            f"Table {schema.name} in ClickHouse is already written by sink {other.sink} "
            f"of pipeline {other.pipeline}, from {other.source}.",
            'Give one of them another `target`, such as "{pipeline}.{schema}_{table}".',
        )
    ddl.check_adoptable(schema, target)


def view_comment(server: Server, name: Name) -> str | None:
    """Return the comment of the target's view, or None if there is no view.

    Raises `Blocked` if something else has the view's name.
    """
    view = targets.describe(server, name.view)
    if view and not view.comment.startswith(targets.VIEW_MARK):
        raise targets.mismatch(name, f"{name.view}, the name of its view, is taken")
    return view.comment if view else None
