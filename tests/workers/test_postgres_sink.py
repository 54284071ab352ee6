"""The sink's fence, driven directly so that a stale owner can be stopped at any step."""

from contextlib import ExitStack, closing

import pytest

from pumphouse import Blocked, Moved, Token, Transient
from pumphouse.fencing import FencedOut
from pumphouse.progress import CheckpointDelta
from pumphouse.specs import SinkSpec
from pumphouse_workers.protocols import ConnectorContext
from pumphouse_workers.sinks.postgres.sink import PostgresSink
from tests.support.samples import ITEMS, at, batch


@pytest.fixture
def owner(rig):
    with ExitStack() as stack:

        def owner(token, confirm=lambda: None):
            context = ConnectorContext("shop", "0123", "replica", token, confirm, None, None, None)
            return stack.enter_context(
                closing(PostgresSink(SinkSpec(url=rig.sink.url), rig.sink.url, context))
            )

        yield owner


def deliver(sink, number):
    sink.prepare(ITEMS, None)
    sink.write([batch(number - 1, number)], ())
    sink.commit(at(number), CheckpointDelta())


def ids(rig):
    return [number for (number,) in rig.sink.run("select id from items order by id")]


def test_a_stale_owner_commits_nothing_even_if_nobody_evicts_it(rig, owner):
    stale = owner(Token(1, 1, "a"))
    stale.start()
    deliver(stale, 1)
    rig.sink.run("update pumphouse.checkpoints set epoch = 2, nonce = 'b'")
    with pytest.raises(Transient, match="another owner"):
        deliver(stale, 2)
    stale.close()
    assert ids(rig) == [1]


def test_a_commit_needs_the_position_that_the_owner_last_saw(rig, owner):
    sink = owner(Token(1, 1, "a"))
    sink.start()
    deliver(sink, 2)
    rig.sink.run("update pumphouse.checkpoints set position = %s", at(1))
    with pytest.raises(Transient, match="another checkpoint"):
        deliver(sink, 3)


def test_a_successor_evicts_the_open_transaction_of_a_session_that_has_ended(rig, owner):
    rig.admin.declare("shop", ["replica"])

    def take_over():
        session = rig.cluster.open("shop/delivery/replica")
        sink = owner(session.claim("w", lease_seconds=60).token, session.renew)
        return session, sink, sink.start()

    stale_session, stale, _ = take_over()
    deliver(stale, 1)
    stale.write([batch(1, 2)], ())
    rig.admin.revoke("shop/delivery/replica", 1, "a test")
    _, successor, checkpoint = take_over()
    assert checkpoint.position == at(1)

    with pytest.raises(Transient):
        stale.commit(at(2), CheckpointDelta())
    # It cannot get back in, nor evict its successor by trying.
    with pytest.raises(Moved):
        owner(stale_session.token, stale_session.renew).start()
    deliver(successor, 2)
    assert ids(rig) == [1, 2]


@pytest.mark.parametrize("token", [Token(2, 4, "a"), Token(2, 5, "other"), Token(1, 99, "a")])
def test_an_older_or_reissued_token_is_outbid(owner, token):
    owner(Token(2, 5, "a")).start()
    with pytest.raises(FencedOut) as outbid:
        owner(token).start()
    assert outbid.value.stored == Token(2, 5, "a")


def test_an_unknown_checkpoint_format_is_refused_by_name(rig, owner):
    owner(Token(1, 1, "a")).start()
    rig.sink.run("update pumphouse.checkpoints set format = 99")
    with pytest.raises(Blocked, match="format version 99"):
        owner(Token(1, 2, "b")).start()


def test_commits_are_durable_whatever_the_database_says(rig, owner):
    rig.sink.run(f"alter database {rig.sink.name} set synchronous_commit = off")
    rig.sink.run(
        "create table items (id int primary key, n text, body text,"
        " durability text default current_setting('synchronous_commit'))"
    )
    sink = owner(Token(1, 1, "a"))
    sink.start()
    deliver(sink, 1)
    assert rig.sink.value("select durability from items") == "on"
