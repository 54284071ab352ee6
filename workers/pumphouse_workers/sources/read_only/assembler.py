"""Turns a log's transactions into chained batches. No I/O."""

import time
from collections.abc import Iterable
from dataclasses import replace

from pumphouse.changes import Batch, Change, Transaction, check_row_size
from pumphouse.positions import Position, ResumePoint
from pumphouse_workers.sources.batch_builder import MAX_BATCH_BYTES, BatchBuilder
from pumphouse_workers.sources.read_only import offsets
from pumphouse_workers.sources.read_only.offsets import Point


class HistoryLost(Exception):
    """The log does not go on from where it was asked to. Its text says why."""


class Assembler(BatchBuilder):
    def __init__(self, start: ResumePoint) -> None:
        super().__init__(start.position)
        self.age_seconds = self.lag_seconds = 0.0
        #: Of the last transaction that is whole.
        self.point = Point.of(start)
        self._tick = offsets.tick_of(start.position)
        self._waypoints: list[int] = []
        self._committed_bytes = 0
        self._offset = self.point.offset

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def is_full(self) -> bool:
        return bool(self._batches)

    def expect(self, offset: int) -> None:
        """A sink has been there, so a log that passes it by is another history."""
        if offset > self._offset and offset not in self._waypoints:
            self._waypoints = sorted([*self._waypoints, offset], reverse=True)

    def begin(self, offset: int, source_id: int, committed_at: int, age_seconds: float) -> None:
        self._reach(offset)
        self._open = (offsets.position(self._era, offset, 0), source_id, committed_at)
        self.age_seconds = self.lag_seconds = max(0.0, age_seconds)

    def add(self, changes: Iterable[Change], size_bytes: int) -> None:
        """Ordinals rise, and are the same on every read."""
        self._changes += changes
        self._open_bytes += size_bytes
        if self._open_bytes >= MAX_BATCH_BYTES and self._changes:
            for _, number, _, old, new in self._changes:
                check_row_size(self._tables[number], len(old) + len(new))
            self._emit_piece()

    def mark_unlogged(self, names: Iterable[str]) -> None:
        """The open transaction changes these tables in a way that the log does not show."""
        self._unlogged.update(names)

    def commit(self, resume: str) -> None:
        alone = bool(self._unlogged) or self.is_split
        if alone:
            self._emit_committed()
        self._committed_bytes += self._open_bytes
        self._close_transaction()
        self.point = Point(self._offset, resume)
        if alone or self._committed_bytes >= MAX_BATCH_BYTES:
            self._emit_committed()

    def advance(self, point: Point) -> None:
        """The log has nothing for us up to there."""
        if self._open is None and point.offset > self._offset:
            self._reach(point.offset)
            self.point = point

    def take(self, with_progress: bool) -> list[Batch]:
        """`with_progress` adds an empty batch, if the log has moved with nothing for us."""
        if self._committed or with_progress:
            self._emit_committed()
        return self._take_batches()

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

    def _boundary(self) -> Position:
        return offsets.position(self._era, self.point.offset)

    def _resume_token(self, through: Position) -> str:
        return self.point.resume

    def _reports_unlogged(self, transactions: list[Transaction]) -> bool:
        return self._open is None

    def _emit_committed(self) -> None:
        self._committed_bytes = 0
        super()._emit_committed()
