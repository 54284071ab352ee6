"""Logs of MySQL's newer kinds, and of Amazon RDS as far as a local server can imitate it."""

from contextlib import closing

import pytest

from pumphouse_ops.local.mysql import MariaDb
from tests.sources.conformance import CAPTURE, apply, kill_owner, start
from tests.sources.mysql_origin import Origin
from tests.sources.test_mysql import new_server
from tests.support.rig import eventually

pytestmark = pytest.mark.xdist_group("mysql")


@pytest.fixture(scope="module")
def mysql():
    """Of its own, since a tagged GTID stays for good."""
    with new_server("mysql") as server:
        yield server


@pytest.fixture
def origin(mysql):
    origin = Origin(mysql)
    with closing(origin.connection):
        yield origin


def test_compressed_transactions_are_read_a_batch_at_a_time(rig, origin):
    start(rig, origin, outbox_mib=2)
    origin.run("set binlog_transaction_compression = ON")
    with rig.capture_behind():
        origin.write({-1: 1, -2: 2})
        origin.fill(range(2000), 4000)
        origin.write({-1: None, 7: 7})
    rig.wait()
    assert "Transaction_payload" in str(origin.run("show binlog events"))
    assert origin.copied(rig.sink) == origin.rows()
    assert rig.admin.find("shop").totals.rows_copied == 0


def test_tagged_gtids_are_followed_through_a_takeover(rig, origin):
    origin.run("set gtid_next = 'automatic:before'")
    origin.write({1: 1})
    start(rig, origin, workers=2)
    ((uuid,),) = origin.run("select @@server_uuid")
    for key, gtid in enumerate(["automatic", f"{uuid}:far:{2**60}", "automatic:Zone_2"], 2):
        origin.run(f"set gtid_next = '{gtid}'")
        origin.write({key: key})
    rig.wait()
    kill_owner(rig, CAPTURE)
    origin.write({1: None})
    rig.wait()
    assert origin.copied(rig.sink) == {2: 2, 3: 3, 4: 4}
    assert rig.admin.find("shop").totals.rows_copied == 1


def test_rds_must_keep_its_log(rig):
    program = new_server("mariadb").program
    with MariaDb(program, "--log-bin=mysql-bin-changelog") as server:
        origin = Origin(server)
        origin.run(
            "create table mysql.settings as select 'binlog retention hours' name, 0 + null value;"
            "create procedure mysql.rds_show_configuration() select *, '' from mysql.settings;"
            "create procedure mysql.rds_set_configuration(n text, v int)"
            " update mysql.settings set value = v where name = n"
        )
        assert "RDS drops" in apply(rig, origin, expect=1).stderr
        origin.run(rig.cli("check", rig.file, "--sql", expect=1).stdout)
        start(rig, origin)
        eventually(
            lambda: (
                rig.admin.find("shop").owner_statuses[CAPTURE].retention_window_seconds == 604_800
            )
        )
