"""Measure many idle partitions: moves when a worker joins, lost leases, CPU and memory."""

import os
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil

from bench import trivial
from pumphouse.admin import Admin, new_pipeline_id
from pumphouse.specs import PipelineSpec
from pumphouse_ops.local.local_cluster import LocalPostgresCluster, until
from pumphouse_ops.operations import pause_resume

_SPEC = PipelineSpec.model_validate(
    {"source": {"url": "trivial://", "tables": ["*"]}, "sinks": {"s": {"url": "trivial://"}}}
)


def run(partitions: int, seconds: float) -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        trivial.install(Path(folder))
        os.environ["PYTHONPATH"] = folder
        local = LocalPostgresCluster(stack)
        local.start_workers(3)
        for number in range(partitions // 2):
            local.admin.store(f"p{number}", new_pipeline_id(), _SPEC)
        before = _settled(local.admin, 3)
        local.start_workers(1)
        after = _settled(local.admin, 4)
        print(f"a fourth worker moved {_changed(before, after)} of {len(after)} partitions")

        servers = {"redis": local.redis.process, **local.workers}
        processes = {name: psutil.Process(each.pid) for name, each in servers.items() if each}
        for process in processes.values():
            process.cpu_percent()
        time.sleep(seconds)
        for name, process in processes.items():
            memory_mib = process.memory_info().rss / 2**20
            print(f"{name}: {process.cpu_percent():.1f}% of a core, {memory_mib:.0f} MiB")
        print(f"leases lost in {seconds:g} s: {_changed(after, _settled(local.admin, 4))}")


def _settled(admin: Admin, workers: int) -> dict[str, int]:
    """Wait until all partitions are running and evenly spread, and return their epochs."""

    def epochs() -> dict[str, int] | None:
        partitions = pause_resume.partitions_of(admin.pipelines())
        counts = Counter(each.owner for each in partitions).values()
        even = len(counts) == workers and max(counts) - min(counts) <= 1
        if even and all(each.state == "running" for each in partitions):
            return {each.id: each.epoch for each in partitions}
        return None

    return until(epochs, poll_seconds=1)


def _changed(before: dict[str, int], after: dict[str, int]) -> int:
    return sum(after[partition] != epoch for partition, epoch in before.items())
