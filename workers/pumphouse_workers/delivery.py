"""The delivery pump: from the outbox into one sink."""

from collections.abc import Sequence

from pumphouse import positions
from pumphouse.changes import Batch, Chunk
from pumphouse.errors import Blocked
from pumphouse.outbox import Entry
from pumphouse.positions import Position
from pumphouse.progress import SinkReport
from pumphouse.session import Session
from pumphouse.status import OwnerStatus
from pumphouse.tables import Catalog, Table
from pumphouse_workers.chain import Verdict, judge
from pumphouse_workers.ledger import Ledger
from pumphouse_workers.protocols import Sink
from pumphouse_workers.pulse import Pulse

_RESET_WAIT_SECONDS = 0.05
_RUNNING = OwnerStatus("running")
_AWAITING_RESET = OwnerStatus(
    "retrying", "Waiting for capture to read again from this sink's checkpoint.", "awaiting_reset"
)


class Delivery:
    def __init__(self, session: Session, sink: Sink, pulse: Pulse) -> None:
        self._session = session
        self._sink = sink
        self._pulse = pulse
        checkpoint = sink.start()
        self._ledger = Ledger(checkpoint.tables)
        self._committed = self._applied = checkpoint.position
        self._prepared: dict[str, Table] = {}
        self._unwritten: list[Batch] = []
        self._report: SinkReport | None = None
        self._report_is_stale = False

    def run(self) -> None:
        """Returns when told to stop. An open transaction is left for the sink to roll back."""
        self._distrust_missing()
        self._session.checkpoint(self._committed, report=self._ledger.report())
        while not self._pulse.stopping:
            self._pulse.touch()
            self._pulse.report(self._session, self._deliver(self._session.read()))
            self._session.checkpoint(self._committed, self._applied, self._report)
            self._report = None

    def _deliver(self, entries: Sequence[Entry]) -> OwnerStatus:
        """Commits once, at the last boundary that the entries reach."""
        for entry in entries:
            verdict = judge(entry, self._applied, bool(self._ledger.tables))
            if verdict is Verdict.SKIP:
                continue
            if verdict is not Verdict.TAKE or not positions.is_boundary(entry.batch.through):
                self._commit()
            if verdict is Verdict.GAP:
                raise self._gap()
            if verdict is Verdict.RESET:
                self._session.request_reset(entry.reset)
                self._pulse.sleep(_RESET_WAIT_SECONDS)
                return _AWAITING_RESET
            self._take(entry.batch.beyond(self._applied or ""))
        self._write()
        self._commit()
        return _RUNNING

    def _take(self, batch: Batch) -> None:
        for table in batch.tables.values():
            self._use(table)
        self._ledger.follow_strays(batch)
        if (followed := batch.only(self._ledger.followed)).transactions:
            self._unwritten.append(followed)
        for table in followed.tables.values():
            # The last of its strays may just have been deleted.
            if table.qualified in self._ledger.copying and self._ledger.finish_copy(
                table.qualified
            ):
                self._write(also_copying=table.qualified)
                self._sink.end_copy(table)
        if batch.catalog:
            self._take_catalog(batch.catalog, batch.through)
        if batch.chunk and self._ledger.wants(batch.chunk):
            self._take_chunk(batch.chunk)
        self._applied = batch.through

    def _take_catalog(self, catalog: Catalog, position: Position) -> None:
        self._write()
        self._distrust_missing()
        self._ledger.take_catalog(catalog, position)
        self._report_is_stale = True
        for entry in catalog.entries:
            name = entry.table.qualified
            if name not in self._ledger.copying and entry.table != self._ledger.tables[name].table:
                self._use(entry.table)

    def _take_chunk(self, chunk: Chunk) -> None:
        self._write()
        self._use(chunk.table)
        if self._ledger.wants(chunk):
            self._sink.write_chunk(chunk)
            if self._ledger.take_chunk(chunk):
                self._sink.end_copy(chunk.table)

    def _use(self, table: Table) -> None:
        """Makes the sink ready for rows in this shape, or stops following the table."""
        name = table.qualified
        if name not in self._ledger.followed:
            return
        if self._prepared.get(name) is not table:
            self._write()
            state = self._ledger.tables[name]
            fresh = state.copy is not None and not state.copy.started
            if table.key_names != state.table.key_names and not fresh:
                self._ledger.distrust(name)
                return
            self._sink.prepare(table, state.table)
            self._ledger.reshape(table)
            self._prepared[name] = table
        if self._ledger.start_copy(name):
            self._sink.begin_copy(table)

    def _distrust_missing(self) -> None:
        """A table that was dropped at the sink is made and copied again."""
        expected = [
            state.table
            for state in self._ledger.tables.values()
            if state.copy is None or state.copy.started
        ]
        for table in self._sink.missing(expected):
            self._ledger.distrust(table.qualified)
            self._prepared.pop(table.qualified, None)

    def _write(self, also_copying: str = "") -> None:
        if self._unwritten:
            for name in self._sink.write(self._unwritten, {*self._ledger.copying, also_copying}):
                self._ledger.distrust(name)
            self._unwritten = []

    def _commit(self) -> None:
        """Does nothing inside a source transaction."""
        position = self._applied
        if position is None or position == self._committed or not positions.is_boundary(position):
            return
        self._write()
        self._session.check_open()
        changed = self._ledger.take_changed()
        self._sink.commit(position, changed)
        self._committed = position
        if changed or self._report_is_stale:
            self._report, self._report_is_stale = self._ledger.report(), False

    def _gap(self) -> Blocked:
        partition = self._session.partition
        return Blocked(
            "gap",
            f"The source no longer has changes that sink {partition.sink} needs.",
            f"To copy its tables again in place, run `pumphouse remove {partition.pipeline} "
            f"--sink {partition.sink}` and apply the pipeline's file.",
        )
