"""Measure calls per second, compared with bare rq, and changes per second into a function."""

import importlib
import subprocess
import sys
import time
from contextlib import ExitStack

from bench import sample
from bench.backlog import TABLE, Backlog
from bench.measuring import SETTINGS, cpu_seconds, cpu_since, print_rates, run_sql, spread
from pumphouse_ops.local.local_cluster import LocalPostgresCluster, until
from pumphouse_ops.operations import pause_resume
from pumphouse_ops.process import supervisor

_CALLS, _PROCESSES = 5000, 2
_OPTIONS = ["--import=bench.sample", f"--function-processes={_PROCESSES}"]


def run(rounds: int) -> None:
    print_rates([_calls() for _ in range(rounds)], "calls/s")
    print(f"  a batch function      {spread([_changes() for _ in range(rounds)])} changes/s")


def _calls() -> dict[str, float]:
    """Return call rates from first submission to last result, with one caller and warm workers."""
    with ExitStack() as stack:
        local = LocalPostgresCluster(stack)
        bare = _bare_rq(local)
        local.start_worker(_OPTIONS)

        def timed(count: int) -> float:
            began = time.monotonic()
            calls = [sample.echo.submit(number, cluster=local.cluster) for number in range(count)]
            if [call.result() for call in calls] != list(range(count)):
                raise SystemExit("A result is wrong.")
            return count / (time.monotonic() - began)

        timed(_CALLS // 5)
        return {"bare rq": bare, "pumphouse": timed(_CALLS)}


def _bare_rq(local: LocalPostgresCluster) -> float:
    """Return rq's call rate with SimpleWorker, which does not fork and is its fastest."""
    queue = importlib.import_module("rq").Queue(
        "bare", connection=local.redis.client(), serializer="json"
    )
    command = [sys.executable, "-m", "rq.cli", "worker", "bare", "--url", local.redis.url]
    command += ["--quiet", "--worker-class", "rq.SimpleWorker", "--serializer", "json"]
    workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(_PROCESSES)]

    def timed(count: int) -> float:
        began = time.monotonic()
        for job in [queue.enqueue(sample.plain, number + 1) for number in range(count)]:
            until(job.return_value)
        return count / (time.monotonic() - began)

    try:
        timed(_CALLS // 5)
        return timed(_CALLS)
    finally:
        supervisor.stop_workers(workers)


def _changes() -> float:
    backlog = Backlog(500_000)
    with ExitStack() as stack:
        local = LocalPostgresCluster(stack, SETTINGS)
        run_sql(local.source.url(), TABLE)
        for _ in range(2):
            local.start_worker(_OPTIONS)
        local.apply("bench", sink={"function": "bench.ignore"})
        run_sql(local.source.url(), "insert into orders (id) select generate_series(-999, -1)")
        local.wait("bench")
        partitions = local.partitions()
        pause_resume.pause(local.admin, partitions)
        backlog.write(local.source.url())
        before, began = cpu_seconds(local), time.monotonic()
        pause_resume.resume(local.admin, partitions)
        local.wait("bench")
        seconds = time.monotonic() - began
        print(f"    {seconds:.2f} s; {cpu_since(before, local)}", flush=True)
        return backlog.changes / seconds
