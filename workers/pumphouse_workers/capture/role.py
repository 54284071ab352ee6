"""What differs between a pipeline's main capture and the capture of one detached sink."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from pumphouse.coordination.outbox import OutboxState
from pumphouse.errors import PumphouseError
from pumphouse.monitoring.status import OwnerStatus
from pumphouse.positions import ResumePoint
from pumphouse_workers.protocols import Retention, StartPoints


class Restart(Exception):
    """The capture is to be closed now. If its lease still holds, it is opened again."""


class CaptureRole(ABC):
    """Decides which sinks a `Capture` feeds. Any method may raise `Restart`."""

    def start_points(self, outbox: OutboxState) -> StartPoints:
        """Return what the source has to go by when it starts."""
        sinks = outbox.resume_points
        return StartPoints(
            boundary=ResumePoint(outbox.boundary, outbox.resume) if outbox.boundary else None,
            furthest=outbox.furthest,
            checkpoints=[each for each in sinks.values() if each],
            origin=outbox.origin,
            started_from=[e.started_from for e in outbox.reports.values() if e.started_from],
            sinks=sinks,
            must_stay=[sink for sink, each in outbox.readers.items() if each.must_stay],
            detached=outbox.detached,
        )

    @abstractmethod
    def before_start(self, outbox: OutboxState) -> None:
        """Act on the sinks' checkpoints, before each attempt to start the source."""

    def detach(self, outbox: OutboxState, causes: Mapping[str, str]) -> None:
        """Stop feeding these sinks and raise `Restart`. Returns if none of them can be detached."""

    @abstractmethod
    def review(self, outbox: OutboxState, full_seconds: float, log: Retention | None) -> None:
        """Act on the sinks' progress, after each poll.

        `full_seconds` is how long capture has waited for room since the last one.
        """

    @abstractmethod
    def recover(self, error: PumphouseError) -> None:
        """Deal with an error that ended the capture. Returns if it is to be raised after all."""

    def amend(self, status: OwnerStatus) -> OwnerStatus:
        """Return the capture's status with this role's own figures."""
        return status
