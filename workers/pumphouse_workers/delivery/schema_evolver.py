"""Keeps a sink's targets in the shapes that a batch needs, as far as its policy allows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pumphouse import schema
from pumphouse.changes import Batch
from pumphouse.positions import Position
from pumphouse.progress import Approval, ClearColumns, SinkCommand
from pumphouse.schema import AppliedChange, AwaitingApproval, SchemaChange, SchemaPlan
from pumphouse.specs import SinkSpec
from pumphouse.tables import Catalog, Table
from pumphouse_workers.delivery.table_tracker import TableTracker
from pumphouse_workers.protocols import ClearsColumns, Sink


@dataclass(frozen=True)
class Migration:
    """What it takes for one target to fit a shape that a batch has brought."""

    seen: Table
    #: None if the table must be copied again before it can be followed.
    table: Table | None
    #: None if the target has to be made, or looked at, for the first time.
    former: Table | None = None
    changes: Sequence[SchemaChange] = ()
    left_to_catalog: bool = False

    @property
    def backfill(self) -> bool:
        return self.left_to_catalog or any(schema.classify(each).backfill for each in self.changes)


class SchemaEvolver:
    def __init__(
        self,
        pipeline: str,
        spec: SinkSpec,
        sink: Sink,
        tracker: TableTracker,
        commands: Sequence[SinkCommand],
    ) -> None:
        self._pipeline = pipeline
        self._spec = spec
        self._sink = sink
        self._tracker = tracker
        self._approvals = {each.id: each.by for each in commands if isinstance(each, Approval)}
        self._clearances = [each for each in commands if isinstance(each, ClearColumns)]
        self._deferred: list[SchemaChange] = []
        #: The shapes that have been dealt with since the last catalog.
        self._seen: dict[str, Table] = {}

    def needed_by(self, batch: Batch) -> list[Migration]:
        """Changes nothing, so that all before the batch can still be committed by itself."""
        if batch.catalog:
            return list(self._needed_by_catalog(batch.catalog, batch.through))
        if batch.chunk and self._tracker.wants(batch.chunk):
            table = batch.chunk.table
            return [self._assess(table, batch.through)] if self._is_news(table) else []
        return [
            self._assess(table, batch.position_of_first(number))
            for number, table in batch.tables.items()
            if self._is_news(table)
        ]

    def require_approval(self, needed: Sequence[Migration]) -> None:
        plans = []
        for each in needed:
            waiting = [
                change.id
                for change in each.changes
                if schema.needs_approval(change, self._spec.schema_changes)
                and change.id not in self._approvals
            ]
            if waiting and each.table and each.former:
                ddl, error = self._sink.dry_run(each.table, each.former)
                target = self._sink.target_of(each.table)
                name, changes = each.table.qualified, list(each.changes)
                plans.append(SchemaPlan(name, target, changes, waiting, ddl, error, each.backfill))
        if plans:
            raise AwaitingApproval(self._pipeline, plans)

    def follow_log(self, each: Migration) -> None:
        """For a shape that came with rows. What needs a new copy is left to the next catalog."""
        name = each.seen.qualified
        self._seen[name] = each.seen
        if each.former is None:
            for other, state in list(self._tracker.tables.items()):
                if other != name and each.seen.id and state.table.id == each.seen.id:
                    # It has been renamed, and might be renamed back before the next catalog.
                    self._tracker.require_backfill(other)
        if self._spec.takes(each.seen):
            self._tracker.adopt(each.seen)
            if self._sink.capabilities.takes_events:
                self._tracker.expect(each.seen)
        if name not in self._tracker.followed:
            return
        if each.seen.relayed:
            if self._prepare(each, each.table or each.seen) or each.table is None or each.backfill:
                self._tracker.require_backfill(name)
        elif each.table is None or each.backfill:
            self._deferred += each.changes
            self._tracker.require_backfill(name)
        elif self._prepare(each, each.table):
            self._tracker.require_backfill(name)

    def follow_catalog(
        self, catalog: Catalog, needed: Sequence[Migration], position: Position
    ) -> None:
        self.forget_missing()
        taken = [entry for entry in catalog.entries if self._spec.takes(entry.table)]
        self._tracker.take_catalog(catalog, taken, position)
        for each in needed:
            if self._prepare(each, each.seen) or each.backfill:
                self._tracker.copy_again(each.seen.qualified, position)
        for entry in taken:
            if not self._tracker.tables[entry.table.qualified].made:
                self._tracker.update(entry.table.qualified, table=entry.table)
            if entry.table.qualified not in self._tracker.copying:
                self._make(entry.table)
        self._clear_columns([entry.table for entry in taken])
        # The catalog may have overtaken an approved change. Its approval is spent all the same.
        self._record([change for change in self._deferred if change.id in self._approvals])
        self._tracker.unsaved.finished_commands += self._approvals
        self._approvals.clear()
        self._deferred.clear()
        self._seen.clear()

    def forget_missing(self) -> None:
        """A target that was dropped at the sink is made and copied again."""
        made = [state.table for state in self._tracker.tables.values() if state.made]
        for table in self._sink.missing(made):
            self._tracker.require_backfill(table.qualified)
            self._tracker.update(table.qualified, made=False)

    def _clear_columns(self, tables: Sequence[Table]) -> None:
        """Obey each `ClearColumns`, now that no target has those columns in its schema."""
        for command in self._clearances:
            for table in tables:
                names = set(command.columns.get(table.qualified, ())) - table.column_types.keys()
                if names and isinstance(self._sink, ClearsColumns):
                    self._sink.clear_columns(table, names)
            self._tracker.unsaved.finished_commands.append(command.id)
        self._clearances = []

    def _make(self, table: Table) -> None:
        """For a table that gets no copy, and may get no change either."""
        if not self._tracker.tables[table.qualified].made:
            self._prepare(Migration(table, table), table)

    def _is_news(self, table: Table) -> bool:
        return self._seen.get(table.qualified) is not table

    def _needed_by_catalog(self, catalog: Catalog, position: Position) -> Iterator[Migration]:
        for entry in catalog.entries:
            table, state = entry.table, self._tracker.tables.get(entry.table.qualified)
            if state and state.made and state.table != table and self._spec.takes(table):
                former = schema.align(state.table, table)
                if not self._sink.missing([table]):
                    changes = schema.changes_between(former, table, state.version, position)
                    yield Migration(table, table, former, changes)

    def _assess(self, seen: Table, position: Position) -> Migration:
        state = self._tracker.tables.get(seen.qualified)
        if state is None:
            return Migration(seen, seen)
        if state.status != "followed" or state.table.id != seen.id:
            return Migration(seen, None)
        table = schema.settle(state.table, seen)
        if table is None or not state.made:
            return Migration(seen, table)
        if self._sink.missing([table]):
            return Migration(seen, None)
        former = schema.align(state.table, table)
        unsure = seen.generated is None
        if unsure and former.key and not table.key:
            # Perhaps only between dropping one key and adding the next. The catalog decides.
            return Migration(seen, None)
        changes = schema.changes_between(former, table, state.version, position)
        # A generated column may be in the way at the sink, and long gone at the source.
        in_the_way = (
            unsure and bool(former.generated) and any(each.kind == "alter_type" for each in changes)
        )
        return Migration(seen, table, former, changes, in_the_way)

    def _prepare(self, each: Migration, table: Table) -> bool:
        name = table.qualified
        outdated = self._sink.prepare(table, each.former)
        version = self._tracker.tables[name].version + bool(each.changes)
        self._tracker.update(name, table=table, made=True, version=version)
        self._record(each.changes)
        return outdated

    def _record(self, changes: Sequence[SchemaChange]) -> None:
        unsaved = self._tracker.unsaved
        for change in changes:
            approver = self._approvals.pop(change.id, None)
            unsaved.schema_changes.append(AppliedChange(change, approver))
            if approver:
                unsaved.finished_commands.append(change.id)
