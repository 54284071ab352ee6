"""The delivery pump: from the outbox into one sink."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakSet

from pumphouse import positions
from pumphouse.changes import Batch, Chunk
from pumphouse.coordination.outbox import Entry
from pumphouse.errors import Blocked
from pumphouse.monitoring.status import OwnerStatus
from pumphouse.positions import Position, ResumePoint
from pumphouse.progress import LostCheckpoint, SinkReport
from pumphouse.session import Session
from pumphouse.specs import SinkSpec
from pumphouse.tables import Table
from pumphouse_workers.delivery import upstream_offsets
from pumphouse_workers.delivery.continuity import Verdict, judge
from pumphouse_workers.delivery.schema_evolver import SchemaEvolver
from pumphouse_workers.delivery.table_tracker import TableTracker
from pumphouse_workers.protocols import LAST_COMMIT, Sink
from pumphouse_workers.runtime import garbage
from pumphouse_workers.runtime.runner_control import RunnerControl
from pumphouse_workers.runtime.throttle import turn
from pumphouse_workers.transforms.masks import Masks

_RESET_WAIT_SECONDS = 0.05
_IDLE_READ_SECONDS = 4
_NO_CHUNK_SECONDS = 2
_LINGER_LOOK_SECONDS = 0.05
_BACKLOG_BYTES = 128 * 1024
# Shared out among this process's deliveries. Each reads at least one batch.
_READ_BYTES_IN_ALL = 16 * 1024 * 1024
_deliveries: "WeakSet[Delivery]" = WeakSet()
_RUNNING = OwnerStatus("running")
_AWAITING_RESET = OwnerStatus(
    "retrying", "Waiting for capture to read again from this sink's checkpoint.", "awaiting_reset"
)


class Delivery:
    def __init__(
        self, session: Session, spec: SinkSpec, sink: Sink, masks: Masks, control: RunnerControl
    ) -> None:
        self._session = session
        self._spec = spec
        self._sink = sink
        self._masks = masks
        self._control = control
        self._takes_events = sink.capabilities.takes_events
        checkpoint = sink.start()
        self._tracker = TableTracker(checkpoint, spec.backfill)
        if LostCheckpoint() in checkpoint.commands:
            if not self._tracker.copies_everything:
                raise self._gap(
                    "Redis has lost the checkpoint of sink {}, and the source keeps none."
                )
            self._tracker.unsaved.finished_commands.append(LostCheckpoint().id)
        pipeline = session.partition.pipeline
        self._evolver = SchemaEvolver(pipeline, spec, sink, self._tracker, checkpoint.commands)
        self._committed = self._applied = checkpoint.position
        self._committed_resume = self._resume = checkpoint.resume
        self._started_from = ResumePoint(self._applied, self._resume) if self._applied else None
        #: A new sink must not begin in the middle of a transaction.
        self._joined = checkpoint.position is not None
        self._unwritten: list[Batch] = []
        self._written_at = 0.0
        self._chunk_at = time.monotonic()
        self._report: SinkReport | None = None
        self._report_is_stale = False
        _deliveries.add(self)
        self._evolver.forget_missing()
        self._renew_report()
        self.refresh()

    def run(self) -> None:
        """Returns when told to stop. An open transaction is left for the sink to roll back."""
        while not self._control.stopping:
            self._linger()
            self.step()

    def step(self) -> None:
        with turn(self._control, needed=self._session.readable_bytes > _BACKLOG_BYTES):
            self._read_and_deliver()
        self._look_past_waiting_copies()
        self.refresh()

    def _look_past_waiting_copies(self) -> None:
        now = time.monotonic()
        if not self._tracker.copying:
            self._chunk_at = now
        elif now - self._chunk_at > _NO_CHUNK_SECONDS and self._applied == self._committed:
            self._chunk_at = now
            if self._tracker.ask_for_more_copies():
                self._renew_report()

    def _linger(self) -> None:
        """For a sink that wants large writes. A copy's chunks are large already."""
        until = self._written_at + self._sink.capabilities.linger_seconds
        while time.monotonic() < until and not (self._tracker.copying or self._control.stopping):
            if self._session.readable_bytes >= self._read_bytes // 2:
                return
            self._control.sleep(_LINGER_LOOK_SECONDS)
            self._control.touch()
            self.refresh()

    @property
    def _read_bytes(self) -> int:
        return min(self._sink.capabilities.read_bytes, _READ_BYTES_IN_ALL // len(_deliveries))

    def refresh(self) -> None:
        """Tells Redis how far the sink is, and learns what there is to read."""
        self._session.checkpoint(
            self._committed, self._applied, self._report, self._read_bytes, self._committed_resume
        )
        self._report = None

    def _renew_report(self) -> None:
        self._dead_letters = self._sink.dead_letters
        self._report = replace(
            self._tracker.report(), dead_letters=self._dead_letters, started_from=self._started_from
        )
        if self._takes_events:
            # An event sink has no target that could be left behind.
            self._report = replace(self._report, retired=())
        self._report_is_stale = False

    def _read_and_deliver(self) -> None:
        # Briefly at first, since the partition is not shown as running until this returns.
        timeout = _IDLE_READ_SECONDS if self._control.status is _RUNNING else 0
        with self._control.waiting_for_work():
            entries = self._session.read(timeout)
        if not self._control.stopping:
            self._control.report(self._session, self._deliver(entries))
        garbage.note(sum(each.size_bytes for each in entries))

    def _deliver(self, entries: Sequence[Entry]) -> OwnerStatus:
        """Commits once, at the last boundary that the entries reach."""
        for entry in entries:
            verdict = self._judge(entry)
            if verdict is Verdict.SKIP:
                continue
            if verdict is not Verdict.TAKE or not positions.is_boundary(entry.batch.through):
                self._commit()
            if verdict is Verdict.GAP:
                raise self._gap("The source no longer has changes that sink {} needs.")
            if verdict is Verdict.RESET:
                self._session.request_reset(entry.reset)
                self._control.sleep(_RESET_WAIT_SECONDS)
                return _AWAITING_RESET
            self._take(self._masks.shapes(entry.batch.beyond(self._applied or "")))
            if entry.batch.catalog or (entry.batch.chunk and self._takes_events):
                self._commit()
        self._write()
        self._commit()
        return _RUNNING

    def _judge(self, entry: Entry) -> Verdict:
        batch = entry.batch
        eras = {positions.era_of(each) for each in (batch.after, self._applied) if each}
        if batch.follows and self._applied and batch.through > self._applied:
            if len(eras) > 1:
                return judge(entry, self._applied, True, self._tracker.copies_everything)
            continues = upstream_offsets.continues(batch, self._applied, self._resume)
            return Verdict.TAKE if continues else Verdict.RESET
        if batch.resume and not batch.resume.startswith(LAST_COMMIT) and len(eras) == 1:
            # Such a source starts wherever the oldest sink is, or else blocks by itself.
            entry = replace(entry, first=False)
        if not self._takes_events:
            return judge(entry, self._applied, self._tracker.can_miss_changes)
        # The source was told of a checkpoint that Redis has since lost, so the sink has it all.
        forgotten = self._session.checkpoint_may_be_old and len(eras) == 1
        return judge(entry, self._applied, True, forgotten or self._tracker.copies_everything)

    def _take(self, batch: Batch) -> None:
        self._joined |= positions.is_boundary(batch.after)
        if not self._joined:
            self._applied, self._resume = batch.through, batch.resume
            return
        if batch.catalog and not self._tracker.wants_catalog(batch.through):
            batch = replace(batch, catalog=None)
        if batch.follows and not self._takes_events:
            batch = upstream_offsets.in_known_schemas(batch, self._tracker.schema_of)
        needed = self._evolver.needed_by(batch)
        if needed or batch.catalog or batch.chunk or batch.unlogged:
            self._write()
        if any(each.changes for each in needed):
            # All that comes before a schema change is delivered, even if the change must wait.
            self._commit()
            self.refresh()
            self._evolver.require_approval(needed)

        for name in batch.unlogged:
            self._tracker.require_backfill(name)
        if batch.catalog:
            self._evolver.follow_catalog(batch.catalog, needed, batch.through)
            self._report_is_stale = True
        else:
            for each in needed:
                self._evolver.follow_log(each)
            self._take_changes(batch)
        if batch.chunk and self._tracker.wants(batch.chunk):
            self._take_chunk(batch.chunk, batch.through)
        self._applied, self._resume = batch.through, batch.resume

    def _take_changes(self, batch: Batch) -> None:
        self._tracker.track_keys_to_reread(batch)
        if self._sink.capabilities.partitioned:
            self._tracker.reread_moved_rows(batch)
        if self._takes_events:
            names = {table.qualified for table in batch.tables.values() if self._spec.takes(table)}
        else:
            names = self._tracker.followed
        followed = batch.only(names)
        if self._tracker.copying and not self._takes_events:
            for table in followed.tables.values():
                self._begin_copy(table, batch.after)
        if followed.transactions:
            self._unwritten.append(self._masks.rows(followed))
        if not self._tracker.copying:
            return
        for table in followed.tables.values():
            # The last of its strays may just have been written or deleted.
            if self._tracker.is_complete(table.qualified):
                self._write()
                self._tracker.finish_copy(table.qualified)
                self._sink.end_copy(table)

    def _take_chunk(self, chunk: Chunk, position: Position) -> None:
        self._chunk_at = time.monotonic()
        self._begin_copy(chunk.table, position)
        self._sink.write_chunk(self._masks.chunk_rows(chunk), position)
        if self._tracker.take_chunk(chunk):
            self._sink.end_copy(chunk.table)

    def _begin_copy(self, table: Table, position: Position) -> None:
        """At a table's first chunk or change, so that one transaction does not touch them all."""
        existing_rows = self._tracker.start_copy(table.qualified)
        if existing_rows == "refuse" and self._sink.has_rows(table):
            partition = self._session.partition
            raise Blocked(
                "target_occupied",
                f"The sink already has rows in the target of {table.qualified}, "
                "and a copy would delete those that the source lacks.",
                "Rename that table and `retry`, or agree with: pumphouse backfill "
                f"{partition.pipeline} {shlex.quote(table.qualified)} --sink {partition.sink}",
            )
        if existing_rows:
            self._sink.begin_copy(table, existing_rows, position)

    def _write(self) -> None:
        if not self._unwritten:
            return
        for name in self._sink.write(self._unwritten, self._tracker.copying):
            # A sink that takes changes only is expected to lack rows that are then deleted.
            if self._spec.backfill or self._tracker.tables[name].table.key:
                self._tracker.require_backfill(name)
        self._unwritten, self._written_at = [], time.monotonic()

    def _commit(self) -> None:
        """Does nothing inside a source transaction."""
        position = self._applied
        if position is None or position == self._committed or not positions.is_boundary(position):
            return
        self._write()
        self._session.check_open()
        unsaved = self._tracker.take_unsaved()
        unsaved.resume = self._resume
        self._sink.commit(position, unsaved)
        self._committed, self._committed_resume = position, self._resume
        if unsaved.tables or self._report_is_stale or self._sink.dead_letters != self._dead_letters:
            self._renew_report()

    def _gap(self, cause: str) -> Blocked:
        partition = self._session.partition
        return Blocked(
            "gap",
            cause.format(partition.sink),
            "To copy its tables again in place, run: "
            f"pumphouse backfill {partition.pipeline} --sink {partition.sink}",
        )
