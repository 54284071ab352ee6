"""The base classes of a source whose log is read by queries, such as one with a change table."""

import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta

from pumphouse_workers.sources.read_only.assembler import Assembler
from pumphouse_workers.sources.read_only.database import Database, Log

_POLL_SECONDS = 0.25
_LONGEST_READ_SECONDS = 0.5


class PolledLog(Log):
    """A `Log` that catches up four times a second, and pauses whenever a batch is full."""

    def __init__(self, out: Assembler) -> None:
        self.out = out
        self._steps: Iterator[None] | None = None
        self._poll_at = 0.0
        self._wake = threading.Event()

    @abstractmethod
    def catch_up(self) -> Iterator[None]:
        """Read to the end of the log, yielding wherever the read can be paused."""

    def read(self, timeout_seconds: float) -> None:
        if self._steps is None:
            self._wake.wait(min(timeout_seconds, max(0, self._poll_at - time.monotonic())))
            self._wake.clear()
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
        """Open a transaction that has the server's local time, which is `zone` ahead of UTC."""
        committed_at = (local_time - zone).replace(tzinfo=UTC).timestamp()
        self.out.begin(
            offset, source_id % 2**63, round(committed_at * 10**6), time.time() - committed_at
        )

    def is_visible(self) -> bool:
        """Return True, since it was a query that saw each transaction."""
        return True

    def interrupt(self) -> None:
        self._wake.set()


class PolledDatabase(Database):
    """A `Database` whose log is a table, written in the same transaction as the rows it describes.

    So a query that sees a row also sees its log entry, and `end` is the watermark. If the log is
    written later than the rows, extend `PolledLog` and write its `watermark` instead.
    """

    @abstractmethod
    def read_log(self, out: Assembler) -> Iterator[None]:
        """Give `out` every transaction after `out.point`, yielding wherever it can be paused.

        `out.point` must reach `end`, even if the last entries are of tables that are not captured.
        Raises `HistoryLost` if the log no longer continues from `out.point`.
        """

    def open_log(self, out: Assembler) -> Log:
        return _ChangeTableLog(self, out)


class _ChangeTableLog(PolledLog):
    def __init__(self, database: PolledDatabase, out: Assembler) -> None:
        super().__init__(out)
        self._database = database

    def catch_up(self) -> Iterator[None]:
        return self._database.read_log(self.out)

    def watermark(self) -> Callable[[], bool]:
        end = self._database.end().offset
        return lambda: self.out.point.offset >= end
