"""Chooses the slot that a capture streams from, and looks after it. See `slots`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import closing

from psycopg import errors

from pumphouse import positions
from pumphouse.errors import Blocked, Transient
from pumphouse.positions import Position, ResumePoint
from pumphouse_workers.drivers.postgres.connection import Connection
from pumphouse_workers.protocols import ConnectorContext, NeedsOwnCapture, Retention, StartPoints
from pumphouse_workers.sources.gap import history_lost, sink_gap
from pumphouse_workers.sources.postgres import continuity
from pumphouse_workers.sources.postgres.publication import Publication, Record
from pumphouse_workers.sources.postgres.replication import Replication
from pumphouse_workers.sources.postgres.retained_log import (
    MainSlotAdvancer,
    describe_log,
    oldest_lsn_needed,
)
from pumphouse_workers.sources.postgres.slots import Slot

#: Going back to the main slot means decoding what it is behind its copy. With no sink detached, the
#: copy is kept only while that is this much.
_FAR_BEHIND_BYTES = 128 * 2**20
_COPY_RETRY_SECONDS = 5


class StreamSlot(ABC):
    """What differs at a PostgreSQL source between the main capture and a detached sink's."""

    def __init__(
        self, connection: Connection, context: ConnectorContext, record: Record, started: str
    ) -> None:
        self._connection = connection
        self._context = context
        self._publication = Publication(connection, context.pipeline_id)
        self._slots = self._publication.slots
        self._record = record
        self._started = started
        #: The slot that is streamed from.
        self.name = self._slots.main
        #: Whether that slot began as early as the main one.
        self.is_earliest = True
        self.wants_restart = False

    @abstractmethod
    def is_ready(self, start_points: StartPoints) -> bool:
        """Return False if every sink must first report. May raise `NeedsOwnCapture`."""

    @abstractmethod
    def open(self, replication: Replication, start_points: StartPoints) -> None:
        """Check that the WAL continues from the sinks, and set `name`. Earlier owners are gone."""

    @abstractmethod
    def record_gap(self, cause: str) -> Blocked:
        """Return the `gap` error, and store its cause, since the evidence may not last."""

    @abstractmethod
    def retention(self) -> Retention:
        """Measure the log, and raise if what this capture needs of it is gone."""

    def confirmed_lsn(self) -> int:
        """Return how far the slot has been acknowledged, once it is being streamed from."""
        if slot := self._slots.usable(self.name):
            return slot.confirmed_lsn
        raise Transient("slot_replaced", "The slot was replaced.")

    def keep_log_for(self, detached: Mapping[str, ResumePoint | None]) -> None:
        """See `Source.keep_log_for`."""

    def limit(self, lsn: int) -> int:
        """Return how far the slot may be acknowledged, with this capture's sinks at `lsn`."""
        return lsn

    def acknowledged(self, lsn: int) -> None:
        """Note that this capture's sinks have come to `lsn`, and that the slot has too."""

    def verified(self, sinks: Collection[str]) -> None:
        """Note that these sinks' checkpoints have been compared with the WAL, and agree."""
        if self._record.unverified.keys().isdisjoint(sinks):
            return
        with self._publication.amending() as record:
            for sink in sinks:
                self._record.unverified.pop(sink, None)
                if record:
                    record.unverified.pop(sink, None)

    def close(self) -> None:
        """Close any connection of its own."""

    def _fork_fault(self, sinks: Mapping[str, ResumePoint | None]) -> str | None:
        """Check the sinks that could not be asked when the source was promoted."""
        faults = (
            continuity.fork_fault(self._record.unverified.get(sink, ""), point.position)
            for sink, point in sinks.items()
            if point
        )
        return next(filter(None, faults), None)

    def _reread_record(self) -> None:
        record = self._publication.record()
        if record and record.era == self._record.era:
            self._record = record


