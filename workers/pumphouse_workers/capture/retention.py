"""Turns a source's figures for its log into the time that is left."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from pumphouse.errors import Blocked, Transient
from pumphouse.monitoring.status import OwnerStatus
from pumphouse_workers.protocols import Retention

_SAMPLES = 60


class RetentionMeter:
    """Samples how much log the source keeps, and estimates when it will drop needed log."""

    def __init__(self) -> None:
        self._latest: Retention | None = None
        self._measured_at = time.monotonic()
        #: Why the source no longer has the pipeline's position in its log.
        self._gap: str | None = None
        #: Times, and the room that the log had left then.
        self._samples: deque[tuple[float, int]] = deque(maxlen=_SAMPLES)

    @property
    def latest(self) -> Retention | None:
        return self._latest

    def note(self, retention: Retention | None) -> None:
        self._latest, self._measured_at, self._gap = retention, time.monotonic(), None
        if retention and retention.spare_bytes is not None:
            self._samples.append((time.monotonic(), retention.spare_bytes))

    def measure(self, pipeline: str, measure_log: Callable[[], Retention | None]) -> None:
        """Note what `measure_log` returns, for a capture that is not reading.

        A gap in the log is kept for the status. Any other failure is ignored.
        """
        try:
            self.note(measure_log())
        except (Blocked, Transient) as error:
            if error.code == "gap":
                self.note(None)
                self._gap = (
                    f"{error.cause} To copy every table again in place, run: "
                    f"pumphouse backfill {pipeline}"
                )

    def fill_in(self, status: OwnerStatus) -> OwnerStatus:
        """Return the status with the latest figures, their age, and a gap if one was found."""
        latest = self._latest or Retention()
        if self._gap and not status.error:
            status = replace(status, error=self._gap, error_code="gap")
        return replace(
            status,
            retained_bytes=latest.retained_bytes,
            lag_bytes=latest.unacknowledged_bytes,
            retained_by_sink=dict(latest.by_sink),
            retention_window_seconds=latest.window_seconds,
            retention_left_seconds=self._left_seconds(latest),
            log_age_seconds=round(time.monotonic() - self._measured_at, 1),
        )

    def _left_seconds(self, latest: Retention) -> float | None:
        if latest.spare_bytes is None:
            return None
        (began, room), (now, left) = self._samples[0], self._samples[-1]
        return max(0, round(left * (now - began) / (room - left))) if room > left else None
