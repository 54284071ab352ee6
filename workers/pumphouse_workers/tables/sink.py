"""The `Sink` that writes to a `TargetDatabase`, exactly once."""

import json
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from pumphouse.changes import (
    INSERT,
    NULL,
    UNCHANGED,
    UPDATE,
    Batch,
    Change,
    Chunk,
    Row,
    values_of,
)
from pumphouse.errors import PumphouseError
from pumphouse.positions import Position
from pumphouse.progress import Checkpoint, CheckpointDelta, ExistingRows
from pumphouse.tables import Table
from pumphouse_workers.protocols import ConnectorContext, Sink
from pumphouse_workers.tables import migration
from pumphouse_workers.tables.compaction import NetEffect, changes_by_table
from pumphouse_workers.tables.database import Step, Target, TargetDatabase, Values
from pumphouse_workers.tables.state import (
    LEFTOVERS,
    FencedCheckpoint,
    StateTable,
    backfills_scope,
    owner_key,
)


class TableSink(Sink):
    """Turns batches and chunks into upserts, deletes and DDL steps.

    Each transaction first locks the checkpoint and checks the fencing token, and it ends by moving
    the checkpoint. So the data and the checkpoint commit together, and only for the latest owner.
    """

    def __init__(
        self,
        context: ConnectorContext,
        database: TargetDatabase,
        target_name: Callable[[Table], str],
        explained: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`explained` turns the driver's errors into `Transient` and `Blocked`."""
        self._heartbeat = context.heartbeat
        self._target_name = target_name
        self._explained = explained
        self._database = database
        self._state = StateTable(self._database)
        self._checkpoint = FencedCheckpoint(self._state, context, target_name)
        self._backfills_scope = backfills_scope(context.pipeline_id, context.sink or "")
        #: By source table: the id of a backfill that must end with a sweep.
        self._backfills: dict[str, str] = {}
        #: By source table: the schema that it was last prepared with, and its target.
        self._prepared: dict[str, tuple[Table, Target]] = {}
        self._in_transaction = False
        self._has_dry_run = False

    def start(self) -> Checkpoint:
        with self._explained():
            self._state.install()
            checkpoint = self._checkpoint.fence()
            self._backfills = self._state.read_all()[self._backfills_scope]
            self._database.commit()
        return checkpoint

    def target_of(self, table: Table) -> str:
        return self._target_name(table)

    def missing(self, tables: Collection[Table]) -> list[Table]:
        with self._reading():
            return [table for table in tables if not self._database.describe(self.target_of(table))]

    def prepare(self, table: Table, former: Table | None) -> bool:
        with self._reading():
            target, plan = self._plan(table, former)
            leftovers_changed = plan.leftovers != self._leftovers(target.name)
        if plan.steps or leftovers_changed:
            with self._writing():
                self._alter(target, plan.steps)
                self._state.write(LEFTOVERS, {owner_key(target.name): json.dumps(plan.leftovers)})
        self._prepared[table.qualified] = table, target
        return plan.needs_backfill

    def dry_run(self, table: Table, former: Table) -> tuple[list[str], str | None]:
        """Run the steps in the open transaction, which the delivery then abandons as it blocks."""
        steps: list[Step] = []
        failure, self._has_dry_run = None, True
        try:
            with self._writing():
                target, plan = self._plan(table, former)
                steps = plan.steps
                self._alter(target, steps)
        except PumphouseError as error:
            failure = error.cause
        return list(map(repr, steps)), failure

    def clear_columns(self, table: Table, names: Collection[str]) -> None:
        with self._writing():
            if target := self._database.describe(self.target_of(table)):
                self._alter(target, migration.clear(target, self._leftovers(target.name), names))

    def has_rows(self, table: Table) -> bool:
        with self._reading():
            return self._database.has_rows(self._prepared[table.qualified][1])

    def write(self, batches: Sequence[Batch], copying: Collection[str]) -> set[str]:
        with self._writing():
            by_table = changes_by_table(batches).items()
            lacking = {name for name, changes in by_table if not self._apply(name, changes)}
        return lacking.difference(copying)

    def begin_copy(self, table: Table, existing_rows: ExistingRows, position: Position) -> None:
        name = table.qualified
        _, target = self._prepared[name]
        with self._writing():
            self._forget_backfill(name)
            if existing_rows == "empty":
                self._delete_all(target)
            # A target that starts empty can hold no row that the source lacks.
            elif existing_rows != "keep" and self._database.has_rows(target):
                self._backfills[name] = secrets.token_hex(8)
                self._state.write(self._backfills_scope, {name: self._backfills[name]})

    def write_chunk(self, chunk: Chunk, position: Position) -> None:
        with self._writing():
            self._replace(chunk.table.qualified, chunk.removed, list(map(_decoded, chunk.rows)))

    def end_copy(self, table: Table) -> None:
        name = table.qualified
        if name in self._backfills:
            with self._writing():
                self._database.sweep(self._prepared[name][1], self._backfills[name])
                self._forget_backfill(name)

    def commit(self, position: Position, delta: CheckpointDelta) -> None:
        if self._has_dry_run:
            raise RuntimeError("A transaction with a dry run in it must never commit.")
        with self._writing():
            self._checkpoint.advance(position, delta)
            self._database.commit()
            self._in_transaction = False

    def close(self) -> None:
        self._database.close()

    def _apply(self, name: str, changes: Sequence[Change]) -> bool:
        """Write the changes' net effect. Returns False if an update's old row was missing."""
        table, target = self._prepared[name]
        if table.relayed:
            # An insert may be a repeat, whose row comes earlier among these changes.
            changes = [(UPDATE, *each[1:]) if each[0] == INSERT else each for each in changes]
        net = NetEffect(table, changes)
        if net.truncated:
            self._delete_all(target)
        rows: list[Values] = [_decoded(row) for row in (net.upserts | net.inserts).values()]
        # Unchanged TOAST values are read before any write, since rows may be swapping their keys.
        patches = list(net.patches.values())
        old_keys = [_key(table, origin) for origin, _ in patches]
        old_rows = list(self._database.lookup(target, old_keys)) if patches else []
        for (_, patch), old_row in zip(patches, old_rows, strict=True):
            if old_row is not None:
                rows.append(_patched(old_row, patch))
        self._replace(name, net.deletes.values(), rows)
        return None not in old_rows

    def _replace(self, name: str, deleted: Collection[Row], rows: Sequence[Values]) -> None:
        table, target = self._prepared[name]
        if deleted:
            self._database.delete(target, [_key(table, row) for row in deleted])
        if rows:
            backfill_id = self._backfills.get(name)
            self._database.upsert(target, [(*row, backfill_id) for row in rows])
        self._heartbeat.beat()

    def _delete_all(self, target: Target) -> None:
        # No row has this backfill id.
        self._database.sweep(target, "none")

    def _forget_backfill(self, name: str) -> None:
        if self._backfills.pop(name, None):
            self._state.delete(self._backfills_scope, [name])

    def _plan(self, table: Table, former: Table | None) -> tuple[Target, migration.Plan]:
        database, name = self._database, self.target_of(table)
        target, existing = migration.target_for(database, name, table), database.describe(name)
        leftovers = self._leftovers(name)
        return target, migration.plan(database, target, existing, table, former, leftovers)

    def _leftovers(self, target_name: str) -> dict[str, str]:
        (stored,) = self._state.read(LEFTOVERS, owner_key(target_name))
        return dict(json.loads(stored or "{}"))

    def _alter(self, target: Target, steps: Sequence[Step]) -> None:
        for step in steps:
            self._database.alter(target, step)
            self._heartbeat.beat()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._explained():
            if not self._in_transaction:
                self._checkpoint.begin()
                self._in_transaction = True
            yield

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with self._explained():
            yield
            if not self._in_transaction:
                # Some drivers start a transaction to read, which would hold its locks while idle.
                self._database.commit()


def _decoded(row: Row) -> list[str | None]:
    return [None if value == NULL else value.decode() for value in values_of(row)]


def _key(table: Table, row: Row) -> Values:
    values = values_of(row)
    return [None if values[index] == NULL else values[index].decode() for index in table.key]


def _patched(old_row: Values, patch: Row) -> Values:
    """Return an update's new row, with the old row's values where the log omitted them."""
    return [
        old_row[index] if value == UNCHANGED else None if value == NULL else value.decode()
        for index, value in enumerate(values_of(patch))
    ]
