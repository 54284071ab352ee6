"""The files in `v1/` were written by commit c2c787d. Never write them again: add new ones."""

import json
import re
from pathlib import Path

import msgpack
import pytest

from pumphouse import Blocked
from pumphouse.changes import Batch
from pumphouse.coordination.outbox import REPORT
from pumphouse.formats import JsonCodec, stored
from pumphouse.functions.calls import Call
from pumphouse.progress import COMMAND, TABLE_STATE
from pumphouse.tables import decode_table
from pumphouse.upstream_offsets import UPSTREAM_OFFSETS
from pumphouse_workers.dead_letters.store import DeadLetter
from pumphouse_workers.events.event import Event
from pumphouse_workers.sinks.clickhouse import checkpoint_store, targets
from pumphouse_workers.sources.oracle import server as oracle
from pumphouse_workers.sources.postgres.publication import RECORD
from pumphouse_workers.sources.sqlserver import progress as sqlserver
from tests.formats.values import SERVICE_SPECS, VALUES

FOLDER = Path(__file__).parent / "v1"


def json_codec(codec):
    return codec.dump_json, codec.validate_json


def of_format(example, stored_format):
    return json_codec(JsonCodec(type(VALUES[example]), stored_format))


#: The writer and the reader of each format, by the start of its files' names.
CODECS = {
    "pipeline": of_format("pipeline.full.json", stored.PIPELINE_SPEC),
    "table": (lambda table: table.encoded, decode_table),
    "batch": (Batch.encode, Batch.decode),
    "table-state": json_codec(TABLE_STATE),
    "order": json_codec(COMMAND),
    "schema-change": of_format("schema-change.full.json", stored.SCHEMA_CHANGE),
    "logged-change": of_format("logged-change.full.json", stored.LOGGED_CHANGE),
    "sink-report": json_codec(REPORT),
    "owner-status": of_format("owner-status.full.json", stored.OWNER_STATUS),
    "dead-letter": (DeadLetter.encode, DeadLetter.decode),
    "event": (Event.pack, Event.unpack),
    "call": (Call.encode, Call.decode),
    "queue": of_format("queue.full.json", stored.QUEUE),
    "runtime-record": of_format("runtime-record.full.json", stored.RUNTIME_RECORD),
    "connector-record": of_format("connector-record.full.json", stored.CONNECTOR_RECORD),
    "publication": json_codec(RECORD),
    "clickhouse-head": json_codec(checkpoint_store.HEAD),
    "clickhouse-state": json_codec(checkpoint_store.STATE),
    "clickhouse-owner": (targets.OWNER.dump_json, lambda text: targets.owner_in(text.decode())),
    "debezium-resume": json_codec(UPSTREAM_OFFSETS),
    "sqlserver-resume": json_codec(sqlserver.RESUME),
    "oracle-resume": json_codec(oracle.RESUME),
}


def codec_of(name):
    return CODECS[name.partition(".")[0]]


@pytest.mark.parametrize("name", VALUES)
def test_released_bytes_load_to_the_same_value(name):
    _, read = codec_of(name)
    assert read((FOLDER / name).read_bytes()) == VALUES[name]


@pytest.mark.parametrize("name", VALUES)
def test_a_value_that_uses_nothing_new_is_written_as_it_was_released(name):
    write, _ = codec_of(name)
    written = write(VALUES[name])
    assert (written.encode() if isinstance(written, str) else written) == (
        FOLDER / name
    ).read_bytes()


def parsed(name):
    data = (FOLDER / name).read_bytes()
    return json.loads(data) if name.endswith(".json") else msgpack.unpackb(data)


def refusal(name, fields):
    _, read = codec_of(name)
    with pytest.raises(Blocked) as refused:
        read(
            json.dumps(fields, separators=(",", ":")).encode()
            if name.endswith(".json")
            else msgpack.packb(fields)
        )
    assert refused.value.code == "unknown_format"
    return str(refused.value)


def test_every_file_has_its_value():
    assert {each.name for each in FOLDER.glob("*.*")} == {*VALUES, *SERVICE_SPECS}


@pytest.mark.parametrize("name", VALUES)
def test_an_unknown_key_is_refused_by_name(name):
    fields = parsed(name)
    if isinstance(fields, list):
        assert "a layout of" in refusal(name, [*fields, *"several more"])
    else:
        assert re.search(r"the key '(\w+\.)?later'", refusal(name, fields | {"later": 1}))


@pytest.mark.parametrize("name", VALUES)
def test_a_newer_version_is_refused_by_name(name):
    fields = parsed(name)
    if isinstance(fields, list):
        fields[: isinstance(fields[0], int)] = [99]
    else:
        fields["pumphouse" if "pumphouse" in fields else "format"] = 99
    assert "format version 99" in refusal(name, fields)


def test_what_is_unknown_deep_inside_a_value_is_refused_too():
    name = "table-state.full.json"
    fields = parsed(name)
    assert "'purge' at 'existing_rows'" in refusal(name, fields | {"existing_rows": "purge"})
    fields["table"]["columns"][1]["later"] = 1
    assert "the key 'table.columns.1.later'" in refusal(name, fields)

    name = "batch.chunk-full.msgpack"
    fields = parsed(name)
    fields["chunk"]["later"] = 1
    assert "the key 'later'" in refusal(name, fields)

    assert "the kind 'later'" in refusal("order.lost.json", {"id": "1", "kind": "later"})


@pytest.mark.parametrize(("name", "spec"), SERVICE_SPECS.items())
def test_the_released_settings_of_runtimes_and_connectors_load(name, spec):
    assert type(spec).model_validate_json((FOLDER / name).read_bytes()) == spec