class MainCaptureSlot(StreamSlot):
    """Streams from the main slot, or from a copy of it while that has to stay behind for a sink."""

    def __init__(
        self,
        connection: Connection,
        context: ConnectorContext,
        record: Record,
        started: str,
        connect: Callable[[], Connection],
        replicate: Callable[[], Replication],
    ) -> None:
        super().__init__(connection, context, record, started)
        self._replicate = replicate
        self._ahead = self._slots.ahead(record.era)
        self._advancer = MainSlotAdvancer(self._slots.main, connect, context.confirm)
        self._detached: Mapping[str, ResumePoint | None] = {}
        self._uses_copy = False
        self._copy_at = 0.0

    def is_ready(self, start_points: StartPoints) -> bool:
        record, sinks = self._record, start_points.sinks
        doubtful = dict.fromkeys(record.unverified, "it has yet to be compared with the source")
        doubtful |= dict.fromkeys(record.sink_gaps, "the source no longer has its changes")
        self._detach(start_points, {sink: why for sink, why in doubtful.items() if sink in sinks})
        copy = self._useful_copy(start_points)
        copy_start = positions.boundary(record.era, copy.confirmed_lsn) if copy else ""
        boundary = start_points.boundary
        continues = boundary is not None and boundary.position >= copy_start
        if start_points.furthest is None and self._needs_reports(
            start_points, bool(copy), continues
        ):
            return False
        behind = [
            sink
            for sink, point in sinks.items()
            if copy and not continues and (point is None or point.position < copy_start)
        ]
        self._detach(start_points, dict.fromkeys(behind, "it needs older changes than the others"))
        self._uses_copy = copy is not None and not behind
        return True

    def open(self, replication: Replication, start_points: StartPoints) -> None:
        if cause := next(filter(None, map(self._record.sink_gaps.get, start_points.sinks)), None):
            # A detached sink that has no gap may yet rejoin.
            raise history_lost(self._context.pipeline, cause, recheck=True)
        self._detached = start_points.detached
        if self._uses_copy:
            self.name, self.is_earliest = self._ahead, False
        self._main_slot()
        self._follow_history(replication, start_points)
        if not self._uses_copy:
            self._slots.drop(self._ahead)
            if self._detached and self._slots.copy_ahead(self._record.era):
                self._uses_copy, self.name = True, self._ahead
        if self._uses_copy and self._slots.has_failover:
            # Only a failover slot is held back for the standbys in `synchronized_standby_slots`.
            replication.enable_failover(self._ahead)

    def keep_log_for(self, detached: Mapping[str, ResumePoint | None]) -> None:
        if not self._record.sink_gaps.keys().isdisjoint(detached.keys() - self._detached.keys()):
            # It may have been backfilled since, and then its log is needed again.
            self._reread_record()
        self._detached = detached
        is_due = detached and time.monotonic() >= self._copy_at
        if is_due and not (self._uses_copy or self.wants_restart):
            self._copy_at = time.monotonic() + _COPY_RETRY_SECONDS
            self.wants_restart = self._slots.copy_ahead(self._record.era)

    def limit(self, lsn: int) -> int:
        return lsn if self._uses_copy else self._main_limit(lsn)

    def acknowledged(self, lsn: int) -> None:
        if self._uses_copy:
            self._advancer.advance(self._main_limit(lsn))

    def retention(self) -> Retention:
        self._reread_record()
        main = self._main_slot()
        if self._uses_copy and not self._detached:
            behind_bytes = self.confirmed_lsn() - main.confirmed_lsn
            self.wants_restart = behind_bytes <= _FAR_BEHIND_BYTES // 2
        return describe_log(main, self._record, self._detached)

    def record_gap(self, cause: str) -> Blocked:
        with self._publication.amending() as record:
            if record and record.era == self._record.era:
                cause = record.gap = record.gap or cause
        return history_lost(self._context.pipeline, cause)

    def close(self) -> None:
        self._advancer.close()

    def _main_limit(self, lsn: int) -> int:
        return min(lsn, oldest_lsn_needed(self._record, self._detached, default=lsn))

    def _detach(self, start_points: StartPoints, causes: dict[str, str]) -> None:
        causes = {sink: why for sink, why in causes.items() if sink not in start_points.must_stay}
        if causes and len(causes) < len(start_points.sinks):
            raise NeedsOwnCapture(causes)

    def _useful_copy(self, start_points: StartPoints) -> Slot | None:
        copy, main = self._slots.usable(self._ahead), self._slots.usable(self._slots.main)
        if copy and main and not start_points.detached:
            return copy if copy.confirmed_lsn - main.confirmed_lsn > _FAR_BEHIND_BYTES else None
        return copy

    def _needs_reports(self, start_points: StartPoints, has_copy: bool, continues: bool) -> bool:
        """Return whether it would be unsafe to start while some sink's checkpoint is unknown."""
        record = self._record
        if (has_copy and not continues) or record.unverified.keys() & start_points.sinks.keys():
            return True
        if self._started == record.server_started:
            return False
        # The restart may have been a restore, and only the sinks' checkpoints can show that.
        was_promoted = continuity.current_timeline(self._connection) != record.timeline
        return was_promoted or start_points.boundary is None or bool(start_points.detached)

    def _follow_history(self, replication: Replication, start_points: StartPoints) -> None:
        """Raise if the WAL does not continue from the sinks. Record a promotion or a restart."""
        known, furthest = self._record, start_points.furthest
        fault = continuity.log_fault(self._connection, replication, known, furthest or "")
        if fault := fault or self._fork_fault(start_points.sinks):
            raise self.record_gap(fault)
        _, timeline = replication.identify()
        if furthest is None or (timeline, self._started) == (known.timeline, known.server_started):
            return
        fork = continuity.fork_position(replication, known) or ""
        with self._publication.amending() as record:
            if record:
                record.timeline, record.server_started = timeline, self._started
                for sink in self._detached:
                    # After two promotions, the sink's checkpoint is from before the first.
                    record.unverified[sink] = record.unverified.get(sink) or fork

    def _main_slot(self) -> Slot:
        """Return the main slot. Raises if it is missing, invalidated or just replaced."""
        if slot := self._slots.usable(self._slots.main):
            return slot
        if self._uses_copy:
            self._replace_main_slot()
        # `backfill` replaces the slot under the record's lock, so look again under that lock.
        with self._publication.amending():
            fault = continuity.slot_fault(self._slots)
            if self._uses_copy and (slot := self._slots.usable(self._slots.main)):
                return slot
            error = (
                self.record_gap(fault)
                if fault
                else Transient("slot_replaced", "The slot was replaced.")
            )
        raise error

    def _replace_main_slot(self) -> None:
        """Put the copy in the place of a lost main slot, so that only detached sinks have a gap."""
        era = self._record.era
        with self._publication.amending() as record:
            fault, copy = continuity.slot_fault(self._slots), self._slots.usable(self._ahead)
            if not (fault and copy and record and record.era == era):
                return
            record.sink_gaps |= {
                sink: f"{fault} The source no longer has changes that sink {sink} needs."
                for sink in self._detached.keys() - record.sink_gaps.keys()
            }
            self._record = record
        # The gaps are stored first, and no slot can be made in a transaction that has written.
        with self._publication.amending() as record:
            if record and record.era == era and continuity.slot_fault(self._slots):
                self._slots.drop(self._slots.main)
                self._slots.copy(self._ahead, self._slots.main)
        if self._slots.has_failover:
            with closing(self._replicate()) as replication:
                replication.enable_failover(self._slots.main)


