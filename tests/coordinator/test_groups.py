"""Sessions and moves across two real Redis servers."""

import pytest

from pumphouse import Cluster, Frozen, Moved, PipelineSpec, PumphouseError, Transient
from pumphouse.coordination import relocation
from pumphouse.coordination.topology import Assignment
from pumphouse_ops.local.servers import Redis
from tests.support.samples import at, batch

CAPTURE, DELIVERY = "p/capture", "p/delivery/s"


@pytest.fixture
def far(cluster):
    with Redis("appendonly yes") as server:
        cluster.topology.add_group("far", server.url)
        cluster.admin.declare("p", sinks=["s"])
        yield server


def claimed(opener, partition=CAPTURE):
    session = opener.open(partition)
    session.claim("a", lease_seconds=60)
    return session


def where(cluster):
    found, _ = cluster.topology.search(cluster.topology.groups())
    return {group: stored_copy.placement for group, stored_copy in found["p"].items()}


def freeze_for(cluster, target):
    home = cluster.topology.home
    return relocation.freeze(home, "p", home.stored_pipelines()["p"], target)


def test_a_session_gets_moved_even_after_its_pipeline_has_come_back(cluster, far):
    first = claimed(cluster)
    cluster.admin.move("p", "far")
    on_far = claimed(cluster)
    cluster.admin.move("p", "home")
    latest = claimed(cluster)

    for session in (first, on_far):
        with pytest.raises(Moved):
            session.stage(batch(0, 1))
    assert [each.group for each in (first, on_far, latest)] == ["home", "far", "home"]
    assert [each.token.placement for each in (first, on_far, latest)] == [1, 2, 3]
    assert first.token.epoch < on_far.token.epoch < latest.token.epoch


def test_a_fixed_group_never_follows_the_topology(cluster, far):
    cluster.admin.move("p", "far")
    with pytest.raises(Moved):
        cluster.topology.group("home").open(CAPTURE)
    assert claimed(cluster.topology.group("far")).stage(batch(0, 1))


def test_a_move_carries_checkpoints_pauses_and_history(cluster, far):
    claimed(cluster, DELIVERY).checkpoint(at(7))
    cluster.admin.pause(DELIVERY)
    cluster.admin.move("p", "far")
    delivery = cluster.admin.find("p").partitions[1]
    assert (delivery.group, delivery.checkpoint, delivery.state) == ("far", at(7), "paused")
    assert [each.event for each in cluster.admin.history("p")] == ["claimed", "ended"]


@pytest.mark.parametrize("steps_done", [1, 2, 3])
def test_anybody_finishes_a_move_whose_driver_died(cluster, far, steps_done):
    session = claimed(cluster)
    frozen = freeze_for(cluster, "far")
    if steps_done > 1:
        relocation.seed(cluster.topology.group("far"), "p", frozen)
    if steps_done > 2:
        cluster.topology.assign("p", Assignment("far", 2))
    with pytest.raises(Frozen):
        session.renew()
    with pytest.raises(Frozen):
        cluster.topology.home.open(CAPTURE)

    relocation.settle(cluster.topology)
    assert where(cluster) == {"far": 2}
    assert cluster.topology.assignments() == {"p": Assignment("far", 2)}


def test_a_driver_that_wakes_up_late_changes_nothing(cluster, far):
    frozen = freeze_for(cluster, "far")
    relocation.settle(cluster.topology)
    cluster.admin.move("p", "home")
    session = claimed(cluster)

    relocation.finish(cluster.topology, "p", cluster.topology.home, frozen)

    assert where(cluster) == {"home": 3}
    assert cluster.topology.assignments() == {"p": Assignment("home", 3)}
    session.renew()


def test_a_move_to_a_group_that_died_can_be_turned_back(cluster, far):
    relocation.seed(cluster.topology.group("far"), "p", freeze_for(cluster, "far"))
    far.stop()
    cluster.admin.move("p", "home")
    assert claimed(cluster).token.placement == 3
    far.start()
    relocation.settle(cluster.topology)
    assert where(cluster) == {"home": 3}


def test_a_move_to_a_group_that_is_down_does_not_begin(cluster, far):
    session = claimed(cluster)
    far.stop()
    with pytest.raises(Transient):
        cluster.admin.move("p", "far")
    session.renew()


def test_an_action_during_a_move_is_not_lost(cluster, far):
    freeze_for(cluster, "far")
    cluster.admin.pause(DELIVERY)
    delivery = cluster.admin.find("p").partitions[1]
    assert (delivery.group, delivery.state) == ("far", "paused")


def test_a_lent_client_serves_its_group_and_stays_connected(cluster, far, redis_server, namespace):
    cluster.admin.move("p", "far")
    client = far.client()
    connection_id = client.client_id()
    with Cluster(redis_server.url, namespace, groups={"far": client}) as lender:
        assert claimed(lender).group == "far"
    assert client.client_id() == connection_id


def test_a_move_that_the_target_refuses_is_turned_back(cluster, far):
    far.command("CONFIG", "SET", "maxmemory", 1)
    with pytest.raises(PumphouseError, match="stays on home"):
        cluster.admin.move("p", "far")
    assert claimed(cluster).group == "home"


def test_a_group_that_was_down_does_not_bring_a_removed_pipeline_back(cluster, far):
    cluster.admin.forget(cluster.admin.find("p"))
    spec = PipelineSpec(source={"url": "a://", "tables": ["t"]}, sinks={"s": {"url": "a://"}})
    cluster.admin.store("p", "old", spec)
    relocation.seed(cluster.topology.group("far"), "p", freeze_for(cluster, "far"))
    far.stop()
    cluster.admin.move("p", "home")
    cluster.admin.forget(cluster.admin.find("p"))
    cluster.admin.store("p", "new", spec)
    far.start()
    relocation.settle(cluster.topology)
    assert (where(cluster), cluster.admin.find("p").id) == ({"home": 1}, "new")
