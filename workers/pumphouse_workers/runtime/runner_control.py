"""How a pump and the worker that keeps its lease talk to each other."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from pumphouse.monitoring.status import OwnerStatus
from pumphouse.session import Session


def log_of(session: Session) -> logging.LoggerAdapter[logging.Logger]:
    about = {"partition": str(session.partition), "epoch": session.token.epoch}
    return logging.LoggerAdapter(logging.getLogger(__name__), about)


class RunnerControl:
    def __init__(self) -> None:
        self.status = OwnerStatus()
        self.reported_at = time.monotonic()
        self.stop_cause: str | None = None
        #: When the pump last came out of a call, and when its source or sink was last known fine.
        self._last_beat = self.last_contact = time.monotonic()
        self.cut_off = False
        #: How long it may need to stop, beyond a lease period.
        self.grace_seconds = 0.0
        #: True while the pump only waits for work, so that it has nothing to finish.
        self.waiting = False
        #: Cuts the pump's own wait short.
        self.interrupt: Callable[[], None] = lambda: None
        self._stop = threading.Event()
        self._news = threading.Event()

    @property
    def stopping(self) -> bool:
        return self.stop_cause is not None

    @property
    def silent_seconds(self) -> float:
        """How long the pump has been in one call, other than one that waits for work."""
        return 0 if self.waiting else time.monotonic() - self._last_beat

    @contextmanager
    def waiting_for_work(self) -> Iterator[None]:
        self.waiting = True
        try:
            yield
        finally:
            self.beat()
            self.touch()
            self.waiting = False

    def stop(self, cause: str) -> None:
        self.stop_cause = self.stop_cause or cause
        self._stop.set()
        self.interrupt()

    def notify(self) -> None:
        self._news.set()
        self.interrupt()

    def take_news(self) -> bool:
        if not self._news.is_set():
            return False
        self._news.clear()
        return True

    def beat(self) -> None:
        """Shows that the pump is not stuck in a call."""
        self._last_beat = time.monotonic()

    def touch(self, seconds_ago: float = 0) -> None:
        self.last_contact = max(self.last_contact, time.monotonic() - seconds_ago)

    def discount_silence(self, seconds: float) -> None:
        """Leaves out of the time since the last contact a spell when none could be sought."""
        self.last_contact = min(self.last_contact + seconds, time.monotonic())

    def sleep(self, seconds: float) -> None:
        self.beat()
        self._stop.wait(seconds)
        self.beat()

    def report(self, session: Session, status: OwnerStatus) -> None:
        """Figures go out with the next renewal. A change of state goes out now."""
        before, self.status = self.status, status
        self.reported_at = time.monotonic()
        self.beat()
        if _headline(before) != _headline(status):
            session.renew(replace(status, cut_off=self.cut_off))


def _headline(status: OwnerStatus) -> tuple[object, ...]:
    return status.state, status.error, status.checked_sync
