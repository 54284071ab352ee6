"""Leases that end without their owner's word: what is shown, and what follows."""

from datetime import UTC, datetime

import pytest

from pumphouse import Cluster
from pumphouse.changes import Batch
from pumphouse.external.runtimes import Report
from pumphouse.external.specs import RuntimeSpec
from pumphouse.monitoring.status import WorkerStatus
from pumphouse.progress import SinkReport
from pumphouse_ops.local.servers import Redis
from tests.support.rig import eventually
from tests.support.samples import at

CAPTURE, DELIVERY = "p/capture", "p/delivery/s"
LEASE_SECONDS = 0.12


@pytest.fixture(autouse=True)
def declared(cluster):
    cluster.admin.declare("p", sinks=["s"])


@pytest.fixture
def presence(cluster):
    with cluster.topology.home.presence() as presence:
        yield presence


def owner(cluster, name="p"):
    return cluster.admin.find(name).partitions[0].owner


def claimed(cluster, partition, presence, lease_seconds=LEASE_SECONDS):
    session = cluster.open(partition)
    session.claim("a", presence, lease_seconds)
    return session


def taken_over(cluster, session):
    eventually(lambda: cluster.open(str(session.partition)).token.epoch > session.token.epoch)


def lasted_seconds(cluster):
    """The last ownership, by the history. It is exact for one that was never renewed."""
    began, ended = cluster.admin.history("p")[-2:]
    return round((ended.at - began.at).total_seconds(), 3)


def next_lease_seconds(cluster, partition, presence):
    taken_over(cluster, claimed(cluster, partition, presence))
    return lasted_seconds(cluster)


def expire_delivery_at(cluster, presence, position):
    session = claimed(cluster, DELIVERY, presence)
    session.checkpoint(position)
    session.renew()
    taken_over(cluster, session)


def test_after_a_restart_of_redis_an_owner_that_is_gone_is_not_shown():
    with Redis("appendonly yes") as redis, Cluster(redis.url) as cluster:
        cluster.admin.declare("p")
        with cluster.topology.home.presence() as presence:
            session = claimed(cluster, CAPTURE, presence, 600)
            redis.restart()
        assert owner(cluster) is None
        assert "did not come back" in cluster.admin.history("p")[-1].cause
        # Nobody may take it yet, and its owner can still return.
        assert cluster.open(CAPTURE).token.epoch == 1
        session.renew()
        assert owner(cluster) == "a"


def test_a_runtime_s_lease_ends_after_a_restart_of_redis():
    def report(reporter):
        return Report(
            report_id=reporter, reporter=reporter, observed_at=datetime.now(UTC), observations=[]
        )

    with Redis("appendonly yes") as redis, Cluster(redis.url) as cluster:
        spec = RuntimeSpec(captures=["c"], token="${TOKEN}", lease_seconds=0.5)
        cluster.registry.declare("edge@runtime", spec)
        cluster.registry.report("edge", report("first"))
        redis.restart()
        eventually(lambda: owner(cluster, "edge@runtime") is None, 10)
        # Any look at the cluster starts the grace, so a standby's first report need not.
        cluster.admin.workers()
        eventually(lambda: not cluster.topology.home.leases()["edge@runtime/shard/0"].owner, 10)
        assert cluster.registry.report("edge", report("standby"))


@pytest.mark.parametrize("noticed_by", ["a successor", "an operator"])
def test_history_has_a_lapse_at_once_and_keeps_its_time_and_cause(cluster, presence, noticed_by):
    claimed(cluster, CAPTURE, presence)
    eventually(lambda: owner(cluster) is None)
    events = cluster.admin.history("p")
    assert [each.cause for each in events] == ["it had no owner", "the lease of a ran out"]
    assert lasted_seconds(cluster) == LEASE_SECONDS
    if noticed_by == "a successor":
        cluster.open(CAPTURE)
    else:
        cluster.admin.revoke(CAPTURE, 1, "a test")
    assert cluster.admin.history("p") == events


def test_history_dates_a_closed_connection_by_the_renewal_that_never_came(cluster, presence):
    claimed(cluster, CAPTURE, presence)
    presence.close()
    eventually(lambda: "closed" in cluster.admin.history("p")[-1].cause, 10)
    taken_over(cluster, claimed(cluster, DELIVERY, None))
    cluster.open(CAPTURE)
    began, ended = (each for each in cluster.admin.history("p") if each.partition == CAPTURE)
    assert (ended.at - began.at).total_seconds() == pytest.approx(LEASE_SECONDS / 3)


def test_expiries_with_progress_between_them_leave_the_lease_as_it_is(cluster, presence):
    for offset in range(1, 5):
        expire_delivery_at(cluster, presence, at(offset))
    assert next_lease_seconds(cluster, DELIVERY, presence) == LEASE_SECONDS


def test_a_lease_doubles_while_expiries_bring_no_progress_and_then_shrinks(cluster, presence):
    expire_delivery_at(cluster, presence, at(1))
    lasted = [next_lease_seconds(cluster, DELIVERY, presence) for _ in range(3)]
    assert lasted == [LEASE_SECONDS, 2 * LEASE_SECONDS, 4 * LEASE_SECONDS]

    session = claimed(cluster, DELIVERY, presence)
    session.checkpoint(at(2))
    scripts = cluster.topology.home.scripts
    key = scripts.keys.pipeline("p", "lease:delivery/s")
    eventually(lambda: session.renew() or not scripts.client.hexists(key, "extension"))
    session.complete()
    assert next_lease_seconds(cluster, DELIVERY, presence) == LEASE_SECONDS


def test_expiries_of_a_paused_partition_leave_the_lease_as_it_is(cluster, presence):
    expire_delivery_at(cluster, presence, at(1))
    cluster.admin.pause(DELIVERY)
    assert {next_lease_seconds(cluster, DELIVERY, presence) for _ in range(3)} == {LEASE_SECONDS}


def test_a_log_that_moves_on_is_no_progress_for_a_backfill(cluster, presence):
    report = SinkReport(tables=1, tables_pending=1, rows_copied=5)
    claimed(cluster, DELIVERY, None, 600).checkpoint(None, report=report)
    for offset in range(2):
        session = claimed(cluster, CAPTURE, presence)
        session.stage(Batch(at(offset), at(offset + 1), {}, ()))
        session.poll()
        session.renew()
        taken_over(cluster, session)
    assert next_lease_seconds(cluster, CAPTURE, presence) == 2 * LEASE_SECONDS


def test_owners_that_are_killed_leave_the_lease_as_it_is(cluster, presence):
    for _ in range(3):
        with cluster.topology.home.presence() as doomed:
            session = claimed(cluster, DELIVERY, doomed, 600)
            session.checkpoint(at(1))
            session.renew()
        taken_over(cluster, session)
    assert next_lease_seconds(cluster, DELIVERY, presence) == LEASE_SECONDS


def test_probation_ends_and_is_for_the_process_that_lost_a_lease(cluster, presence):
    home, worker = cluster.topology.home, WorkerStatus("a", 1, "host", "1")

    def wary(its_presence):
        return home.heartbeat(worker, its_presence, 0.5)["a"].wary

    assert not wary(presence)
    taken_over(cluster, claimed(cluster, CAPTURE, presence))
    assert wary(presence)
    eventually(lambda: not wary(presence))

    killed = claimed(cluster, CAPTURE, presence, 600)
    presence.close()
    taken_over(cluster, killed)
    with home.presence() as restarted:
        assert not wary(restarted)
