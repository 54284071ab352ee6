"""The source's triggers and foreign keys have done their work, and must not do it again."""

import secrets
from contextlib import closing, nullcontext

import pytest

from pumphouse import PumphouseError
from pumphouse.progress import CheckpointDelta
from pumphouse_workers.sinks.postgres.triggers import statement_to_switch_off
from tests.support.pgbouncer import PgBouncer
from tests.support.samples import ITEMS, at
from tests.support.table_sinks import connector, context

TABLES = """
create table account (id int primary key, balance int);
create table entry (id int primary key, account int, amount int);
"""
TRIGGER = """
create function post() returns trigger language plpgsql as $$ begin
  update public.account set balance = balance + new.amount where id = new.account; return new;
end $$;
create trigger post after insert on entry for each row execute function post();
"""
FOREIGN_KEY = "alter table entry add constraint posted_to foreign key (account) references account"


@pytest.fixture
def user(rig):
    """No superuser, but the owner of the sink's tables."""
    name = f"role_{secrets.token_hex(4)}"
    rig.source.run(f"{TABLES} {TRIGGER} insert into account values (1, 0)")
    rig.sink.run(
        f"create role {name} login password 'pw';"
        f"alter database {rig.sink.name} owner to {name}; grant all on schema public to {name};"
        f"set role {name}; {TABLES}"
    )
    return name


def url_of(rig, user):
    return rig.sink.url.replace(f"postgres:{rig.sink.server.password}", f"{user}:pw")


@pytest.mark.parametrize(
    ("made", "said"),
    [
        (TRIGGER, "trigger post on public.entry"),
        (FOREIGN_KEY, "foreign key posted_to on public.account"),
        ("create rule skip as on delete to entry do instead nothing", "rule skip on public.entry"),
        (
            "drop table entry; create table entry (id int primary key, account int, amount int)"
            " partition by hash (id); grant all on entry to public;"
            "create table part partition of entry for values with (modulus 1, remainder 0);"
            + TRIGGER.replace("on entry", "on part"),
            "trigger post on public.part",
        ),
    ],
    ids=["trigger", "foreign key", "rule", "partition"],
)
def test_check_refuses_what_would_fire_and_its_script_stops_that(rig, user, made, said):
    rig.sink.run(made)
    file = rig.write(shop=rig.pipeline(sinks={"replica": url_of(rig, user)}))
    assert said in rig.cli("check", file, expect=1).stderr
    rig.sink.psql(rig.cli("check", file, "--sql", expect=1).stdout)
    assert rig.json("check", file)["ok"]


def test_the_fix_for_version_14_keeps_triggers_from_firing(rig, user):
    rig.sink.run(TRIGGER)
    rig.sink.run(statement_to_switch_off(140010, user, rig.sink.name))
    rig.start(sinks={"replica": url_of(rig, user)})
    rig.source.run("insert into entry values (1, 1, 100)")
    rig.assert_copied()


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
def test_a_trigger_that_is_added_later_blocks_before_its_work_is_committed(rig, user, pooled):
    with PgBouncer(rig.sink.server, {user: "pw"}) if pooled else nullcontext() as pool:
        url = pool.pooled(url_of(rig, user)) if pool else url_of(rig, user)
        rig.start(sinks={"replica": url})
        rig.sink.run(TRIGGER)
        rig.source.run("insert into entry values (1, 1, 100)")
        with pytest.raises(PumphouseError, match="trigger post") as blocked:
            rig.wait()
        assert rig.sink.run("select balance from account") == [(0,)]
        assert "trigger post" in rig.cli("check", rig.file, expect=1).stderr

        rig.sink.run(str(blocked.value)[str(blocked.value).index("GRANT") :])
        rig.cli("retry", "shop", expect=None)
        rig.assert_copied()
        rig.stop_workers()


@pytest.mark.parametrize("on_error", ["block", "dead_letter"])
def test_a_row_that_a_later_foreign_key_refuses_is_no_bad_row(rig, user, on_error):
    rig.start(sinks={"replica": {"url": url_of(rig, user), "on_error": on_error}})
    rig.sink.run(FOREIGN_KEY)
    rig.source.run("insert into entry values (1, 2, 100)")
    with pytest.raises(PumphouseError, match=r"foreign key posted_to.*GRANT SET"):
        rig.wait()
    assert rig.sink.run("select from pumphouse.dead_letters") == []


def test_a_trigger_that_is_enabled_always_was_asked_for(rig, user):
    rig.sink.run(f"{TRIGGER} alter table entry enable always trigger post")
    rig.start(sinks={"replica": url_of(rig, user)})
    rig.sink.run("insert into account values (2, 0)")
    rig.source.run("insert into entry values (1, 2, 100)")
    rig.wait()
    assert rig.sink.value("select balance from account where id = 2") == 100


def test_clearing_a_column_commits_nothing_that_a_trigger_did(rig, user):
    rig.sink.run(
        f"set role {user}; create table items (id int primary key, n text, body text);"
        "create trigger quiet before update on items"
        " for each row execute function suppress_redundant_updates_trigger()"
    )
    with closing(connector(url_of(rig, user)).open(context())) as sink:
        sink.start()
        sink.clear_columns(ITEMS, ["secret"])
        with pytest.raises(PumphouseError, match="trigger quiet"):
            sink.commit(at(1), CheckpointDelta())
