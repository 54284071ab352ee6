"""How fast a backlog reaches a second PostgreSQL, beside a native subscription."""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack

import psutil
import psycopg

from bench.backlog import ARRIVED, TABLE, Backlog, checksum
from pumphouse_ops import steering
from pumphouse_ops.local.stand import Stand, until

_SETTINGS = {"shared_buffers": "512MB", "max_wal_size": "8GB", "wal_retrieve_retry_interval": 10}


def run(rounds: int, backlog: Backlog) -> None:
    ratios = []
    for number in range(rounds):
        with ExitStack() as stack:
            native, ours, peak_mib = _round(Stand(stack, _SETTINGS), backlog)
        ratios.append(ours / native)
        print(
            f"round {number + 1}: native {native:,.0f}/s, pumphouse {ours:,.0f}/s, "
            f"ratio {ratios[-1]:.2f}, largest worker {peak_mib:.0f} MiB"
        )
    print(f"ratio: median {statistics.median(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}")


def _round(stand: Stand, backlog: Backlog) -> tuple[float, float, float]:
    source_url = stand.source.url()
    with psycopg.connect(source_url, autocommit=True) as source:
        source.execute(TABLE)
        source.execute("create publication native for table orders")
    with psycopg.connect(stand.sink.url(), autocommit=True) as sink:
        sink.execute("create database native")
    native = psycopg.connect(stand.sink.url("native"), autocommit=True)
    native.execute(TABLE)
    native.execute(
        f"create subscription native connection '{source_url}' publication native"
        " with (enabled = false, copy_data = false)"
    )
    stand.start_workers(2)
    stand.apply("bench")
    stand.wait("bench")
    partitions = steering.partitions_of(list(stand.admin.pipelines()), None)
    steering.pause(stand.admin, partitions)
    backlog.write(source_url)

    workers = [psutil.Process(process.pid) for process in stand.workers.values()]
    peak_bytes = 0

    def timed(start: Callable[[], object], url: str) -> float:
        def arrived() -> bool:
            nonlocal peak_bytes
            peak_bytes = max(peak_bytes, *(each.memory_info().rss for each in workers))
            return bool(connection.execute(ARRIVED).fetchall()[0][0])

        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("checkpoint")
            began = time.monotonic()
            start()
            until(arrived, poll_seconds=0.02)
            seconds = time.monotonic() - began
        if checksum(url) != checksum(source_url):
            raise SystemExit("The copy differs from the source.")
        return backlog.changes / seconds

    with native:
        native_rate = timed(
            lambda: native.execute("alter subscription native enable"), stand.sink.url("native")
        )
        native.execute("drop subscription native")
    our_rate = timed(lambda: steering.resume(stand.admin, partitions), stand.sink.url())
    return native_rate, our_rate, peak_bytes / 2**20
