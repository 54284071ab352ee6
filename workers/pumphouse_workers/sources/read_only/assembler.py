"""Turns a log's transactions into chained batches. No I/O."""

import time
from collections.abc import Iterable
from dataclasses import replace

from pumphouse import positions
from pumphouse.changes import Batch, Change, Transaction, check_row_size
from pumphouse.positions import Position, ResumePoint
from pumphouse.tables import Table
from pumphouse_workers.sources.read_only import offsets
from pumphouse_workers.sources.read_only.offsets import Point

MAX_BATCH_BYTES = 1024 * 1024


class HistoryLost(Exception):
    """The log does not go on from where it was asked to. Its text says why."""


class Assembler:
    def __init__(self, start: ResumePoint) -> None:
        self.age_seconds = self.lag_seconds = 0.0
        #: Of the last transaction that is whole.
        self.point = Point.of(start)
        self._era = positions.era_of(start.position)
        self._emitted = start.position
        self._tick = offsets.tick_of(start.position)
        self._waypoints: list[int] = []
        self._numbers: dict[str, int] = {}
        self._tables: dict[int, Table] = {}
        self._out: list[Batch] = []
        self._whole: list[Transaction] = []
        self._whole_bytes = self._open_bytes = 0
        self._open: tuple[Position, int, int] | None = None
        self._offset = self.point.offset
        self._changes: list[Change] = []
        self._unlogged: set[str] = set()

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def is_split(self) -> bool:
        """A piece of the open transaction has gone out."""
        return not positions.is_boundary(self._emitted)

    @property
    def is_full(self) -> bool:
        return bool(self._out)

    def expect(self, offset: int) -> None:
        """A sink has been there, so a log that passes it by is another history."""
        if offset > self._offset and offset not in self._waypoints:
            self._waypoints = sorted([*self._waypoints, offset], reverse=True)

    def begin(self, offset: int, source_id: int, committed_at: int, age_seconds: float) -> None:
        self._reach(offset)
        self._open = (offsets.position(self._era, offset, 0), source_id, committed_at)
        self.age_seconds = self.lag_seconds = max(0.0, age_seconds)

    def number_of(self, table: Table) -> int:
        """Call it before a table's changes, whenever its shape may differ."""
        number = self._numbers.setdefault(table.qualified, len(self._numbers))
        known = self._tables.get(number)
        if known is not table and known != table:
            if known:
                self._emit_piece()
            self._tables[number] = table
        return number

    def add(self, changes: Iterable[Change], size_bytes: int) -> None:
        """Ordinals rise, and are the same on every read."""
        self._changes += changes
        self._open_bytes += size_bytes
        if self._open_bytes >= MAX_BATCH_BYTES and self._changes:
            for _, number, _, old, new in self._changes:
                check_row_size(self._tables[number], len(old) + len(new))
            self._emit_piece()

    def omits(self, names: Iterable[str]) -> None:
        """The open transaction changes these tables in a way that the log does not show."""
        self._unlogged.update(names)

    def commit(self, resume: str) -> None:
        alone = bool(self._unlogged) or self.is_split
        if alone:
            self._emit_whole()
        if self._open and self._changes:
            self._whole.append((*self._open, self._changes))
            self._changes = []
        self._whole_bytes += self._open_bytes
        self._open, self._open_bytes, self.point = None, 0, Point(self._offset, resume)
        if alone or self._whole_bytes >= MAX_BATCH_BYTES:
            self._emit_whole()

    def pass_by(self, point: Point) -> None:
        """The log has nothing for us up to there."""
        if self._open is None and point.offset > self._offset:
            self._reach(point.offset)
            self.point = point

    def take(self, with_progress: bool) -> list[Batch]:
        """`with_progress` adds an empty batch, if the log has moved with nothing for us."""
        if self._whole or with_progress:
            self._emit_whole()
        out, self._out = self._out, []
        return out

    def tick(self) -> Batch:
        """An empty batch to carry a catalog or a chunk. Only right after `take(True)`, unsplit."""
        # The clock only keeps a successor from using the same tick, which would cost it a retry.
        self._tick = max(self._tick + 1, time.time_ns() // 1000)
        batch = Batch(self._emitted, offsets.position(self._era, self.point.offset, self._tick))
        self._emitted = batch.through
        return replace(batch, resume=self.point.resume)

    def tick_after(self, position: Position) -> None:
        self._tick = max(self._tick, offsets.tick_of(position))

    def _reach(self, offset: int) -> None:
        if offset <= self._offset:
            raise HistoryLost("The source's log has gone backwards.")
        if self._waypoints and self._waypoints[-1] <= offset and self._waypoints.pop() != offset:
            raise HistoryLost("The source has another history than the one that a sink has.")
        self._offset = offset

    def _emit_whole(self) -> None:
        whole, self._whole, self._whole_bytes = self._whole, [], 0
        self._emit(offsets.position(self._era, self.point.offset), whole, self._open is None)

    def _emit_piece(self) -> None:
        self._emit_whole()
        if self._open and self._changes:
            through = positions.with_ordinal(self._open[0], self._changes[-1][2])
            self._emit(through, [(*self._open, self._changes)], ends=False)
            self._changes, self._open_bytes = [], 0

    def _emit(self, through: Position, taken: list[Transaction], ends: bool) -> None:
        if through <= self._emitted:
            return
        unlogged = tuple(sorted(self._unlogged)) if ends else ()
        self._unlogged.difference_update(unlogged)
        used = {change[1] for transaction in taken for change in transaction[3]}
        tables = {number: self._tables[number] for number in used}
        self._out.append(
            Batch(
                self._emitted, through, tables, taken, unlogged=unlogged, resume=self.point.resume
            )
        )
        self._emitted = through
