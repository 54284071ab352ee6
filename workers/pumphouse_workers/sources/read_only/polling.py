"""The part of a `Log` that is the same wherever the log is read by queries."""

import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from pumphouse_workers.sources.read_only.assembler import Assembler

_POLL_SECONDS = 0.25
_LONGEST_READ_SECONDS = 0.5


class PolledLog:
    silent_seconds = 0.0

    def __init__(self, out: Assembler) -> None:
        self.out = out
        self._steps: Iterator[None] | None = None
        self._poll_at = 0.0
        self._bell = threading.Event()

    def catch_up(self) -> Iterator[None]:
        """Reads to the log's end. It yields wherever it can be put aside."""
        raise NotImplementedError

    def read(self, timeout_seconds: float) -> None:
        if self._steps is None:
            self._bell.wait(min(timeout_seconds, max(0, self._poll_at - time.monotonic())))
            self._bell.clear()
            if time.monotonic() < self._poll_at:
                return
            self._steps = self.catch_up()
        until = time.monotonic() + _LONGEST_READ_SECONDS
        for _ in self._steps:
            if self.out.is_full or time.monotonic() > until:
                return
        self._steps, self._poll_at = None, time.monotonic() + _POLL_SECONDS
        self.out.lag_seconds = 0

    def begin(self, offset: int, source_id: int, local_time: datetime, zone: timedelta) -> None:
        """These logs have the server's local time, and `zone` is how far ahead of UTC it is now."""
        committed_at = (local_time - zone).replace(tzinfo=UTC).timestamp()
        self.out.begin(
            offset, source_id % 2**63, round(committed_at * 10**6), time.time() - committed_at
        )

    def is_visible(self) -> bool:
        return True

    def interrupt(self) -> None:
        self._bell.set()

    def close(self) -> None:
        """The connections are its database's."""
