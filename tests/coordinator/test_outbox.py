import pytest

from pumphouse.changes import Batch
from pumphouse.errors import OutboxBroken
from tests.support.samples import at, batch

MIB = 1024 * 1024


@pytest.fixture
def sessions(cluster):
    cluster.admin.declare("p", sinks=["fast", "slow"], outbox_mib=1)
    opened = [cluster.open(f"p/{role}") for role in ("capture", "delivery/fast", "delivery/slow")]
    for session in opened:
        session.claim("a", lease_seconds=60)
    return opened


def read_from(session, position):
    session.checkpoint(position)
    return [entry.batch.through for entry in session.read(0.01)]


def test_it_is_bounded_and_the_slowest_sink_makes_room(sessions):
    capture, fast, slow = sessions
    assert [capture.stage(batch(n, n + 1, MIB // 3)) for n in range(3)] == [True, True, False]
    fast.checkpoint(at(2))
    assert not capture.stage(batch(2, 3, MIB // 3))
    slow.checkpoint(at(1))
    assert capture.stage(batch(2, 3, MIB // 3))
    assert read_from(slow, at(1)) == [at(2), at(3)]
    assert read_from(fast, at(2)) == [at(3)]


def test_when_empty_it_admits_a_batch_of_any_size(sessions):
    capture, *_ = sessions
    assert capture.stage(batch(0, 1, 3 * MIB))
    assert not capture.stage(batch(1, 2))


def test_it_is_trimmed_by_what_is_applied_and_acknowledged_by_what_is_committed(sessions):
    capture, *deliveries = sessions
    capture.stage(Batch(at(1), at(5, 100)))
    for delivery in deliveries:
        delivery.checkpoint(committed=at(1), applied=at(5, 100))
    state = capture.poll()
    assert (state.held_bytes, state.oldest_checkpoint) == (0, at(1))
    assert (state.tail, state.boundary) == (at(5, 100), at(1))


def test_nothing_may_be_acknowledged_until_every_sink_has_reported(sessions, cluster):
    capture, fast, slow = sessions
    fast.checkpoint(at(9))
    assert capture.poll().oldest_checkpoint is None
    slow.checkpoint(at(4))
    assert capture.poll().oldest_checkpoint == at(4)
    slow.checkpoint(at(3))
    assert capture.poll().oldest_checkpoint == at(3)
    cluster.admin.declare("p", sinks=["fast", "slow", "new"])
    assert capture.poll().oldest_checkpoint is None


def test_a_batch_must_continue_the_tail(sessions):
    capture, *_ = sessions
    capture.stage(batch(0, 1))
    with pytest.raises(OutboxBroken):
        capture.stage(batch(2, 3))


def test_a_request_against_an_older_reset_is_ignored(sessions):
    capture, fast, slow = sessions
    capture.stage(batch(4, 5))
    fast.request_reset(1)
    assert capture.poll().reset_wanted
    capture.reset(1)
    slow.request_reset(1)
    state = capture.poll()
    assert (state.reset, state.reset_wanted, state.tail, state.held_bytes) == (2, False, None, 0)

    capture.stage(batch(0, 1))
    slow.checkpoint(None)
    (entry,) = slow.read()
    assert (entry.reset, entry.first) == (2, True)


def test_a_reset_forgets_what_a_dead_delivery_had_only_applied(sessions):
    capture, fast, slow = sessions
    slow.checkpoint(committed=at(1), applied=at(5, 9))
    capture.reset(1)
    capture.stage(Batch(at(1), at(5, 3)))
    fast.checkpoint(at(6))
    assert read_from(slow, at(1)) == [at(5, 3)]


@pytest.mark.parametrize("earliest", [True, False])
def test_a_batch_is_the_first_only_if_the_source_has_nothing_earlier(sessions, earliest):
    capture, fast, _ = sessions
    capture.stage(batch(4, 5), earliest=earliest)
    capture.stage(batch(5, 6), earliest=earliest)
    fast.checkpoint(at(4))
    assert [entry.first for entry in fast.read(0.01)] == [earliest, False]


def test_it_keeps_applied_batches_for_a_sink_that_is_catching_up(sessions, cluster):
    capture, fast, slow = sessions
    assert capture.detach({"slow": "it is slow"}) == {"slow"}
    slow.checkpoint(at(0))
    catch_up = cluster.open("p/catchup/slow")
    catch_up.claim("a", lease_seconds=60)
    for n in range(10):
        assert capture.stage(batch(n, n + 1, MIB // 10))
        fast.checkpoint(at(n + 1))
    assert MIB // 3 < capture.poll().held_bytes <= MIB // 2

    slow.checkpoint(at(3))
    assert not catch_up.end_catch_up("rejoin", "it has caught up")
    slow.checkpoint(at(7))
    assert catch_up.end_catch_up("rejoin", "it has caught up")
    assert read_from(slow, at(7)) == [at(8), at(9), at(10)]
