"""Measure how fast a backlog reaches ClickHouse, compared with a bulk insert and pg_recvlogical."""

import time
from contextlib import ExitStack, closing

import clickhouse_connect
import psycopg

from bench import peers
from bench.backlog import TABLE, Backlog
from bench.measuring import SETTINGS, cpu_seconds, cpu_since, peak_mib, print_rates, run_sql
from pumphouse_ops.local.clickhouse import ClickHouse
from pumphouse_ops.local.local_cluster import LocalPostgresCluster
from pumphouse_ops.operations import pause_resume

_BLOCK_ROWS = 100_000
_TOTALS = "select count(*), sum(id), sum(amount), sum(paid::int) from {}"


def run(rounds: int) -> None:
    print_rates([_round(Backlog()) for _ in range(rounds)], "changes/s")


def _round(backlog: Backlog) -> dict[str, float]:
    with ExitStack() as stack:
        server = stack.enter_context(ClickHouse())
        local = LocalPostgresCluster(stack, SETTINGS)
        run_sql(local.source.url(), TABLE, peers.PUBLICATION)
        reader = peers.Recvlogical(local)
        local.start_workers(2)
        local.apply("bench", sink_url=server.url())
        local.wait("bench")
        partitions = local.partitions()
        pause_resume.pause(local.admin, partitions)
        backlog.write(local.source.url())
        rates = {reader.name: backlog.changes / reader.drain(backlog.changes)}

        before, began = cpu_seconds(local), time.monotonic()
        pause_resume.resume(local.admin, partitions)
        local.wait("bench")
        seconds = time.monotonic() - began
        print(f"    {seconds:.2f} s, {peak_mib(local):.0f} MiB; {cpu_since(before, local)}")
        with psycopg.connect(local.source.url()) as source:
            expected = source.execute(_TOTALS.format("orders")).fetchall()
            select = _TOTALS.replace("paid::int", "toInt32(paid)").format("public.orders_current")
            if list(map(tuple, server.rows(select))) != expected:
                raise SystemExit("The copy differs from the source.")
            rows = source.execute("select *, 1, 0 from orders").fetchall()
        return rates | {
            "bare insert": _bare_rate(server, rows),
            "pumphouse": backlog.changes / seconds,
        }


def _bare_rate(server: ClickHouse, rows: list[tuple[object, ...]]) -> float:
    """Return the rate of inserting ready Python values, in large blocks, into a like table."""
    server.run("create table public.bare as public.orders")
    client = clickhouse_connect.get_client(
        host="127.0.0.1",
        port=server.port,
        username="default",
        password=server.password,
        compress=False,
    )
    with closing(client):
        began = time.monotonic()
        for first in range(0, len(rows), _BLOCK_ROWS):
            client.insert("public.bare", rows[first : first + _BLOCK_ROWS])
        return len(rows) / (time.monotonic() - began)
