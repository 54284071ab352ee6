import hmac
import threading
from contextlib import contextmanager
from itertools import pairwise

import pytest

from pumphouse_ops.local.servers import Redis

KEY = "0123456789abcdef"
PERSON = """
create table person (id int primary key, name text, ssn text default 'SECRET-default', age int,
                     last4 text generated always as (right(ssn, 4)) stored);
alter table person alter ssn set storage external, replica identity full;
insert into person values (1, 'ann', 'SECRET-1' || repeat('x', 3000), 30);
"""


def hashed(text, key=KEY):
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest()


@contextmanager
def overheard(redis):
    """Every command that Redis is sent."""
    heard = []
    with redis.client() as client, client.monitor() as monitor:

        def listen():
            while b"the end" not in (line := monitor.connection.read_response(timeout=120)):
                heard.append(line)

        thread = threading.Thread(target=listen, daemon=True)
        thread.start()
        yield heard
        redis.command("ECHO", "the end")
        thread.join()


def test_an_excluded_column_never_reaches_redis_or_a_sink_under_any_name(make_rig, receiver):
    rig = make_rig(redis=Redis())
    rig.source.psql(PERSON)
    options = {
        "exclude": ["Person.SSN"],
        "sinks": {"replica": rig.sink.url, "hook": {"url": receiver.url}},
    }
    with overheard(rig.redis) as heard:
        rig.apply(**options)
        rig.source.run("alter table person rename ssn to tax_id; update person set age = 31")
        rig.start_worker()
        rig.wait()
        with rig.capture_behind():
            rig.source.run("insert into person values (2, 'bob', 'SECRET-2', 40)")
            rig.source.run("alter table person rename tax_id to x; alter table person drop age")
            rig.source.run("insert into person values (3, 'cy', 'SECRET-3')")
        rig.wait()
        rig.redis.command("FLUSHALL")
        rig.source.run("alter table person rename to people; update people set x = 'SECRET-4'")
        rig.apply(**options)
        rig.wait()
        assert rig.json("verify", "shop")["equal"]
    assert any(b"bob" in line for line in heard)
    assert not [line for line in heard if b"SECRET" in line]
    assert not [each for each in receiver.requests if b"SECRET" in each.body]
    assert rig.sink.run("select * from people order by id") == [(1, "ann"), (2, "bob"), (3, "cy")]


