from contextlib import contextmanager

import pytest

from tests.sources.conformance import SourceConformance


class Origin:
    options = {}

    def __init__(self, database):
        self._database, self.url = database, database.url
        database.run(
            "create table items (id int primary key, n int, secret text); create table other "
            "(id int)"
        )
        database.run("alter table items alter secret set storage external")

    def write(self, changes):
        with self._database.connect() as connection:
            for key, n in changes.items():
                if n is None:
                    connection.execute("delete from items where id = %s", [key])
                else:
                    connection.execute(
                        "insert into items values (%s, %s) on conflict (id) do update set n "
                        "= excluded.n",
                        [key, n],
                    )

    def fill(self, ids, size):
        self._database.run(
            "insert into items select unnest(%s::int[]), 0, repeat('x', %s)", list(ids), size
        )

    def rows(self):
        return self.copied(self._database)

    def copied(self, sink):
        return dict(sink.run("select id, n from items"))

    def stir(self):
        self._database.run("insert into other values (1)")

    def lose_log(self, read_on):
        self._database.run(
            "select pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) from "
            "pg_replication_slots where database = current_database()"
        )

    @contextmanager
    def unready(self):
        self._database.run("alter table items replica identity nothing")
        yield self.url, self._database.psql


class TestPostgres(SourceConformance):
    @pytest.fixture
    def origin(self, rig):
        return Origin(rig.source)
