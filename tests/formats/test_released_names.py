"""Ids, digests and names that one release stores and the next must work out again.

Each expected value is what commit c2c787d gives.
"""

from dataclasses import replace

import pytest

from pumphouse import positions, schema
from pumphouse.coordination import keys
from pumphouse.coordination.keys import Service
from pumphouse.external import connect, runtimes
from pumphouse.external.specs import ConnectorSpec
from pumphouse.functions.calls import time_mark
from pumphouse.functions.client import Caller
from pumphouse.specs import PipelineSpec
from pumphouse_workers.drivers.postgres.connection import connect as connect_to
from pumphouse_workers.events import event
from pumphouse_workers.sinks.redis.streams import checkpoint_key
from pumphouse_workers.sources.mongodb import tokens
from pumphouse_workers.sources.mysql.gtids import MariaDbGtids, MySqlGtids
from pumphouse_workers.sources.postgres.catalog import CatalogReader
from pumphouse_workers.sources.read_only.offsets import Point
from pumphouse_workers.stores.fencing import fingerprint
from pumphouse_workers.stores.postgres.checkpoints import notes_table
from tests.formats.values import CATALOG, COLUMN, LATE, NOON, PLAIN_CATALOG, SPECS, TABLE, VALUES
from tests.support.rig import Database


def test_catalog_digests():
    assert PLAIN_CATALOG.digest == "78b446786568092e"
    assert replace(CATALOG, source_digest="").digest == "c4ecb03e502349cb"


def test_schema_change_ids_under_which_approvals_are_stored():
    former = replace(TABLE, columns=(replace(COLUMN, id=1),), key=())
    table = replace(former, columns=(replace(COLUMN, id=2),))
    ids = {each.kind: each.id for each in schema.changes_between(former, table, 3, LATE)}
    assert ids == {"drop_column": "cdcba5aa94b9", "add_column": "1c33eca11619"}


def test_event_ids():
    def first_id(relayed):
        batch = VALUES["batch.changes.msgpack"]
        tables = {number: replace(each, relayed=relayed) for number, each in batch.tables.items()}
        return next(event.of_changes("ab12", replace(batch, tables=tables))).id

    chunk = VALUES["batch.chunk-full.msgpack"].chunk
    assert first_id(relayed=True) == "ab12-00000000000002db"
    assert first_id(relayed=False) == "ab12-0000000100000000016b3748000000000001"
    assert [each.id for each in event.of_chunk("ab12", chunk, LATE)] == [
        "ab12-0000000100000000016b3800000000000000-0",
        "ab12-0000000100000000016b3800000000000000-1",
    ]
    assert (
        event.notice("ab12", "gap", TABLE, LATE).id
        == "ab12-0000000100000000016b3800000000000000-gap"
    )


def test_positions_and_clickhouse_versions():
    position = positions.with_ordinal(positions.boundary(2, 0x16B3748), 5)
    assert position == "0000000200000000016b3748000000000005"
    assert (
        hex(VALUES["clickhouse-owner.full.json"].version_of(position))
        == "0x4000000000000000000000000000000000000016b37480000000005"
    )


def test_names_and_fingerprints_at_a_sink():
    assert notes_table('public."Größe"') == "pumphouse.copy_e6cd5ac533fe2430120d3dd5"
    assert checkpoint_key("ab12", "stream") == "pumphouse-sink:ab12:stream"
    assert fingerprint(7312, "shop", ["db.example", 5432]) == ("85002553631f6f44",)


def test_redis_key_names():
    names = keys.Keys("prod", "east")
    assert [names.format, names.topology, names.groups, names.removed, names.jobs] == [
        "prod:format",
        "prod:v1:topology",
        "prod:v1:groups",
        "prod:v1:removed",
        "prod:v1:rq",
    ]
    assert [names.pipelines, names.services, names.wake_channel] == [
        "prod:v1:east:pipelines",
        "prod:v1:east:services",
        "prod:v1:east:wake",
    ]
    assert [names.presence_channel("n"), names.pipeline("shop", "outbox")] == [
        "prod:v1:east:presence:n",
        "prod:v1:east:{shop}:outbox",
    ]
    assert str(Service.of_sink("shop", "mail")) == "shop:mail"
    assert keys.own_id("app.send") == "5b0217c5cb4424d8"


