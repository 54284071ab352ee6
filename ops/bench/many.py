"""Measure many real pipelines: their total rate on two workers, and their idle cost on one."""

import time
from contextlib import ExitStack

import psutil
import psycopg

from bench.backlog import TABLE, Backlog, check_copy
from bench.measuring import SETTINGS, cpu_seconds, cpu_since, peak_mib, run_sql
from pumphouse_ops.local.local_cluster import LocalPostgresCluster
from pumphouse_ops.local.servers import Postgres
from pumphouse_ops.operations import pause_resume

_IDLE_SECONDS = 20
_PROGRESS = """
select extract(epoch from min(pg_xact_commit_timestamp(xmin)))::float8,
       extract(epoch from max(pg_xact_commit_timestamp(xmin)))::float8 from orders
"""


def run(pipelines: int, changes_each: int) -> None:
    with ExitStack() as stack:
        local = LocalPostgresCluster(
            stack, SETTINGS | {"max_connections": 300, "track_commit_timestamp": "on"}
        )
        local.start_workers(2)
        urls = {}
        for number in range(pipelines):
            # Every slot reads its whole server's log, so fifty on one would measure that server.
            source, name = stack.enter_context(Postgres({"autovacuum": "off"})), f"p{number}"
            run_sql(local.sink.url(), f"create database {name}")
            urls[name] = source.url(), local.sink.url(name)
            run_sql(source.url(), TABLE)
            local.apply(name, *urls[name])
        stack.callback(local.stop_workers)
        _wait_for_all(local)
        _busy(local, urls, Backlog(changes_each))
        _idle(local)


def _wait_for_all(local: LocalPostgresCluster) -> None:
    for name in local.admin.names():
        local.wait(name)


def _busy(local: LocalPostgresCluster, urls: dict[str, tuple[str, str]], backlog: Backlog) -> None:
    pause_resume.pause(local.admin, local.partitions())
    for source_url, _ in urls.values():
        backlog.write(source_url)
    partitions = local.partitions()
    before, began = cpu_seconds(local), time.time()
    for partition in partitions:
        local.admin.resume(partition.id)
    _wait_for_all(local)
    cpu = cpu_since(before, local)

    firsts, lasts = [], []
    for source_url, sink_url in urls.values():
        check_copy(source_url, sink_url)
        with psycopg.connect(sink_url) as connection:
            first, last = connection.execute(_PROGRESS).fetchall()[0]
        firsts.append(first - began)
        lasts.append(last - began)
    now = {each.id: each.epoch for each in local.partitions()}
    rate = len(urls) * backlog.changes / max(lasts)
    print(
        f"  {len(urls)} busy pipelines: {rate:,.0f} changes/s in all.",
        f"Each had delivered by {max(firsts):.1f} s,",
        f"and they ended from {min(lasts):.1f} to {max(lasts):.1f} s.",
        # Resuming takes one new epoch.
        f"Leases lost: {sum(now[each.id] > each.epoch + 1 for each in partitions)}.",
        f"{peak_mib(local):.0f} MiB; {cpu}",
        flush=True,
    )


def _idle(local: LocalPostgresCluster) -> None:
    leaving, staying = local.workers.values()
    leaving.terminate()
    leaving.wait()
    _wait_for_all(local)
    time.sleep(12)
    process = psutil.Process(staying.pid)
    process.cpu_percent()
    time.sleep(_IDLE_SECONDS)
    print(f"  one idle worker with all of them: {process.cpu_percent():.1f}% of a core", flush=True)
