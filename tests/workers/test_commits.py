"""Resume tokens, against logs that share a start and then differ."""

from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pumphouse.positions import ResumePoint, boundary
from pumphouse_workers.sources.postgres.commits import Commits, OtherHistory, first_lsn_needed

END = 40
lsns = st.integers(1, END)


def streamed(log, start, end):
    commits = Commits(boundary(1, start))
    for lsn in sorted(log):
        if start <= lsn < end:
            commits.add(lsn, log[lsn])
    commits.advance(end)
    return commits


def mark_in(log, lsn):
    return ResumePoint(boundary(1, lsn), streamed(log, 0, lsn).token(boundary(1, lsn)))


def differs(log, mark, confirmed, reported_at):
    """Reads the log one LSN at a time. The sink reports its mark once `reported_at` is reached."""
    commits = Commits(boundary(1, confirmed))
    try:
        for lsn in range(confirmed, END + 1):
            if lsn in log:
                commits.add(lsn, log[lsn])
            commits.advance(lsn + 1)
            commits.check([mark] if lsn == max(reported_at, confirmed) else [])
    except OtherHistory:
        return True
    return False


@given(st.sets(lsns), st.sets(lsns), lsns, lsns, lsns, lsns)
def test_a_restore_is_noticed_exactly_if_the_sink_would_be_wrong(
    old, new, backup, checkpoint, confirmed, reported_at
):
    lost = dict.fromkeys({0, *old}, 1)
    restored = {lsn: 1 for lsn in lost if lsn < backup} | {lsn: 2 for lsn in new if lsn >= backup}
    wrong = any(lost.get(lsn) != restored.get(lsn) for lsn in range(checkpoint))
    confirmed = min(confirmed, backup, checkpoint)
    assert differs(restored, mark_in(lost, checkpoint), confirmed, reported_at) == wrong


@given(st.sets(lsns), lsns, lsns, lsns)
def test_the_same_log_agrees_wherever_the_slot_is(old, checkpoint, confirmed, reported_at):
    log = dict.fromkeys(old, 1)
    assert not differs(log, mark_in(log, checkpoint), confirmed, reported_at)


@given(st.sets(lsns), lsns)
def test_forgetting_keeps_what_the_oldest_checkpoint_needs(old, checkpoint):
    log = dict.fromkeys(old, 1)
    commits = streamed(log, 0, END + 1)
    commits.forget_before(first_lsn_needed(mark_in(log, checkpoint)))
    for lsn in range(checkpoint, END + 1):
        commits.check([mark_in(log, lsn)])
        assert commits.token(boundary(1, lsn)) == mark_in(log, lsn).resume


def test_the_slot_stays_until_the_outbox_has_been_compared():
    tail = mark_in({5: 1, 20: 1}, 30)
    commits = Commits(boundary(1, first_lsn_needed(tail)))
    commits.check([tail])
    assert not commits.has_checked(boundary(1, 10))
    commits.add(20, 1)
    commits.advance(30)
    commits.check()
    assert commits.has_checked(boundary(1, 10))
    assert not commits.has_checked(boundary(1, 31))


@pytest.mark.parametrize("restarted", [False, True])
def test_a_transaction_that_one_stream_omitted_is_a_restore_only_after_a_restart(restarted):
    """pgoutput may or may not send one that raced a change to the publication."""
    first = Commits(boundary(1, 0), "run 1")
    first.add(10, 1000)
    first.advance(30)
    mark = ResumePoint(boundary(1, 30), first.token(boundary(1, 30)))
    second = Commits(boundary(1, 10), "run 2" if restarted else "run 1")
    second.add(10, 1000)
    second.add(20, 2000)
    second.advance(30)
    with pytest.raises(OtherHistory) if restarted else nullcontext():
        assert second.check([mark])
