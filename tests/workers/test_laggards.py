"""When a sink is detached, and how long it is thought to need."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from pumphouse.coordination.outbox import ReaderState
from pumphouse.specs import PipelineSpec
from pumphouse_workers.capture.catch_up_role import CatchUpEstimate
from pumphouse_workers.capture.laggards import Laggards

IDLE, BUSY = ReaderState(0, False), ReaderState(20, False)
SLOW, DOWN = ReaderState(60, False), ReaderState(60, True)


def detached_after(readers, full_share=1.0, log_grows=False):
    """The seconds until a sink is detached, and which, with a poll every 0.1 s for a minute."""
    laggards = Laggards()
    for tick in range(600):
        if found := laggards.find(readers, tick / 10, full_share / 10, log_grows):
            return round(tick / 10), set(found)
    return None


def test_a_stopped_sink_is_detached_before_the_others_run_out_of_work():
    assert detached_after({"a": BUSY, "b": DOWN}) == (5, {"b"})
    for known in (replace(DOWN, is_paused=True), replace(DOWN, failing_seconds=2)):
        assert detached_after({"a": BUSY, "b": known}) == (0, {"b"})


def test_a_slow_sink_is_detached_within_ten_seconds_of_holding_another_up():
    assert detached_after({"a": IDLE, "b": SLOW}) == (3, {"b"})
    assert detached_after({"a": IDLE, "b": SLOW}, full_share=0.5) == (8, {"b"})


def test_a_stopped_sink_is_detached_when_the_log_grows_though_the_outbox_has_room():
    assert detached_after({"a": IDLE, "b": DOWN}, full_share=0, log_grows=True) == (5, {"b"})


@pytest.mark.parametrize(
    ("readers", "full_share"),
    [
        ({"only": DOWN}, 1),
        ({"only": SLOW}, 1),
        ({"a": DOWN, "b": ReaderState(0, True)}, 1),
        ({"a": BUSY, "b": SLOW}, 1),
        ({"a": IDLE, "b": DOWN}, 0),
        ({"a": IDLE, "b": SLOW}, 0.1),
        ({"a": IDLE, "b": ReaderState(60, False, must_stay=True)}, 1),
    ],
)
def test_a_sink_that_holds_nobody_up_stays(readers, full_share):
    assert detached_after(readers, full_share) is None


readers = st.builds(ReaderState, st.integers(0, 3), st.booleans(), st.booleans())


@given(st.lists(st.tuples(readers, readers, readers, st.booleans(), st.booleans()), max_size=30))
def test_a_sink_that_is_at_work_always_stays(polls):
    laggards = Laggards()
    for second, (*states, is_full, log_grows) in enumerate(polls):
        by_name = dict(zip("abc", states, strict=True))
        if found := laggards.find(by_name, second, is_full, log_grows):
            assert any(not by_name[name].is_stopped for name in by_name.keys() - found.keys())


def estimate(distances):
    result = CatchUpEstimate()
    for second, remaining in enumerate(distances):
        result.note(second, remaining)
    return result.seconds, result.is_falling_behind


def test_the_time_to_catch_up_comes_from_how_fast_the_distance_shrinks():
    assert estimate([]) == estimate([100]) == (None, False)
    assert estimate(range(100, 89, -1)) == (90, False)
    assert estimate(range(100, 105)) == (None, False)
    assert estimate(range(100, 120)) == (None, True)
    assert estimate([*range(100, 200), *range(200, 99, -2)]) == (50, False)


def limited(size):
    end = {"url": "postgresql://"}
    written = {"source": end | {"tables": ["t"]}, "sinks": {"s": end}, "max_retained": size}
    return PipelineSpec.model_validate(written).max_retained_bytes


@pytest.mark.parametrize(
    ("written", "size"), [("50GB", 50 * 10**9), (" 1.5 gb ", 15 * 10**8), ("512MiB", 2**29)]
)
def test_max_retained_is_a_size(written, size):
    assert limited(written) == size


@pytest.mark.parametrize("written", [50, "50", "50G", "1MB", "-1GB", "1,5GB", "9" * 400 + "GB"])
def test_max_retained_needs_a_unit_and_room_for_a_healthy_pipeline(written):
    with pytest.raises(ValidationError, match="write "):
        limited(written)
