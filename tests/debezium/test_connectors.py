import os
import secrets

import pytest
import tomli_w

from pumphouse.external import commands
from pumphouse.external.commands import ConnectorRecord
from pumphouse.external.connect import Seen, Task
from pumphouse.external.specs import ConnectorSpec
from pumphouse_ops.local.servers import Redis
from pumphouse_ops.operations.connect_commands import ManagedConnector
from tests.debezium.connect_server import Connect
from tests.support.rig import eventually

CONFIG = {
    "connector.class": "Pg",
    "tasks.max": 1,
    "database.password": "${DB_PASSWORD}",
    "route": "${topic}",
}
SHARD = "inventory@connect/shard/0"


@pytest.fixture
def connect():
    with Connect() as server:
        yield server
        server.shutdown()


def declare(rig, url, **settings):
    rig.environment["DB_PASSWORD"] = "PRIVATE"
    declared = {"url": url, "config": CONFIG, "cooldown_seconds": 0.2} | settings
    rig.file.write_text(tomli_w.dumps({"connectors": {"inventory": declared}}))
    rig.cli("apply", rig.file)


def run(rig, verb, *more, expect=0):
    return rig.cli("connectors", verb, "inventory", *more, expect=expect).stdout


def record(rig):
    return ManagedConnector(rig.cluster, "inventory").record()


def status(rig, code):
    def look():
        (view,) = rig.json("connectors", "status")["connectors"]
        return code in [each["code"] for each in view["causes"]] and view

    return eventually(look)


def test_observing_shows_drift_and_never_writes(rig, connect):
    connect.config = {"connector.class": "MySql", "tasks.max": "2", "database.password": "PRIVATE2"}
    connect.config |= {"headers": "Bearer PRIVATE", "column.mask.hash.MD5.with.salt.PRIVATE": "a"}
    connect.tasks = ["RUNNING", "FAILED"]
    declare(rig, connect.url, cluster_id="west", restart_failed_tasks=True)
    assert status(rig, "connector_unknown")["connector"]["drift"] == "unknown"
    rig.start_worker()
    view = status(rig, "connector_failed")
    assert (view["health"], view["connector"]["drifted"]) == (
        "blocked",
        ["class", "cluster", "config", "tasks"],
    )
    assert [each["code"] for each in view["causes"]][:2] == ["out_of_policy", "drift_cluster"]
    shown = (
        run(rig, "restart", expect=1)
        + run(rig, "status")
        + str(view)
        + rig.logs()
        + rig.admin.find("inventory@connect").record
    )
    assert "never writes" in shown and "ConnectException" in shown and "PRIVATE" not in shown
    assert connect.writes == []
    assert "needs mode" in rig.cli("check", rig.file, expect=1).stderr
    assert "not run by our workers" in rig.cli("pause", "inventory@connect", expect=2).stderr
    rig.file.write_text(rig.file.read_text().replace("${DB_PASSWORD}", "PRIVATE"))
    assert "written out in database.password" in rig.cli("apply", rig.file, expect=None).stderr


def test_each_command_goes_one_way(rig, connect):
    declare(rig, connect.url, mode="manage")
    rig.start_workers(2)
    connect.faults = [409, 409]
    assert "done" in run(rig, "apply") and "no-op" in run(rig, "apply")
    assert (connect.config["database.password"], connect.config["route"]) == ("PRIVATE", "${topic}")
    connect.faults = ["silent"]
    run(rig, "pause")
    assert eventually(lambda: connect.state == "PAUSED")
    connect.faults = [409] * 3
    assert "failed" in run(rig, "resume", expect=1)
    run(rig, "resume")
    connect.faults, connect.writes = ["silent"], []
    assert "may have done it" in run(rig, "restart", expect=1)

    fingerprint = run(rig, "delete", expect=1).split()[2]
    assert "not sent again" in run(rig, "delete", expect=1)
    connect.config = connect.config | {"tasks.max": "9"}
    assert "no longer do what was shown" in run(
        rig, "approve", fingerprint, "--by", "Ada", expect=1
    )
    rig.kill(rig.partition(SHARD).owner)
    fingerprint = run(rig, "delete", expect=1).split()[2]
    run(rig, "approve", fingerprint, "--by", "Ada")
    assert (connect.writes, connect.config) == (["restart", "delete"], None)
    journal = rig.json("connectors", "journal", "inventory")["journal"]
    assert [each["outcome"] for each in journal[:8]] == ["queued", "sending"] * 3 + ["sent", "done"]
    assert "Approved by Ada." in str(journal) and "PRIVATE" not in str(journal)


def test_automatic_restarts_stop_at_their_bound_and_with_a_lost_journal(make_rig, connect):
    rig = make_rig(redis=Redis())
    declare(
        rig,
        connect.url,
        mode="manage",
        config={},
        restart_failed_tasks=True,
        max_restarts_per_hour=1,
        cooldown_seconds=2,
    )
    connect.config, connect.tasks = {"name": "inventory"}, ["FAILED"]
    rig.start_worker("--config", rig.file)
    status(rig, "journal_short")
    run(rig, "approve", "--automation", "--by", "Ada")
    rig.redis.command("SAVE")
    eventually(lambda: connect.tasks == ["RUNNING"])
    connect.tasks = ["FAILED"]
    status(rig, "restarts_spent")
    assert record(rig).journal[-1].automatic
    rig.redis.restart(crash=True)
    status(rig, "journal_short")
    rig.redis.command("FLUSHALL")
    eventually(lambda: rig.admin.find("inventory@connect"))
    assert "connector_failed" in str(status(rig, "journal_short"))
    assert "would-change" in run(rig, "plan", "restart") and connect.writes == ["restart"]


def test_a_journal_that_has_dropped_part_of_the_last_hour_stops_automation():
    spec, kept = ConnectorSpec(url="", mode="manage", restart_failed_tasks=True), ConnectorRecord()
    for _ in range(commands.JOURNAL_LENGTH):
        commands.approve_automation(kept, "Ada", 10_000)
    kept.write(kept.journal[-1])
    commands.advance(
        spec, kept, Seen(at=10_001, state="RUNNING", tasks=[Task(id=0, state="FAILED")]), 10_001
    )
    assert kept.command is None and len(kept.journal) == commands.JOURNAL_LENGTH
    commands.advance(spec, kept, kept.seen.model_copy(update={"at": 14_000}), 14_000)
    assert kept.command.automatic


@pytest.mark.skipif("KAFKA_CONNECT_URL" not in os.environ, reason="needs KAFKA_CONNECT_URL")
def test_with_real_kafka_connect(rig):
    """With a connector that every distribution has, and that is told to send nothing."""
    config = {
        "connector.class": "org.apache.kafka.connect.mirror.MirrorHeartbeatConnector",
        "source.cluster.alias": "a",
        "target.cluster.alias": "b",
        "emit.heartbeats.enabled": False,
    }
    declare(
        rig,
        os.environ["KAFKA_CONNECT_URL"],
        mode="manage",
        name=f"pumphouse-{secrets.token_hex(4)}",
        config=config,
        cooldown_seconds=5,
    )
    rig.start_workers()
    for verb in ("apply", "pause", "resume", "restart"):
        assert "done" in run(rig, verb)
    assert "done" in run(rig, "approve", run(rig, "delete", expect=1).split()[2], "--by", "test")
