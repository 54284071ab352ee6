"""How a pump and the worker that keeps its lease talk to each other."""

import threading
import time

from pumphouse.session import Session
from pumphouse.status import OwnerStatus


class Pulse:
    def __init__(self) -> None:
        self.status = OwnerStatus()
        self.stop_cause: str | None = None
        self.last_beat = time.monotonic()
        self._stop = threading.Event()
        self._news = threading.Event()

    @property
    def stopping(self) -> bool:
        return self.stop_cause is not None

    def stop(self, cause: str) -> None:
        self.stop_cause = self.stop_cause or cause
        self._stop.set()

    def notify(self) -> None:
        self._news.set()

    def take_news(self) -> bool:
        if not self._news.is_set():
            return False
        self._news.clear()
        return True

    def beat(self) -> None:
        """Shows that the pump is not stuck in a call."""
        self.last_beat = time.monotonic()

    def sleep(self, seconds: float) -> None:
        self.beat()
        self._stop.wait(seconds)
        self.beat()

    def report(self, session: Session, status: OwnerStatus) -> None:
        """Figures go out with the next renewal. A change of state goes out now."""
        before, self.status = self.status, status
        self.beat()
        if _headline(before) != _headline(status):
            session.renew(status)


def _headline(status: OwnerStatus) -> tuple[object, ...]:
    return status.state, status.error, status.checked_sync
