import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier

import pytest

from pumphouse import Blocked, Cluster, Frozen, Moved, Token, Transient
from pumphouse.changes import Batch, Chunk
from pumphouse_ops.local.proxy import Proxy
from pumphouse_ops.local.servers import Redis
from tests.support.rig import eventually
from tests.support.samples import ITEMS, at, batch

CAPTURE, DELIVERY = "p/capture", "p/delivery/s"


@pytest.fixture(autouse=True)
def declared(cluster):
    cluster.admin.declare("p", sinks=["s"])


def claimed(cluster, partition=CAPTURE, owner="a", lease_seconds=60, **options):
    session = cluster.open(partition)
    session.claim(owner, lease_seconds=lease_seconds, **options)
    return session


def events(cluster):
    return [(each.event, each.worker, each.epoch) for each in cluster.admin.history("p")]


def test_opening_takes_no_lease(cluster):
    first = cluster.open(CAPTURE)
    assert cluster.admin.find("p").partitions[0].owner is None
    with pytest.raises(Moved):
        first.stage(batch(0, 1))
    assert claimed(cluster).token.epoch == first.token.epoch


def test_one_of_many_racing_claims_wins(cluster):
    start = Barrier(16)

    def race(number):
        session = cluster.open(CAPTURE)
        start.wait()
        try:
            session.claim(f"w{number}")
        except Moved:
            return None
        return f"w{number}"

    with ThreadPoolExecutor(16) as pool:
        (winner,) = filter(None, pool.map(race, range(16)))
    assert events(cluster) == [("claimed", winner, 1)]


@pytest.mark.parametrize(
    ("partition", "call"),
    [
        (CAPTURE, lambda session: session.stage(batch(1, 2))),
        (CAPTURE, lambda session: session.reset(1)),
        (CAPTURE, lambda session: session.poll()),
        (CAPTURE, lambda session: session.renew()),
        (CAPTURE, lambda session: session.complete()),
        (CAPTURE, lambda session: session.claim("a")),
        (DELIVERY, lambda session: session.checkpoint(at(1))),
        (DELIVERY, lambda session: session.request_reset(1)),
        (DELIVERY, lambda session: session.handle_fenced_out(Token(1, 50, "x"))),
    ],
)
def test_a_session_whose_epoch_has_ended_changes_nothing(cluster, partition, call):
    sessions = {each: claimed(cluster, each) for each in (CAPTURE, DELIVERY)}
    sessions[CAPTURE].stage(batch(0, 1))
    stale = sessions[partition]
    cluster.admin.revoke(partition, stale.token.epoch, "a test")
    sessions[partition] = claimed(cluster, partition, "a")
    before = sessions[CAPTURE].poll(), events(cluster)

    with pytest.raises(Moved):
        call(stale)

    assert stale.closed
    assert (sessions[CAPTURE].poll(), events(cluster)) == before
    sessions[partition].renew()


def test_a_refused_session_stays_dead_when_its_epoch_comes_back(cluster, redis_server, namespace):
    stale = claimed(cluster)
    client = redis_server.client()
    saved = {key: client.dump(key) for key in client.scan_iter(f"{namespace}:*")}
    cluster.admin.revoke(CAPTURE, 1, "a test")
    with pytest.raises(Moved):
        stale.renew()

    for key, value in saved.items():
        client.restore(key, 0, value, replace=True)

    with pytest.raises(Moved):
        stale.stage(batch(0, 1))


def test_a_session_does_not_survive_its_pipeline(cluster):
    stale = claimed(cluster)
    cluster.admin.forget(cluster.admin.find("p"))
    cluster.admin.declare("p", sinks=["s"])
    assert claimed(cluster).token.epoch == stale.token.epoch
    with pytest.raises(Moved):
        stale.stage(batch(0, 1))


def test_freezing_closes_the_session_for_good(cluster):
    session = claimed(cluster)
    cluster.admin.freeze(CAPTURE)
    with pytest.raises(Frozen):
        session.renew()
    with pytest.raises(Frozen):
        cluster.open(CAPTURE)
    cluster.admin.thaw(CAPTURE)
    with pytest.raises(Frozen):
        session.renew()
    assert claimed(cluster).token.epoch == 2


def test_a_lease_that_runs_out_is_ended_by_the_next_open(cluster):
    stale = claimed(cluster, lease_seconds=0.05)
    eventually(lambda: cluster.open(CAPTURE).token.epoch == 2)
    with pytest.raises(Moved):
        stale.renew()
    assert "ran out" in cluster.admin.history("p")[-1].cause


def test_a_dead_process_loses_its_lease_long_before_it_runs_out(cluster, redis_server, namespace):
    program = (
        "import sys, pumphouse\n"
        "cluster = pumphouse.Cluster(*sys.argv[1:])\n"
        "presence = cluster.topology.home.presence()\n"
        "cluster.open('p/capture').claim('a', presence, lease_seconds=3600)\n"
        "sys.stdin.read()"
    )
    command = [sys.executable, "-c", program, redis_server.url, namespace]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as owner:
        eventually(lambda: events(cluster))
        assert cluster.open(CAPTURE).token.epoch == 1
        owner.kill()
    eventually(lambda: cluster.open(CAPTURE).token.epoch == 2)


def test_absence_counts_only_once_the_presence_was_seen(cluster):
    presence = cluster.topology.home.presence()
    presence.close()
    client = cluster.topology.home.scripts.client
    eventually(lambda: client.pubsub_numsub(presence.channel)[0][1] == 0)
    session = claimed(cluster, presence=presence)
    assert cluster.open(CAPTURE).token.epoch == session.token.epoch


