import json
import secrets

import pytest
from psycopg.rows import dict_row

from pumphouse.specs import SinkSpec
from pumphouse_ops.conformance.sinks import SinkConformance, Subject

ORDERED = {"in_order": True, "table_events": True}


class TestPostgres(SinkConformance):
    @pytest.fixture
    def subject(self, rig):
        def rows():
            with rig.sink.connect(row_factory=dict_row) as connection:
                return connection.execute("select * from items").fetchall()

        def drop():
            rig.sink.run("drop table items")

        return Subject(SinkSpec(url=rig.sink.url), rows=rows, exactly_once=True, drop=drop)


class TestClickHouse(SinkConformance):
    @pytest.fixture
    def subject(self, warehouse):
        return Subject(SinkSpec(url=warehouse.url), rows=lambda: warehouse.current("items"))


class TestRedis(SinkConformance):
    @pytest.fixture
    def subject(self, streams):
        def events():
            entries = streams.command("XRANGE", "public.items", "-", "+")
            return [json.loads(fields[b"value"]) for _, fields in entries]

        return Subject(SinkSpec(url=streams.url), events=events, exactly_once=True, **ORDERED)


class TestKafka(SinkConformance):
    @pytest.fixture
    def subject(self, kafka):
        topic = f"items-{secrets.token_hex(4)}"

        def events():
            return [json.loads(each.value()) for each in kafka.read(topic.__eq__) if each.value()]

        return Subject(SinkSpec(url=kafka.url, target=topic), events=events, table_events=True)


class TestWebhook(SinkConformance):
    @pytest.fixture
    def subject(self, receiver):
        return Subject(SinkSpec(url=receiver.url), events=lambda: receiver.changes, **ORDERED)


class TestWebhookWithAStore(SinkConformance):
    @pytest.fixture
    def subject(self, receiver, rig):
        spec = SinkSpec(url=receiver.url, store=rig.sink.url, batch_size=2)
        return Subject(spec, events=lambda: receiver.changes, **ORDERED)
