"""Which batches a delivery takes, and which chunks capture reads."""

from dataclasses import replace

import pytest

from pumphouse import positions
from pumphouse.changes import Batch, Chunk
from pumphouse.coordination.outbox import Entry, OutboxState
from pumphouse.positions import ResumePoint
from pumphouse.progress import BackfillCommand, Checkpoint, Copy, SinkReport
from pumphouse_workers.capture.copy_plan import CopyPlan
from pumphouse_workers.delivery import table_state
from pumphouse_workers.delivery.continuity import Verdict
from pumphouse_workers.delivery.relayed import RelayedStrategy
from pumphouse_workers.delivery.strategy import DeliveryStrategy
from pumphouse_workers.delivery.table_tracker import TableTracker
from pumphouse_workers.protocols import SinkCapabilities, SourceCapabilities
from tests.support.samples import ITEMS, at, batch, catalog

CATALOG = catalog("file", "columns")
NAME = ITEMS.qualified


SLOT, NO_SLOT = SourceCapabilities(has_slot=True), SourceCapabilities()
TABLES, EVENTS = SinkCapabilities(), SinkCapabilities(takes_events=True)
STREAMING = Checkpoint(at(1), {NAME: table_state.new_streaming(ITEMS)})
BACKFILLING = replace(STREAMING, commands=[BackfillCommand()])
EARLIER_ERA = positions.boundary(0, 9)


@pytest.mark.parametrize(
    ("applied", "first", "source", "sink", "checkpoint", "may_be_old", "verdict"),
    [
        (at(5), False, SLOT, TABLES, STREAMING, False, Verdict.TAKE),
        (at(6, 3), False, SLOT, TABLES, STREAMING, False, Verdict.TAKE),
        (at(8), False, SLOT, TABLES, STREAMING, False, Verdict.SKIP),
        (at(9), True, SLOT, TABLES, STREAMING, False, Verdict.SKIP),
        (at(4), False, SLOT, TABLES, STREAMING, False, Verdict.RESET),
        (at(4), True, SLOT, TABLES, STREAMING, False, Verdict.GAP),
        (at(4), True, SLOT, EVENTS, STREAMING, False, Verdict.GAP),
        # With no slot, the source can start earlier, but not in an era that is over.
        (at(4), True, NO_SLOT, TABLES, STREAMING, False, Verdict.RESET),
        (EARLIER_ERA, True, NO_SLOT, TABLES, STREAMING, False, Verdict.GAP),
        # Even under a backfill, an event sink gets every change that the source still has.
        (at(4), False, SLOT, TABLES, BACKFILLING, False, Verdict.TAKE),
        (at(4), False, SLOT, EVENTS, BACKFILLING, False, Verdict.RESET),
        (at(4), True, SLOT, EVENTS, BACKFILLING, False, Verdict.TAKE),
        (at(4), True, SLOT, EVENTS, STREAMING, True, Verdict.TAKE),
        (EARLIER_ERA, True, SLOT, EVENTS, STREAMING, True, Verdict.GAP),
    ],
)
def test_a_batch_is_judged_by_where_it_starts_and_ends(
    applied, first, source, sink, checkpoint, may_be_old, verdict
):
    strategy, tracker = DeliveryStrategy(source, sink), TableTracker(checkpoint)
    entry = Entry(1, first, batch(5, 8))
    assert strategy.judge(entry, ResumePoint(applied), tracker, may_be_old) is verdict


def take(tracker, announced, offset):
    tracker.take_catalog(announced, announced.entries, at(offset))


def outbox(**cursors):
    """Each sink as (checkpoint, cursor)."""
    reports = {
        sink: SinkReport(CATALOG.digest, copies={NAME: Copy("c", cursor)})
        for sink, (_, cursor) in cursors.items()
    }
    checkpoints = {sink: at(offset) for sink, (offset, _) in cursors.items()}
    return OutboxState(
        1, False, None, None, None, 0, 1, 0, checkpoints, min(checkpoints.values()), reports
    )


def staged(*steps):
    plan = CopyPlan()
    for offset, start, end in steps:
        plan.staged(Batch(at(offset - 1), at(offset), chunk=Chunk(ITEMS, "c", start, end, [])))
    return plan


def cursors(plan, state):
    return [copy.cursor for _, copy in plan.requests(CATALOG, state)]


def test_capture_reads_ahead_of_a_sink_but_not_far():
    steps = [(10, "", "a"), (11, "a", "b"), (12, "b", "c"), (13, "c", "d")]
    assert cursors(staged(*steps[:2]), outbox(s=(5, ""))) == ["b"]
    assert cursors(staged(*steps), outbox(s=(5, ""))) == []
    assert cursors(staged(*steps), outbox(s=(11, "b"))) == ["d"]


def test_each_sink_is_served_from_its_own_cursor():
    plan = staged((10, "", "a"))
    assert cursors(plan, outbox(took=(5, ""), passed_it=(10, ""), other=(5, "x"))) == ["", "x", "a"]


def test_a_sink_takes_only_the_chunk_at_its_cursor():
    tracker = TableTracker(Checkpoint())
    take(tracker, CATALOG, 1)
    assert not tracker.wants(Chunk(ITEMS, at(1), "a", "b", []))
    assert not tracker.wants(Chunk(ITEMS, "another copy", "", "a", []))
    assert tracker.wants(Chunk(ITEMS, at(1), "", "a", []))


def test_a_table_is_copied_again_only_when_all_its_marks_change():
    tracker = TableTracker(Checkpoint())
    take(tracker, CATALOG, 1)
    assert tracker.take_chunk(Chunk(ITEMS, at(1), "", None, []))
    take(tracker, catalog("new file", "columns"), 2)
    assert not tracker.copying
    take(tracker, catalog("newer file", "new columns"), 3)
    assert tracker.copying == {NAME: Copy(at(3))}


def test_a_new_table_sink_may_skip_its_backlog_unless_its_source_cannot_be_copied():
    assert DeliveryStrategy(NO_SLOT, TABLES).backlog(TableTracker(Checkpoint())) == "unneeded"
    relayed = RelayedStrategy(SourceCapabilities(relayed=True), TABLES)
    assert relayed.backlog(relayed.tracker_class(Checkpoint())) == "needed"