def test_a_restarted_redis_grants_a_lease_period_of_grace():
    with Redis("appendonly yes") as redis, Cluster(redis.url) as cluster:
        cluster.admin.declare("p")
        session = claimed(cluster, presence=cluster.topology.home.presence())
        redis.restart()
        assert cluster.open(CAPTURE).token.epoch == 1
        assert cluster.open(CAPTURE).token.epoch == 1
        session.renew()


def test_each_script_has_one_effect_when_its_reply_is_lost(cluster, redis_server, namespace):
    with (
        Proxy(redis_server.port) as proxy,
        Cluster(proxy.url(redis_server.url), namespace) as lossy,
    ):
        # Once without a fault, so that the reply that is lost is not a NOSCRIPT.
        warm = claimed(cluster)
        warm.stage(batch(0, 1))
        warm.reset(1)
        warm.complete()
        claimed(cluster, DELIVERY).checkpoint(None)
        cluster.admin.revoke(DELIVERY, 1, "a test")

        def lossily(call, *arguments):
            lost = proxy.lost_replies
            proxy.lose_reply_to(b"EVALSHA")
            result = call(*arguments)
            assert proxy.lost_replies == lost + 1
            return result

        capture, delivery = lossily(lossy.open, CAPTURE), claimed(lossy, DELIVERY)
        lossily(capture.claim, "b")
        lossily(capture.renew)
        assert lossily(capture.stage, batch(0, 1))
        assert lossily(capture.stage, batch(1, 2))
        lossily(delivery.checkpoint, None)
        assert [entry.batch for entry in delivery.read()] == [batch(0, 1), batch(1, 2)]
        held = capture.poll().held_bytes
        lossily(delivery.checkpoint, at(1))
        assert capture.poll().held_bytes == held // 2
        lossily(capture.reset, 2)
        assert capture.poll().reset == 3
        lossily(capture.complete)

    assert [each for each in events(cluster) if each[1] == "b"] == [
        ("claimed", "b", 2),
        ("ended", "b", 2),
    ]
    assert cluster.open(CAPTURE).token.epoch == 3


def test_an_outage_leaves_the_session_open():
    with Redis("appendonly yes") as redis, Cluster(redis.url) as cluster:
        cluster.admin.declare("p")
        session = cluster.open(CAPTURE, deadline_seconds=0.1)
        session.claim("a")
        redis.stop()
        with pytest.raises(Transient):
            session.renew()
        redis.start()
        assert session.stage(batch(0, 1))


def test_being_fenced_out_raises_the_epoch_until_it_is_a_contest(cluster):
    for _ in range(5):
        session = claimed(cluster, DELIVERY)
        seen = session.token.epoch + 10
        assert isinstance(session.handle_fenced_out(Token(1, seen, "other")), Moved)
        assert cluster.open(DELIVERY).token.epoch == seen + 1
    with pytest.raises(Blocked, match="Another cluster"):
        claimed(cluster, DELIVERY).handle_fenced_out(Token(1, 1000, "other"))


def test_a_higher_placement_is_never_overtaken(cluster):
    session = claimed(cluster, DELIVERY)
    assert isinstance(session.handle_fenced_out(Token(2, 9, "other")), Moved)
    assert session.closed
    assert not cluster.open(DELIVERY).token.may_replace(Token(2, 9, "other"))


def test_capture_has_unfinished_work_inside_a_transaction_and_a_keyless_table_s_read(cluster):
    session, boundaries = claimed(cluster), []
    session.on_boundary = lambda: boundaries.append(session.poll().tail)
    keyless = replace(ITEMS, key=())
    for each in (
        Batch(at(0), at(0, 1), {}, ()),
        Batch(at(0, 1), at(1), {}, ()),
        Batch(at(1), at(2), {}, (), chunk=Chunk(keyless, "c", "", "1", [])),
        Batch(at(2), at(3), {}, ()),
        Batch(at(3), at(4), {}, (), chunk=Chunk(keyless, "c", "1", None, [])),
        Batch(at(4), at(5), {}, (), chunk=Chunk(ITEMS, "c", "", "1", [])),
    ):
        session.stage(each)
    assert boundaries == [at(1), at(4), at(5)]


def test_a_borrowed_client_stays_connected(redis_server, namespace):
    client = redis_server.client()
    connection_id = client.client_id()
    Cluster(client, namespace).close()
    assert client.client_id() == connection_id


def test_no_repr_shows_an_endpoint(cluster, redis_server):
    session, home = cluster.open(CAPTURE), cluster.topology.home
    shown = repr([cluster, cluster.admin, home, home.presence(), session, session.claim("a")])
    assert redis_server.password not in shown
    assert str(redis_server.port) not in shown


def test_forgetting_a_pipeline_leaves_no_key(cluster, redis_server, namespace):
    cluster.admin.declare("p", sinks=["s", "gone"])
    cluster.admin.declare("p", sinks=["s"])
    claimed(cluster).stage(batch(0, 1))
    client = redis_server.client()
    assert list(client.scan_iter(f"{namespace}:v1:home:*"))
    cluster.admin.forget(cluster.admin.find("p"))
    assert list(client.scan_iter(f"{namespace}:v1:home:*")) == []


def test_an_unknown_format_is_refused_by_name(redis_server, namespace):
    redis_server.client().set(f"{namespace}:format", 2)
    with pytest.raises(Blocked, match="format version 2"):
        Cluster(redis_server.url, namespace)


def test_a_redis_that_evicts_is_refused():
    with Redis("maxmemory-policy allkeys-lru") as redis, pytest.raises(Blocked, match="noeviction"):
        Cluster(redis.url)


def test_listing_is_paged_and_complete(cluster):
    names = [f"p{number:03}" for number in range(230)]
    for name in names:
        cluster.admin.declare(name)
    assert [pipeline.name for pipeline in cluster.admin.pipelines()] == ["p", *names]