class CatchUpSlot(StreamSlot):
    """Streams from a temporary copy of the main slot, for one detached sink."""

    def is_ready(self, start_points: StartPoints) -> bool:
        return start_points.furthest is not None

    def open(self, replication: Replication, start_points: StartPoints) -> None:
        record = self._record
        self._check_own_gap()
        _, timeline = replication.identify()
        is_known = (timeline, self._started) == (record.timeline, record.server_started)
        if record.gap or not is_known or not self._slots.usable(self._slots.main):
            raise Transient(
                "awaiting_capture", "It waits for the main capture to check the source."
            )
        position: Position = max((each.position for each in start_points.checkpoints), default="")
        fault = self._fork_fault(start_points.sinks)
        if fault := fault or continuity.position_fault(self._connection, record, position):
            raise self.record_gap(fault)
        self.name = self._slots.new_catch_up_name()
        try:
            replication.copy_slot(self._slots.main, self.name)
        except errors.ConfigurationLimitExceeded:
            raise Transient("no_slot_free", "The source has no replication slot free.") from None

    def retention(self) -> Retention:
        self._reread_record()
        self._check_own_gap()
        return Retention()

    def record_gap(self, cause: str) -> Blocked:
        sink = self._context.sink or ""
        with self._publication.amending() as record:
            if record and record.era == self._record.era:
                cause = record.sink_gaps.setdefault(sink, cause)
        return sink_gap(self._context.pipeline, sink, cause)

    def _check_own_gap(self) -> None:
        sink = self._context.sink or ""
        if cause := self._record.sink_gaps.get(sink):
            raise sink_gap(self._context.pipeline, sink, cause)