@pytest.mark.parametrize(
    ("kind", "token", "position"),
    [
        (
            MariaDbGtids,
            "gtid 0-1-9,2-7-30",
            "000000010000000000000000000027bbdca8d300000000000001000000000000",
        ),
        (
            MySqlGtids,
            "gtid 3e11fa47-71ca-11e1-9e33-c80aa9429562:1-5:7-7",
            "000000010000000000000000000006815054a200000000000001000000000000",
        ),
    ],
)
def test_a_gtid_resume_token_leads_to_the_same_position(kind, token, position):
    assert kind(token).point().resume_point(1) == (position, token)


def test_a_mongodb_resume_token_leads_to_the_same_position():
    token = "8269A81E41000000022B0429296E1404"
    point = Point(tokens.offset_before({"_data": token}), token)
    assert point.resume_point(1) == (
        "000000010000000000000069a81e410000000100000000000001000000000000",
        "8269A81E41000000022B0429296E1404",
    )
    assert tokens.Resume.of(point) == tokens.Resume(last=None, has_typed_ids=True)


def test_lineage_marks_whose_change_would_copy_every_table_again(source_server):
    database = Database(source_server)
    database.run("create table t (id int primary key, n int)")
    with connect_to(database.url, "source") as connection:
        reader = CatalogReader(connection)
        (found,) = reader.describe([database.value("select 't'::regclass::oid")]).values()
        attributes = [replace(each, version=str(700 + each.number)) for each in found.attributes]
        table = replace(found, oid=16384, file=16390, attributes=attributes)
        leaves = [
            replace(table, oid=16400, links=("710",), born_attached=False),
            replace(table, oid=16401, links=("711",), born_attached=True),
        ]
        lineage = reader.entry(replace(table, leaves=leaves), 16500).lineage
    database.drop()
    assert (lineage.marks, lineage.parts, lineage.born_parts) == (
        ("61144d1ea17ba691", "c560525848c2cedb"),
        ("5b4ace80e2352413",),
        ("69935aae5ada545c",),
    )


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ("plain", [b"0750e987205f0c8c", b"95d39919689eb0bd"]),
        ("full", [b"0d37dfff1469dc13", b"22609e44cee44c9b"]),
    ],
)
def test_the_same_file_gives_the_same_partition_digests(cluster, size, expected):
    """Another digest would restart the partition at the next `apply`."""
    cluster.admin.store("shop", "ab12", PipelineSpec.model_validate(SPECS[size]))
    home = cluster.topology.home
    digests = [
        home.command("HGET", home.scripts.keys.pipeline("shop", f"lease:{role}"), "digest")[:16]
        for role in ("capture", "delivery/out")
    ]
    assert digests == expected


def test_a_calls_shard_digest_and_release_mark(cluster):
    queue = cluster.queues.declare(cluster.queues.of_function("app.send", None))
    caller = Caller(cluster.queues, queue)
    call = caller.look(caller.submit('{"b": 1.50, "a": "ü"}', "key", "entity", 10))
    assert (call.shard, call.digest) == (8, "9eff20b7990f2fd147dc235b26c543be")
    assert time_mark(1772625601.5) == "t001772625601500"


def test_a_runtimes_report_digest():
    observation = runtimes.Observation(capture="orders", outcome="idle")
    report = runtimes.Report(
        report_id="1", reporter="r", observed_at=NOON, observations=[observation]
    )
    assert report.digest == "b0505e5286e610d43c3d7798"


def test_the_fingerprint_of_a_connector_command():
    spec = ConnectorSpec(url="http://connect.example", name="orders", mode="manage")
    seen = connect.Seen(at=100, state="RUNNING", cluster_id="k1", digest="d1")
    assert connect.plan(spec, seen, "pause", 100).fingerprint == "ea2f67670fa7"
