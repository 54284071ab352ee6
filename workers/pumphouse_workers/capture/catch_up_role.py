"""The role of a detached sink's own capture: it feeds that sink until the sink can rejoin."""

import time
from collections import deque
from dataclasses import replace

from pumphouse import positions
from pumphouse.coordination.outbox import OutboxState
from pumphouse.errors import LOG_ERRORS, Blocked, PumphouseError, Transient
from pumphouse.monitoring.status import OwnerStatus
from pumphouse.positions import Position, ResumePoint
from pumphouse.session import CatchUpOutcome, Session
from pumphouse_workers.capture.distance import MAX_REPEATED_RECORDS, distance
from pumphouse_workers.capture.role import CaptureRole, Restart
from pumphouse_workers.protocols import Retention, SourceConnector, StartPoints
from pumphouse_workers.runtime.runner_control import RunnerControl, log_of

#: The capture of a sink that stays stopped for this long gives back its connections.
_STOPPED_SECONDS = 10
#: A relayed sink rejoins once it has what the main capture had this long ago.
_RELAYED_LAG_SECONDS = 2
_TREND_SECONDS = 30


class CatchUpEstimate:
    """Estimates when a sink is going to have caught up, from how its distance shrinks. No I/O."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, int]] = deque()

    def note(self, now: float, remaining: int) -> None:
        if not self._samples or now - self._samples[-1][0] >= 1:
            self._samples.append((now, remaining))
        while now - self._samples[0][0] > _TREND_SECONDS:
            self._samples.popleft()

    @property
    def seconds(self) -> float | None:
        """None unless the sink is gaining."""
        if not self._samples:
            return None
        (began, then), (now, remaining) = self._samples[0], self._samples[-1]
        return round(remaining * (now - began) / (then - remaining)) if then > remaining else None

    @property
    def is_falling_behind(self) -> bool:
        if not self._samples:
            return False
        (began, then), (now, remaining) = self._samples[0], self._samples[-1]
        return now - began >= _TREND_SECONDS / 2 and remaining > then


class CatchUpRole(CaptureRole):
    """Feeds one sink from its own checkpoint. It ends the capture's partition when it is done."""

    def __init__(
        self, session: Session, connector: SourceConnector, control: RunnerControl
    ) -> None:
        self._session = session
        self._connector = connector
        self._source = connector.capabilities
        self._control = control
        self._sink = session.partition.sink or ""
        self._estimate = CatchUpEstimate()
        #: The sink's checkpoint when the source was last started.
        self._started_from: Position = ""
        self._stopped_at: float | None = None
        self._main_boundaries: deque[tuple[float, ResumePoint]] = deque()

    def start_points(self, outbox: OutboxState) -> StartPoints:
        points, main = super().start_points(outbox), outbox.main_boundary
        if self._source.has_slot:
            return points
        points = replace(points, accepts_gap=self._backlog(outbox) == "wanted")
        own = max(filter(None, (*points.checkpoints, points.origin)), default=None)
        if main and (
            own is None or positions.era_of(own.position) < positions.era_of(main.position)
        ):
            # An era that is over is not read again. The sink finds the gap by itself.
            return replace(points, origin=main)
        return points

    def before_start(self, outbox: OutboxState) -> None:
        self._started_from = outbox.checkpoints[self._sink] or ""
        self._stop_if_unused(outbox)
        if self._backlog(outbox) == "unneeded":
            self._skip_backlog(outbox)

    def review(self, outbox: OutboxState, full_seconds: float, log: Retention | None) -> None:
        self._stop_if_unused(outbox)
        now, own, main = time.monotonic(), outbox.resume_points[self._sink], outbox.main_boundary
        if own is None or main is None or outbox.readers[self._sink].is_stopped:
            return
        if (remaining := distance(self._source, own, main)) is None:
            return
        self._estimate.note(now, remaining)
        # Only a sink that has taken a batch of ours has had its checkpoint compared with the log.
        if own.position <= self._started_from or self._session.is_in_snapshot(own.position):
            return
        if not self._source.relayed:
            self._end("rejoin", "it has caught up")
            return
        # Its positions mean nothing to the main capture, which has to start above them.
        recent = self._main_boundaries
        recent.append((now, main))
        while now - recent[0][0] > _RELAYED_LAG_SECONDS:
            recent.popleft()
        # Any further behind, and the main capture would detach it again as it starts.
        is_near = remaining <= MAX_REPEATED_RECORDS // 2
        if is_near and distance(self._source, own, recent[0][1]) == 0:
            self._end("rewind", "it has caught up")

    def recover(self, error: PumphouseError) -> None:
        if error.code == "no_slot_free":
            cause = "the source has no replication slot free, so the sinks must share one"
            self._end("rewind", cause, must_stay=True)
        if not (isinstance(error, Blocked) and error.code in LOG_ERRORS):
            return
        outbox = self._session.poll()
        if self._backlog(outbox) != "needed":
            self._skip_backlog(outbox)
            raise Transient(
                "sink_ahead",
                f"Sink {self._sink} is backfilled once the source's log has passed its checkpoint.",
                "If the source was restored and that takes too long, copy every sink's tables "
                f"again with: pumphouse backfill {self._session.partition.pipeline}",
            )
        command = f"pumphouse backfill {self._session.partition.pipeline} --sink {self._sink}"
        remedy = f"To copy its tables again in place, run: {command}"
        gap = Blocked(error.code, error.cause, remedy, recheck=error.recheck)
        self._end("stop", "its sink has a gap", gap)

    def amend(self, status: OwnerStatus) -> OwnerStatus:
        if self._stopped_at is not None:
            return status
        return replace(
            status,
            catch_up_seconds=self._estimate.seconds,
            falling_behind=self._estimate.is_falling_behind,
        )

    def _backlog(self, outbox: OutboxState) -> str:
        report = outbox.reports.get(self._sink)
        return report.backlog if report else "needed"

    def _skip_backlog(self, outbox: OutboxState) -> None:
        """Move the sink on to the main outbox. Returns if that has yet to pass its checkpoint."""
        main = outbox.main_boundary
        if main is None or main.position <= (outbox.checkpoints[self._sink] or ""):
            return
        self._connector.clear_gap(self._session.pipeline_id, self._sink)
        self._end("skip", "its tables are going to be backfilled")

    def _stop_if_unused(self, outbox: OutboxState) -> None:
        now = time.monotonic()
        if not outbox.readers[self._sink].is_stopped:
            self._stopped_at = None
        elif self._stopped_at is None:
            self._stopped_at = now
        elif now - self._stopped_at > _STOPPED_SECONDS:
            self._end("stop", "its sink takes no changes")

    def _end(
        self,
        outcome: CatchUpOutcome,
        cause: str,
        gap: Blocked | None = None,
        must_stay: bool = False,
    ) -> None:
        """End this capture for good and raise `Restart`. Returns if it is too early for that."""
        if self._session.end_catch_up(outcome, cause, gap, must_stay):
            if outcome != "stop":
                log_of(self._session).info("Sink %s has rejoined, because %s", self._sink, cause)
            self._control.stop(cause)
            raise Restart