def test_a_column_that_is_let_in_again_is_copied(rig):
    rig.source.psql(PERSON)
    rig.start(exclude=["*.*.ssn"])
    rig.apply("--yes")
    rig.assert_copied()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"exclude": ["person.snn"]}, "Did you mean public.person.ssn?"),
        ({"exclude": ["person.id"]}, "names the key"),
        ({"mask": {"person.nmae": {"constant": ""}}}, "Did you mean public.person.name?"),
        ({"mask": {"person.id": {"constant": ""}}}, "the same id"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(rig, options, said):
    rig.source.psql(PERSON)
    sink = {"url": rig.sink.url, "mask": options.get("mask", {})}
    assert (
        said in rig.apply(exclude=options.get("exclude"), sinks={"replica": sink}, expect=1).stderr
    )


def test_a_mask_is_one_sinks_and_follows_a_rename(rig, receiver):
    rig.source.psql(PERSON)
    rig.environment["MASK_KEY"] = KEY
    mask = {
        "mask": {"person.ssn": "hash", "person.age": {"constant": "?"}},
        "mask_key": "${MASK_KEY}",
    }
    whole = rig.database(rig.sink.server)
    rig.start(
        sinks={
            "masked": {"url": rig.sink.url} | mask,
            "hook": {"url": receiver.url} | mask,
            "whole": whole.url,
        }
    )
    rig.source.run(
        "alter table person rename ssn to tax_id; insert into person values (2, 'bob', "
        "'SECRET-2', null)"
    )
    rig.assert_copied(whole)
    first = hashed("SECRET-1" + "x" * 3000)
    assert rig.sink.run("select * from person order by id") == [
        (1, "ann", first, "?"),
        (2, "bob", hashed("SECRET-2"), None),
    ]
    assert receiver.changes[-1]["after"]["tax_id"] == hashed("SECRET-2")
    assert not [each for each in receiver.requests if b"SECRET" in each.body]
    assert "SECRET" not in str(rig.sink.run("select state from pumphouse.tables"))
    assert rig.json("verify", "shop")["equal"]


def test_a_new_mask_or_key_replaces_what_the_sink_had(rig):
    rig.source.run(
        "create table t (email text primary key, n int); insert into t values ('a@x', 1)"
    )
    rig.start()
    for key in (KEY, KEY[::-1]):
        done = rig.apply(
            sinks={"replica": {"url": rig.sink.url, "mask": {"t.email": "hash"}, "mask_key": key}}
        )
        assert key not in done.stdout
        rig.source.run("update t set n = n + 1")
        rig.wait()
        assert rig.sink.run("select email from t") == [(hashed("a@x", key),)]
    assert "its key is masked" in rig.cli("verify", "shop", expect=1).stdout


def test_a_new_exclusion_also_holds_for_what_waits_in_redis(rig, receiver):
    rig.source.psql(PERSON.replace("'SECRET-1' || repeat('x', 3000)", "null"))
    sinks = {"hook": {"url": receiver.url}}
    rig.start(sinks=sinks)
    receiver.answer = lambda request: (413 if b"SECRET" in request.body else 200, {})
    rig.source.run("insert into person values (2, 'bob', 'SECRET-2')")
    rig.until_state("shop/delivery/hook", "blocked")
    rig.apply(sinks=sinks, exclude=["person.ssn"])
    rig.wait()
    assert receiver.changes[-1]["after"] == {"id": 2, "name": "bob", "age": None}


def test_the_cursor_of_a_masked_key_is_not_stored_in_the_sink(rig, warehouse):
    rig.source.run("create table t (email text primary key)")
    rig.source.run("insert into t select 'SECRET' || generate_series(1, 30000)")
    rig.start(sinks={"w": {"url": warehouse.url, "mask": {"t.email": "hash"}, "mask_key": KEY}})
    assert warehouse.rows("select count() from $db.t_current") == [(30000,)]
    assert warehouse.rows("select 1 from $db._pumphouse_books where value like '%SECRET%'") == []


def test_a_column_that_takes_a_dropped_ones_name_does_not_expose_it_in_a_backlog(rig, receiver):
    rig.source.run("create table people (id int primary key, secret text)")
    rig.start(exclude=["people.secret"], sinks={"hook": {"url": receiver.url}})
    with rig.capture_behind():
        rig.source.run("alter table people rename secret to note")
        rig.source.run("insert into people values (1, 'hidden')")
        rig.source.run("alter table people drop note, add note text")
        rig.source.run("insert into people values (2, 'open')")
    rig.wait()
    assert "hidden" not in str(receiver.changes) and "open" in str(receiver.changes)


def test_a_dropped_column_stays_hidden_when_the_log_is_read_again(rig, receiver):
    rig.source.run("create table people (id int primary key, other text)")
    sinks = {"replica": rig.sink.url, "hook": {"url": receiver.url}}
    rig.source.run("create table notes (id int primary key, secret text)")
    rig.start(exclude=["notes.secret"], sinks=sinks)
    rig.cli("pause", "shop", "--sink", "hook")
    rig.source.run(
        "alter table notes rename secret to body; insert into notes values (1, 'hidden')"
    )
    rig.cli("wait", "shop", "--sink", "replica")
    rig.source.run(
        "alter table notes drop body, add body text; insert into notes values (2, 'open')"
    )
    rig.cli("wait", "shop", "--sink", "replica")
    rig.apply("--yes", exclude=["notes.secret", "people.other"], sinks=sinks)
    rig.cli("resume", "shop")
    rig.wait()
    assert "hidden" not in str(receiver.changes) and "open" in str(receiver.changes)


@pytest.mark.parametrize("renames", [["note"], ["note", "remark"]])
def test_a_rule_follows_a_column_that_only_the_log_has_under_its_name(rig, receiver, renames):
    rig.source.run("create table notes (id int primary key, secret text)")
    # After a dropped column, the log's columns can be matched with the catalog's only by name.
    rig.source.run("create table people (id int primary key, old int); alter table people drop old")
    rig.start(
        exclude=["*.*.secret"], sinks={"replica": rig.sink.url, "hook": {"url": receiver.url}}
    )
    rig.cli("pause", "shop")
    rig.source.run("alter table people add secret text; insert into people values (0, 'hidden')")
    for row, (old, new) in enumerate(pairwise(["secret", *renames]), 1):
        rig.source.run(f"alter table people rename {old} to {new}")
        rig.source.run(f"insert into people values ({row}, 'hidden')")
    rig.source.run(
        "alter table people add city text; insert into people values (9, 'hidden', 'Ely')"
    )
    rig.cli("resume", "shop")
    rig.wait()
    rows = rig.sink.run("select * from people order by id")
    assert rows == [*((row, None) for row in range(len(renames) + 1)), (9, "Ely")]
    assert "hidden" not in str(receiver.changes)


def test_a_column_that_only_the_log_has_hides_no_later_one(rig):
    rig.source.run("create table notes (id int primary key, secret text)")
    rig.source.run("create table people (id int primary key, old int); alter table people drop old")
    rig.start(exclude=["*.*.secret"])
    rig.cli("pause", "shop")
    rig.source.run("alter table people add secret text; insert into people values (1, 'hidden')")
    rig.source.run("alter table people drop secret")
    rig.cli("resume", "shop")
    rig.wait()
    rig.source.run("alter table people add city text; insert into people values (2, 'Ely')")
    rig.wait()
    assert rig.sink.run("select * from people order by id") == [(1, None), (2, "Ely")]
