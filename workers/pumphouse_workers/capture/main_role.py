"""The role of a pipeline's main capture: it detaches the sinks that hold the others up."""

import time
from collections.abc import Mapping

from pumphouse.coordination.outbox import OutboxState
from pumphouse.errors import PumphouseError
from pumphouse.positions import Position, ResumePoint
from pumphouse.session import Session
from pumphouse_workers.capture.distance import MAX_REPEATED_RECORDS, distance
from pumphouse_workers.capture.laggards import HELD_SECONDS, Laggards
from pumphouse_workers.capture.log_limit import LogLimit
from pumphouse_workers.capture.role import CaptureRole, Restart
from pumphouse_workers.protocols import Retention, SourceConnector
from pumphouse_workers.runtime.runner_control import log_of

#: With this much log kept for a stopped sink, each takeover would have to decode all of it again.
_GROWING_LOG_BYTES = 64 * 2**20


class MainRole(CaptureRole):
    """Feeds every sink that keeps up."""

    def __init__(self, session: Session, connector: SourceConnector, limit: LogLimit) -> None:
        self._session = session
        self._connector = connector
        self._source = connector.capabilities
        self._limit = limit
        self._laggards = Laggards()
        #: When capture started from the sinks' checkpoints, until it has passed them all.
        self._rereads_since: float | None = None
        self._reviewed_tail: Position | None = None

    def before_start(self, outbox: OutboxState) -> None:
        points = outbox.resume_points
        rereads = not (self._source.has_slot or self._source.relayed or outbox.boundary)
        self._rereads_since = time.monotonic() if rereads else None
        if self._source.has_slot or outbox.boundary or outbox.furthest is None:
            return
        if new_sinks := _added_before_every_checkpoint(outbox):
            self.detach(outbox, dict.fromkeys(new_sinks, "it needs older changes than the others"))
        if not self._source.relayed:
            return
        known = [each for each in points.values() if each]
        causes = {}
        for sink, point in points.items():
            reader = outbox.readers[sink]
            behind = max(distance(self._source, point, e) or 0 for e in known) if point else 0
            if behind > MAX_REPEATED_RECORDS:
                causes[sink] = "the other sinks are far ahead of it"
            elif behind and (reader.is_paused or reader.failing_seconds):
                causes[sink] = "it takes no changes, and the other sinks are ahead of it"
        if causes:
            self.detach(outbox, causes)

    def detach(self, outbox: OutboxState, causes: Mapping[str, str]) -> None:
        if self._detach(outbox, causes):
            raise Restart

    def review(self, outbox: OutboxState, full_seconds: float, log: Retention | None) -> None:
        self._limit.enforce(self._connector, log)
        causes = self._laggards.find(outbox.readers, time.monotonic(), full_seconds, _grows(log))
        causes = self._find_far_behind(outbox) | causes
        if not (causes and self._detach(outbox, causes)):
            return
        now = self._session.poll()
        if not self._source.relayed and (now.oldest_checkpoint or "") > (now.tail or "~"):
            # The others have all that it would read next, as after it went back for that sink.
            self._session.reset(now.reset)
            raise Restart

    def recover(self, error: PumphouseError) -> None:
        # A relayed source names such sinks itself, since its positions do not say which is behind.
        if error.code != "gap" or self._source.has_slot or self._source.relayed:
            return
        # It started from the oldest checkpoint, and the source may still have the later ones.
        outbox = self._session.poll()
        known = {sink: at for sink, at in outbox.checkpoints.items() if at}
        if outbox.boundary is None and known:
            furthest = max(known.values())
            cause = "the source may no longer have the changes that it needs"
            self.detach(outbox, {sink: cause for sink, at in known.items() if at < furthest})

    def _find_far_behind(self, outbox: OutboxState) -> dict[str, str]:
        """Return the sinks for which capture has long been reading what another already has.

        Such a sink may keep up with capture, and so never fill the outbox.
        """
        tail, former_tail, self._reviewed_tail = outbox.tail, self._reviewed_tail, outbox.tail
        if self._rereads_since is None or tail is None or tail == former_tail:
            return {}
        ahead = {sink for sink, at in outbox.checkpoints.items() if at and at > tail}
        if not ahead:
            self._rereads_since = None
            return {}
        waits = any(not outbox.readers[sink].is_stopped for sink in ahead)
        if not waits or time.monotonic() - self._rereads_since < HELD_SECONDS:
            return {}
        return dict.fromkeys(
            outbox.checkpoints.keys() - ahead, "the other sinks are far ahead of it"
        )

    def _detach(self, outbox: OutboxState, causes: Mapping[str, str]) -> bool:
        known = [each for each in outbox.resume_points.values() if each]
        boundary = ResumePoint(outbox.boundary, outbox.resume) if outbox.boundary else None
        # With a slot, a sink that has lost its checkpoint gets all that the slot has kept.
        origin = None if self._source.has_slot else min(known, default=boundary or outbox.origin)
        detached = self._session.detach(causes, origin)
        for sink in sorted(detached):
            log_of(self._session).warning("Detached sink %s, because %s", sink, causes[sink])
        return bool(detached)


def _added_before_every_checkpoint(outbox: OutboxState) -> list[str]:
    """Return the sinks with no checkpoint that would miss changes from the others' on."""
    oldest = min(filter(None, outbox.checkpoints.values()), default="")
    return [
        sink
        for sink, reader in outbox.readers.items()
        if outbox.checkpoints[sink] is None
        and "" < reader.origin < oldest
        and outbox.reports[sink].backlog == "needed"
    ]


def _grows(log: Retention | None) -> bool:
    if log is None or log.unacknowledged_bytes is None:
        return False
    # The server's own limit may be nearer.
    room = _GROWING_LOG_BYTES if log.spare_bytes is None else log.spare_bytes
    return log.unacknowledged_bytes > min(_GROWING_LOG_BYTES, room)
