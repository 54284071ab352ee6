"""Enforces a pipeline's `max_retained`, whether or not its capture is reading."""

import time
from collections.abc import Callable

from pumphouse.positions import ResumePoint
from pumphouse.session import Session
from pumphouse_workers.protocols import Retention, SourceConnector

_CHECK_SECONDS = 3
#: After a loss of Redis, a sink that can report its checkpoint has done so within this time.
_REPORTS_SECONDS = 15


class LogLimit:
    """Has each sink that keeps too much of the source's log give it up, and blocks that sink."""

    def __init__(
        self, session: Session, max_bytes: int | None, check_decisions: Callable[[str], None]
    ) -> None:
        self._session = session
        self._max_bytes = max_bytes
        self._check_decisions = check_decisions
        self._began = time.monotonic()
        self._check_at = 0.0

    def enforce(self, connector: SourceConnector, log: Retention | None) -> None:
        """Act on a measurement of the log. Raises `Blocked` if every sink gives its log up."""
        now, limit = time.monotonic(), self._max_bytes
        if log is None or now < self._check_at:
            return
        self._check_at = now + _CHECK_SECONDS
        if log.gaps:
            self._session.note_gaps(log.gaps)
        if limit is None or (log.retained_bytes or 0) <= limit:
            return
        if self._session.poll().furthest is None and now - self._began < _REPORTS_SECONDS:
            return
        sinks = connector.limit_log(self._session.pipeline_id, limit, self._read_checkpoints)
        if sinks:
            self._session.detach(dict.fromkeys(sinks, "it kept more log than max_retained"))

    def _read_checkpoints(self) -> dict[str, ResumePoint | None]:
        outbox = self._session.poll()
        # Redis may have forgotten a sink, or a higher limit.
        self._check_decisions(outbox.unchecked_run)
        return outbox.resume_points | outbox.detached
