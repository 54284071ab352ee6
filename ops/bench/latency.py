"""Measure the time from a source commit to the sink's, at a steady rate of transactions."""

import statistics
import subprocess
from contextlib import ExitStack

import psycopg

from bench import peers
from bench.backlog import NARROW_ROW, TABLE, check_copy
from bench.measuring import SETTINGS, run_sql, spread
from pumphouse_ops.local.local_cluster import LocalPostgresCluster, until

_INSERT = f"insert into orders select {NARROW_ROW} from nextval('ids') g"
_COMMITTED = "pg_xact_commit_timestamp(xmin)"


def run(rounds: int, per_second: int, seconds: int) -> None:
    for name in ("native subscription", "pumphouse"):
        results = [_round(name == "pumphouse", per_second, seconds) for _ in range(rounds)]
        p50, p99, rates = zip(*results, strict=True)
        print(
            f"  {name:<22}p50 {spread(p50, '.1f')} ms, p99 {spread(p99, '.1f')} ms,",
            f"at {spread(rates)} transactions/s",
            flush=True,
        )


def _round(use_pumphouse: bool, per_second: int, seconds: int) -> tuple[float, float, float]:
    """Return the median and 99th percentile in milliseconds, and the transactions per second."""
    with ExitStack() as stack:
        local = LocalPostgresCluster(stack, SETTINGS | {"track_commit_timestamp": "on"})
        source_url, sink_url = local.source.url(), local.sink.url()
        run_sql(source_url, TABLE, "create sequence ids", peers.PUBLICATION)
        if use_pumphouse:
            local.start_workers(2)
            local.apply("bench")
            local.wait("bench")
        else:
            native = peers.Native(local)
            # A subscription copies the source's commit time, so its write time is taken instead.
            run_sql(
                native.url, "alter table orders add written timestamptz default clock_timestamp()"
            )
            native.enable()
            sink_url = native.url
        load = f"-n -M prepared -c 4 -R {per_second} -T {seconds} -f -".split()
        pgbench = [str(local.source.programs / "pgbench"), *load, source_url]
        subprocess.run(pgbench, input=_INSERT, text=True, check=True, capture_output=True)

        committed = _times(source_url, _COMMITTED)
        moment = _COMMITTED if use_pumphouse else "written"
        until(lambda: len(_times(sink_url, moment)) == len(committed))
        arrived = _times(sink_url, moment)
        check_copy(source_url, sink_url)
    percentiles = statistics.quantiles(
        [(arrived[key] - at) * 1000 for key, at in committed.items()], n=100
    )
    return percentiles[49], percentiles[98], len(committed) / seconds


def _times(url: str, moment: str) -> dict[int, float]:
    with psycopg.connect(url) as connection:
        select = f"select id, extract(epoch from {moment})::float8 from orders"
        return dict(connection.execute(select).fetchall())
