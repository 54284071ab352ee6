"""The read model, for Prometheus."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pumphouse.errors import PumphouseError
from pumphouse.monitoring import health
from pumphouse.monitoring.overview import Snapshot
from pumphouse.monitoring.status import State

#: By name: the path of its field, and its help.
_OF_PARTITIONS = {
    "lag_seconds": ("lag_seconds", "How far behind the source it is."),
    "epoch": ("epoch", "It rises with each change of owner."),
    "batches_pending": ("batches_pending", "Batches in the outbox that its sink lacks."),
    "dead_letters": ("dead_letters", "Rows or calls that were set aside."),
}
_OF_PIPELINES = {
    "freshness_seconds": ("freshness_seconds", "Every sink has all from this long ago."),
    "lag_bytes": ("lag_bytes", "Log that not every sink has."),
    "retained_bytes": ("retained_bytes", "Log that the source keeps for it."),
    "retention_left_seconds": ("retention_left_seconds", "Until the source drops needed log."),
    "backfill_rows_copied": ("backfill.rows_copied", "Rows of the backfill that are done."),
    "backfill_rows_estimated": ("backfill.rows_estimated", "Rows of the backfill in all."),
    "changes_total": ("totals.changes", "Changes captured."),
    "batches_total": ("totals.batches", "Batches staged."),
}
_OF_WORKERS = {
    "worker_cpu_percent": ("cpu_percent", "Of one core."),
    "worker_peak_memory_bytes": ("peak_memory_bytes", "The most that it has had resident."),
}


class ClusterCollector(Collector):
    def __init__(self, snapshot: Callable[[], Snapshot], workers: Collection[str] | None) -> None:
        """With `workers`, only what those hold, so that no series is scraped twice."""
        self._snapshot = snapshot
        self._workers = workers

    def collect(self) -> Iterator[Metric]:
        try:
            now = self._snapshot()
        except PumphouseError:
            now = None
        yield GaugeMetricFamily("pumphouse_redis_up", "Whether the home group answers.", bool(now))
        if now is None:
            return
        partitions = [
            ({"pipeline": view.name, "partition": each.id}, each)
            for view in now.pipelines
            for each in view.partitions
            if self._is_mine(each.owner)
        ]
        views = [
            ({"pipeline": v.name}, v) for v in now.pipelines if self._is_mine(v.partitions[0].owner)
        ]
        workers = [({"worker": each.id}, each) for each in now.workers if self._is_mine(each.id)]
        yield from _figures(_OF_PARTITIONS, partitions)
        yield from _figures(_OF_PIPELINES, views)
        yield from _figures(_OF_WORKERS, workers)
        yield _family(
            "log_measured",
            "0 while nobody measures the source's log, whose size is then not exported.",
            (
                (labels, view.log_measured)
                for labels, view in views
                # One whose group is down has no source to show.
                if view.source or view.totals is None
            ),
        )
        yield _family(
            "partition_state",
            "1 for the state that it is in.",
            (
                (labels | {"state": n}, each.state == n)
                for labels, each in partitions
                for n in get_args(State)
            ),
        )
        yield _family(
            "pipeline_health",
            "1 for its health.",
            (
                (labels | {"health": n}, view.health == n)
                for labels, view in views
                for n in health.RANKS
            ),
        )
        yield _family(
            "pipeline_cause",
            "1 for each thing that is wrong.",
            (
                (labels | {"cause": n}, 1)
                for labels, view in views
                for n in {e.code for e in view.causes}
            ),
        )
        yield _family(
            "worker_partitions",
            "How many it holds.",
            (
                (labels | {"version": each.version}, len(each.partitions))
                for labels, each in workers
            ),
        )
        if self._workers is None:
            yield GaugeMetricFamily("pumphouse_workers", "Workers that are alive.", len(workers))
            yield GaugeMetricFamily("pumphouse_pipelines", "Pipelines that Redis has.", len(views))

    def _is_mine(self, owner: str | None) -> bool:
        return self._workers is None or owner in self._workers


def _figures(
    fields: dict[str, tuple[str, str]], subjects: Collection[tuple[dict[str, str], Any]]
) -> Iterator[Metric]:
    for name, (path, text) in fields.items():
        yield _family(name, text, ((labels, _read(each, path)) for labels, each in subjects))


def _read(subject: Any, path: str) -> Any:
    if path == "epoch" and subject.outbox_bytes is None:
        # Its group is down, and a 0 would read as many changes of owner once that is back.
        return None
    for name in path.split("."):
        subject = subject and getattr(subject, name)
    return subject


def _family(name: str, text: str, samples: Iterable[tuple[dict[str, str], float | None]]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"pumphouse_{name}", text)
    for labels, value in samples:
        if value is not None:
            family.add_sample(f"pumphouse_{name}", labels, float(value))
    return family
