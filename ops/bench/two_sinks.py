"""A pipeline with a healthy sink and one that can be stopped, and live writes to time it by."""

import threading
import time
from contextlib import ExitStack
from itertools import pairwise
from typing import Self

import psycopg

from bench.backlog import TABLE
from bench.measuring import SETTINGS, run_sql
from pumphouse.monitoring.status import Detached
from pumphouse_ops.local.local_cluster import LocalPostgresCluster, until
from pumphouse_ops.local.servers import Postgres

PIPELINE = "bench"
SECOND = "second"
_BEAT_SECONDS = 0.02


class TwoSinks(LocalPostgresCluster):
    """A running pipeline on default settings. With `dead_sink`, it has a second, stopped sink."""

    def __init__(self, stack: ExitStack, workers: int, dead_sink: bool) -> None:
        self.second = stack.enter_context(Postgres(SETTINGS)) if dead_sink else None
        super().__init__(stack, SETTINGS)
        run_sql(self.source.url(), TABLE, "create table beats (id bigint primary key)")
        self.start_workers(workers)
        self.apply(PIPELINE, more_sinks={SECOND: self.second.url()} if self.second else {})
        self.wait(PIPELINE)
        if self.second:
            self.second.stop()

    def detached(self) -> Detached | None:
        return next((each.detached for each in self.partitions() if each.sink == SECOND), None)

    def revive(self) -> str:
        """Start the dead sink's server, and return its URL."""
        if self.second is None:
            raise ValueError("This pipeline has no second sink.")
        self.second.start()
        return self.second.url()

    def slot_count(self) -> int:
        with psycopg.connect(self.source.url()) as connection:
            return len(connection.execute("select from pg_replication_slots").fetchall())

    def await_rejoin(self) -> None:
        """Wait until capture is back on the main slot, which is the last step of a rejoin."""
        until(lambda: not self.detached() and self.slot_count() == 1, 0.1)
        self.wait(PIPELINE)


class LiveWrites:
    """Inside a `with` block, writes 50 rows a second and notes when the healthy sink gets some."""

    def __init__(self, local: TwoSinks) -> None:
        self._local = local
        self._written = self._arrived = 0
        self._arrival_times: list[float] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        self.await_next_row()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def await_next_row(self) -> None:
        """Wait until the healthy sink has a row that was written after this call."""
        newest = self._written
        until(lambda: self._arrived > newest)

    def longest_stall(self, since: float) -> float:
        """Return the longest time without a new row at the healthy sink, from `since` until now."""
        self.await_next_row()
        return max(end - start for start, end in pairwise(self._arrival_times[:]) if end > since)

    def _run(self) -> None:
        with (
            psycopg.connect(self._local.source.url(), autocommit=True) as source,
            psycopg.connect(self._local.sink.url(), autocommit=True) as sink,
        ):
            while not self._stop.wait(_BEAT_SECONDS):
                self._written += 1
                source.execute("insert into beats values (%s)", [self._written])
                newest = sink.execute("select coalesce(max(id), 0) from beats").fetchall()[0][0]
                if newest > self._arrived:
                    self._arrival_times.append(time.monotonic())
                    self._arrived = newest
