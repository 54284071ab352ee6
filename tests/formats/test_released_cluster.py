"""A cluster that commit c2c787d left behind opens whole.

`v1/cluster/` has its Redis keys, a Redis Streams sink and a PostgreSQL sink. Each of three sinks
has a schema change and an order. `replica` has a dead letter too, and was paused before the last
insert.
"""

import base64
import json
from contextlib import closing
from pathlib import Path

import pytest
import redis

from pumphouse import Batch, Blocked, Cluster, Token
from pumphouse.formats import checkpoint_codec
from pumphouse.specs import SinkSpec
from pumphouse_ops.local.servers import Redis
from pumphouse_ops.operations import records
from pumphouse_workers.protocols import ConnectorContext
from pumphouse_workers.sinks.postgres.sink import PostgresSink
from tests.functions.conftest import Bench

FOLDER = Path(__file__).parent / "v1" / "cluster"
PIPELINE_ID = "d5c047938f159406"
BEFORE_THE_INSERT = "0000000100000000019260b0000000000000"
AFTER_THE_INSERT = "000000010000000001926170000000000000"


def restore(server, name):
    with closing(redis.Redis.from_url(server.url)) as client:
        for line in (FOLDER / name).read_text().splitlines():
            words = json.loads(line)
            client.execute_command(
                *(
                    base64.b64decode(each["base64"]) if isinstance(each, dict) else each
                    for each in words
                )
            )


@pytest.fixture
def rig(make_rig, streams, receiver, monkeypatch):
    rig = make_rig(redis=Redis())
    restore(rig.redis, "redis.jsonl")
    restore(streams, "stream.jsonl")
    rig.sink.psql((FOLDER / "sink.sql").read_text())
    urls = {"SOURCE": rig.source, "SINK": rig.sink, "STREAM": streams, "HOOK": receiver}
    for name, each in urls.items():
        monkeypatch.setenv(f"{name}_URL", each.url)
    rig.cluster.close()
    rig.cluster = Cluster(rig.redis.url, "released")
    rig.admin, rig.environment["PUMPHOUSE_NAMESPACE"] = rig.cluster.admin, "released"
    return rig


def assert_has_the_table_and_the_order(checkpoint):
    state = checkpoint.tables["public.items"]
    assert (state.status, state.copy, state.version) == ("followed", None, 1)
    assert list(state.table.column_types) == ["id", "n", "note"]
    assert [(each.kind, each.tables) for each in checkpoint.commands] == [
        ("backfill", ("public.items",))
    ]


def test_its_status_outbox_history_and_dead_letter_open(rig):
    pipeline = rig.admin.find("shop")
    assert pipeline.id == PIPELINE_ID
    assert pipeline.spec.sinks["replica"].on_error == "dead_letter"
    assert {each.sink: each.checkpoint for each in pipeline.partitions if each.sink} == {
        "replica": BEFORE_THE_INSERT,
        "stream": AFTER_THE_INSERT,
        "hook": AFTER_THE_INSERT,
    }
    assert rig.partition("shop/delivery/replica").state == "paused"
    assert "backfill of items" in rig.cli("history", "shop", COLUMNS="200").stdout

    outbox = rig.cluster.topology.home.scripts.keys.pipeline("shop", "outbox")
    ((_, entry),) = rig.redis.command("XRANGE", outbox, "-", "+")
    (change,) = Batch.decode(entry[b"batch"]).changes()
    assert change[4] == b"\xfe3\xfe3\xfein the outbox"

    for sink in ("replica", "stream", "hook"):
        with records.of(rig.cluster, pipeline, sink) as kept:
            history = [str(each.change) for each in kept.schema_log()]
        assert history == ["add_column public.items.note (text)"]

    (shown,) = rig.json("dead-letters", "show", "shop", "cff29b449466")["dead_letters"]
    assert shown["change"]["after"] == {"id": 2, "n": -2, "note": "refused"}


def test_each_sinks_checkpoint_opens(rig, streams):
    token = Token(1, 9, "new")
    ownership = ConnectorContext(
        "shop", PIPELINE_ID, "replica", token, lambda: None, None, None, None
    )
    with closing(PostgresSink(SinkSpec(url=rig.sink.url), rig.sink.url, ownership)) as sink:
        checkpoint = sink.start()
    assert checkpoint.position == BEFORE_THE_INSERT
    assert_has_the_table_and_the_order(checkpoint)

    for server, key in (
        (streams, f"pumphouse-sink:{PIPELINE_ID}:stream"),
        (rig.redis, "released:v1:home:{shop}:books:delivery/hook"),
    ):
        fields = checkpoint_codec.decoded(server.command("HGETALL", key))
        assert checkpoint_codec.checkpoint(fields).position == AFTER_THE_INSERT
        assert_has_the_table_and_the_order(checkpoint_codec.checkpoint(fields))
        with pytest.raises(Blocked, match="the key 'later:'"):
            checkpoint_codec.checkpoint(fields | {"later:1": "{}"})
        with pytest.raises(Blocked, match="format version 99"):
            checkpoint_codec.checkpoint(fields | {"format": "99"})


def test_its_pending_call_runs(rig):
    bench = Bench(rig, None)
    assert bench.caller("charge").look("finished").result == '{"charged":42}'
    bench.start_worker()
    assert bench.caller("charge").result("pending", 60) == '{"charged":8}'
    assert bench.journal() == [["charge", "pending"]]
