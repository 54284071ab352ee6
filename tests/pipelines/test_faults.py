"""Servers restart, slots move, and targets are tampered with."""

import pytest

from pumphouse_ops.local import bank
from pumphouse_ops.local.servers import Postgres
from tests.support.auditor import Auditor
from tests.support.rig import SERVER_SETTINGS, eventually

DELIVERY = "shop/delivery/replica"
ITEMS = "create table items (id int primary key, v text); insert into items values (1, 'a')"
SLOT = "from pg_replication_slots where database = current_database()"


@pytest.mark.parametrize("role", ["source", "sink"])
def test_a_server_that_restarts_is_resumed_without_a_person(make_rig, role):
    server = Postgres(SERVER_SETTINGS)
    rig = make_rig(**{role: server})
    bank.create(rig.source.url, 100)
    rig.start(workers=2)
    with bank.TransferWriter(rig.source.url, 100, 200) as writer, Auditor(rig.sink.url) as auditor:
        for crash in (False, True):
            auditor.until_it_has(writer)
            server.stop(crash)
            rig.until_state("shop/capture" if role == "source" else DELIVERY, "retrying")
            server.start()
        auditor.until_it_has(writer)
    rig.assert_copied()


def test_a_stopped_sink_holds_the_log_but_not_the_shutdown_of_the_source(make_rig):
    rig = make_rig(source=Postgres(SERVER_SETTINGS))
    rig.source.run(ITEMS)
    rig.start(outbox_mib=1)
    rig.cli("pause", "shop", "--sink", "replica")
    rig.source.run("insert into items select n, repeat('x', 500) from generate_series(2, 50000) n")
    eventually(lambda: rig.partition().retained_bytes > 20e6)
    assert rig.partition().retained_for == "replica"
    assert rig.partition(DELIVERY).lag_seconds > 0
    rig.source.server.restart()
    rig.cli("resume", "shop")
    rig.assert_copied()


def test_an_idle_pipeline_releases_the_log(rig):
    rig.source.run(ITEMS + "; create table other (n int)")
    rig.start(tables=["items"])
    rig.source.run("insert into other select generate_series(1, 10000)")
    end = rig.source.value("select pg_current_wal_lsn()")
    eventually(lambda: rig.source.value(f"select confirmed_flush_lsn >= %s {SLOT}", end))


def test_the_slot_stays_behind_the_slowest_sink(rig):
    slow = rig.database(rig.sink.server)
    rig.source.run(ITEMS)
    rig.start(sinks={"replica": rig.sink.url, "slow": slow.url})
    rig.cli("pause", "shop", "--sink", "slow")
    before = rig.source.value("select pg_current_wal_lsn()")
    rig.source.run("insert into items values (2, 'b')")
    eventually(lambda: rig.sink.value("select count(*) from items") == 2)
    # A `wait` makes capture poll, and so acknowledge what it may.
    assert "paused" in rig.cli("wait", "shop", "--timeout", "1", expect=1).stderr
    assert rig.source.value(f"select confirmed_flush_lsn <= %s {SLOT}", before)
    rig.cli("resume", "shop")
    rig.assert_copied(slow)


@pytest.mark.parametrize(
    "mishap",
    [
        "select pg_replication_slot_advance('{slot}', pg_current_wal_lsn())",
        "select pg_drop_replication_slot('{slot}')",
        "select pg_drop_replication_slot('{slot}'),"
        " pg_create_logical_replication_slot('{slot}', 'pgoutput')",
        "drop publication {slot}",
    ],
    ids=["advanced", "dropped", "made again", "no publication"],
)
def test_a_slot_that_has_moved_past_a_sink_blocks_and_the_remedy_works(rig, mishap):
    rig.source.run(ITEMS)
    rig.start()
    rig.stop_workers()
    eventually(lambda: not rig.source.value(f"select active {SLOT}"))
    rig.source.run("insert into items values (2, 'lost'); delete from items where id = 1")
    rig.source.run(mishap.format(slot=rig.source.value(f"select slot_name {SLOT}")))
    rig.source.run("insert into items values (3, 'after the gap')")
    rig.start_worker()

    assert "pumphouse backfill shop" in rig.cli("wait", "shop", expect=1).stderr
    assert "gap" in [each["error_code"] for each in rig.json("status")["partitions"]]
    assert rig.sink.run("select id from items") == [(1,)]

    rig.cli("backfill", "shop")
    rig.assert_copied()


def test_a_checkpoint_beyond_the_end_of_the_log_blocks(rig):
    rig.source.run(ITEMS)
    rig.start()
    rig.stop_workers()
    rig.sink.run(
        "update pumphouse.checkpoints set position = overlay(position placing '7' from 10)"
    )
    rig.start_worker()
    assert "ahead of the source" in rig.cli("wait", "shop", expect=1).stderr
    rig.source.run("insert into items values (2, 'b')")
    assert "end of its log" in rig.cli("backfill", "shop").stdout
    rig.assert_copied()


def test_one_partition_in_trouble_does_not_stop_another_and_shows_no_values(rig):
    healthy = rig.database(rig.sink.server)
    rig.source.run(ITEMS)
    rig.start(sinks={"replica": rig.sink.url, "healthy": healthy.url})
    rig.sink.run("alter table items add constraint short check (length(v) < 5)")
    rig.source.run("insert into items values (2, 'top-secret')")

    blocked = rig.until_state(DELIVERY, "blocked")
    assert "public.items" in blocked.error
    assert "short" in blocked.error
    rig.source.run("insert into items values (3, 'c')")
    eventually(lambda: healthy.value("select count(*) from items") == 3)
    shown = rig.logs() + rig.cli("status").stdout
    assert "top-secret" not in shown
    assert rig.sink.server.password not in shown

    rig.sink.run("alter table items drop constraint short")
    rig.cli("retry", "shop")
    rig.assert_copied()


def test_a_delivery_that_waits_on_a_lock_keeps_its_lease_and_is_not_running(rig):
    rig.source.run(ITEMS)
    rig.start()
    epoch = rig.partition(DELIVERY).epoch
    with rig.sink.connect() as holder:
        holder.execute("lock table items")
        rig.source.run("insert into items values (2, 'b')")
        assert rig.until_state(DELIVERY, "retrying").epoch == epoch
    rig.assert_copied()


def test_a_table_that_is_dropped_at_the_sink_is_copied_again(rig):
    rig.source.run(ITEMS)
    rig.start()
    for change in ("select", "insert into items values (2, 'b')"):
        rig.sink.run("drop table items")
        rig.source.run(change)
        rig.assert_copied()
    # Also when the delivery has not looked at the table since it started.
    rig.admin.revoke(DELIVERY, rig.partition(DELIVERY).epoch, "a test")
    rig.wait()
    rig.sink.run("drop table items")
    rig.source.run("insert into items values (3, 'c')")
    rig.assert_copied()


def test_a_sink_that_lacks_a_row_to_patch_is_copied_again(rig):
    rig.source.run(
        "create table doc (id int primary key, n int, body text);"
        "alter table doc alter body set storage external;"
        "insert into doc values (1, 0, repeat('a', 9000))"
    )
    rig.start()
    rig.sink.run("delete from doc")
    rig.source.run("update doc set n = 1")
    rig.assert_copied()
