"""What every source must do. A subclass gives the fixture `origin`.

An origin is a database of the test's own, with an empty table `items` of id, n and secret:

    url, options     for the pipeline file
    write(changes)   one transaction: each id's new n, or None to delete it
    fill(ids, size)   one transaction of inserts, each with a secret of so many bytes
    rows()           {id: n}
    copied(sink)     the same, from a PostgreSQL sink
    stir()           a write that the pipeline does not capture
    lose_log(rig)    drops log that a stopped pipeline needs
    unready()        a context in which something is amiss, with its URL and a way to run the fix
"""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest

from pumphouse import PumphouseError, positions
from pumphouse.positions import ResumePoint
from pumphouse_ops.local.servers import Redis
from pumphouse_workers import connectors
from pumphouse_workers.events.event import of_changes
from pumphouse_workers.protocols import StartPoints
from pumphouse_workers.runtime.connector_context import connector_context
from pumphouse_workers.runtime.runner_control import RunnerControl
from tests.support.rig import eventually

CAPTURE, DELIVERY = "shop/capture", "shop/delivery/replica"


def apply(rig, origin, exclude=(), url=None, expect=0, **more):
    pipeline = rig.pipeline(**more)
    pipeline["source"] = {
        "url": url or origin.url,
        "tables": ["items"],
        "exclude_columns": list(exclude),
    } | origin.options
    return rig.cli("apply", rig.write(shop=pipeline), expect=expect)


def start(rig, origin, workers=1, **options):
    for _ in range(workers):
        rig.start_worker()
    apply(rig, origin, **options)
    rig.wait()


def kill_owner(rig, partition):
    rig.kill(eventually(lambda: (owner := rig.partition(partition).owner) in rig.workers and owner))


@contextmanager
def transfers(origin, count):
    """Each transaction keeps the sum of n, and may move a row to another id."""
    stop, chance, rows = threading.Event(), random.Random(1), origin.rows()

    def run():
        while not stop.wait(0.02):
            one, other = chance.sample(list(rows), 2)
            changes = {one: rows[one] - 1, other: rows[other] + 1}
            if (free := chance.randrange(2 * count)) not in rows:
                changes |= {one: None, free: rows[one] - 1}
            origin.write(changes)
            rows.update(changes)
            if rows[one] is None:
                del rows[one]

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(run)
        try:
            yield
        finally:
            stop.set()
            writing.result()


class SourceConformance:
    @pytest.fixture
    def rig(self, make_rig):
        return make_rig(redis=Redis())

    def test_preflight_gives_a_fix_that_works(self, rig, origin):
        with origin.unready() as (url, run_fix):
            assert "Nothing was changed" in apply(rig, origin, url=url, expect=1).stderr
            run_fix(rig.cli("check", rig.file, "--sql", expect=1).stdout)
            rig.cli("check", rig.file)

    def test_a_backfill_under_writes_through_kills_and_a_loss_of_redis(
        self, rig, origin, warehouse
    ):
        count = 3000
        origin.fill(range(count), 20)
        sinks = {
            "replica": rig.sink.url,
            "warehouse": {"url": warehouse.url, "target": warehouse.name + ".{table}"},
        }
        rig.start_workers(3)
        with transfers(origin, count):
            apply(rig, origin, exclude=["items.secret"], sinks=sinks)
            for fault in (CAPTURE, DELIVERY, None):
                if fault:
                    kill_owner(rig, fault)
                else:
                    rig.redis.command("FLUSHALL")
                    rig.cli("apply", rig.file)
                rig.wait()
                copied = origin.copied(rig.sink)
                assert (len(copied), sum(copied.values())) == (count, 0)
        rig.wait()
        assert origin.copied(rig.sink) == origin.rows()
        assert rig.admin.find("shop").totals.rows_copied == 0
        (table,) = rig.sink.tables()
        assert "xxx" not in str(rig.sink.run(f"select * from {table}"))

        rig.sink.run(f"delete from {table} where ctid = (select min(ctid) from {table})")
        report = rig.json("verify", "shop", "--repair")
        assert [(each["differing"], each["repaired"]) for each in report["tables"]] == [
            (1, True),
            (0, False),
        ]
        rig.cli(
            "evidence", "collect", "shop", "--drill", "--seconds", 0, "--output-dir", rig.folder
        )

    @pytest.mark.parametrize(
        "megabytes", [8, pytest.param(300, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
    )
    def test_a_takeover_inside_a_huge_transaction_in_bounded_memory(self, rig, origin, megabytes):
        start(rig, origin, workers=2, outbox_mib=2)
        rig.cli("pause", "shop", "--sink", "replica")
        origin.fill(range(megabytes * 250), 4000)
        eventually(lambda: rig.partition().outbox_bytes > 10**6, 300)
        kill_owner(rig, CAPTURE)
        rig.admin.resume(DELIVERY)
        assert len(eventually(lambda: origin.copied(rig.sink), 600)) == megabytes * 250
        (worker,) = rig.workers.values()
        assert psutil.Process(worker.pid).memory_info().rss < 250 * 2**20
        assert eventually(lambda: rig.admin.workers()[0].peak_memory_bytes) < 250 * 2**20

    def test_a_change_has_the_same_position_on_each_read(self, rig, origin):
        start(rig, origin)
        rig.stop_workers()
        position, resume = rig.sink.run("select position, resume from pumphouse.checkpoints")[0]
        origin.write({1: 1, 2: 2})
        origin.stir()
        origin.write({1: None, 2: 3, 4: 4})
        session = rig.cluster.open(CAPTURE)
        connector = connectors.for_source(
            session.claim("test", lease_seconds=600).spec.source, rig.cluster.secrets
        )

        def read(mark, count):
            events, ends = [], []
            with closing(
                connector.open(connector_context(session, RunnerControl(), rig.cluster.queues))
            ) as source:
                at = source.start(StartPoints(mark, mark.position))
                assert at <= mark.position
                while len(events) < count or not positions.is_boundary(at):
                    for batch in source.read(0.1):
                        assert at == batch.after < batch.through
                        at = batch.through
                        # A source may read the mark's own transaction again, to compare it.
                        news = (
                            of_changes("", batch.beyond(mark.position))
                            if at > mark.position
                            else ()
                        )
                        events += [(each.position, each.op, each.new) for each in news]
                        ends.append(ResumePoint(at, batch.resume))
            return events, ends[-1]

        first, end = read(ResumePoint(position, resume), 5)
        assert first == sorted(first) == read(ResumePoint(position, resume), 5)[0]
        assert sorted(op for _, op, _ in first) == [
            "delete",
            "insert",
            "insert",
            "insert",
            "update",
        ]
        origin.write({4: None})
        assert [op for _, op, _ in read(end, 1)[0]] == ["delete"]

    def test_idle_progress_and_a_gap_that_blocks_until_a_backfill(self, rig, origin):
        origin.write({1: 1, 2: 2})
        start(rig, origin)
        before = rig.partition(DELIVERY).checkpoint
        origin.stir()
        eventually(lambda: rig.partition(DELIVERY).checkpoint > before)

        rig.stop_workers()
        origin.write({1: None, 3: 3})
        origin.lose_log(rig)
        rig.start_worker()
        with pytest.raises(PumphouseError, match="pumphouse backfill shop") as blocked:
            rig.wait()
        assert blocked.value.code == "gap" and origin.copied(rig.sink) == {1: 1, 2: 2}
        rig.cli("backfill", "shop")
        rig.wait()
        assert origin.copied(rig.sink) == origin.rows()
