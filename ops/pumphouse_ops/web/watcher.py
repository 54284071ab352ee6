"""Shares one recent snapshot among all requests, and keeps samples for the console's charts."""

import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from pumphouse.cluster import Cluster
from pumphouse.errors import PumphouseError
from pumphouse.monitoring import overview
from pumphouse.monitoring.overview import PipelineView, Snapshot

_FRESH_SECONDS = 0.5
SAMPLE_SECONDS = 2
_SAMPLES = 300
#: The series of all pipelines together.
ALL = ""


class Sample(NamedTuple):
    at: float
    lag_seconds: float | None
    changes_per_second: float | None


class Watcher:
    """A server's cached view of the cluster, so that many requests cost one read of Redis."""

    def __init__(self, connect: Callable[[], Cluster]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._latest: Snapshot | PumphouseError | None = None
        self._taken_at = 0.0
        self._series: dict[str, deque[Sample]] = {}
        self._sampled: Snapshot | None = None

    @cached_property
    def cluster(self) -> Cluster:
        """The cluster, connected on first use so that the server can start while Redis is down."""
        return self._connect()

    def snapshot(self) -> Snapshot:
        with self._lock:
            if self._latest is None or time.monotonic() - self._taken_at > _FRESH_SECONDS:
                try:
                    admin = self.cluster.admin
                    self._latest = overview.snapshot(admin.everything(), admin.workers())
                except PumphouseError as error:
                    self._latest = error
                self._taken_at = time.monotonic()
            if isinstance(self._latest, PumphouseError):
                raise self._latest.with_traceback(None)
            return self._latest

    def forget(self) -> None:
        """Drop the cached snapshot, so that the next answer shows a change that was just made."""
        with self._lock:
            self._latest = None

    def series(self, pipeline: str) -> list[Sample]:
        return list(self._series.get(pipeline, ()))

    def keep_sampling(self, stop: threading.Event) -> None:
        while not stop.is_set():
            try:
                self._sample(self.snapshot())
            except PumphouseError:
                # The charts show a gap, not a line through the outage.
                self._sampled = None
                for samples in self._series.values():
                    samples.append(Sample(round(time.time(), 1), None, None))
            stop.wait(SAMPLE_SECONDS)

    def _sample(self, now: Snapshot) -> None:
        before, self._sampled = self._sampled, now
        if before is None or now.at <= before.at:
            return
        at, seconds = round(now.at.timestamp(), 1), (now.at - before.at).total_seconds()
        earlier = {view.name: _rows(view) for view in before.pipelines}
        samples = {}
        for view in now.pipelines:
            rows = _rows(view)
            former = earlier.get(view.name, rows)
            rate = None if rows is None or former is None else max(0, rows - former) / seconds
            samples[view.name] = Sample(at, view.lag_seconds, rate and round(rate, 1))
        lags = [each.lag_seconds for each in samples.values() if each.lag_seconds is not None]
        total = sum(each.changes_per_second or 0 for each in samples.values())
        samples[ALL] = Sample(at, max(lags, default=None), round(total, 1))
        self._series = {name: self._series.get(name) or deque(maxlen=_SAMPLES) for name in samples}
        for name, sample in samples.items():
            self._series[name].append(sample)


def _rows(view: PipelineView) -> int | None:
    return view.totals.changes + view.totals.rows_copied if view.totals else None
