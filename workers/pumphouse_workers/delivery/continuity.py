"""Whether a batch continues what a sink has."""

from enum import Enum, auto

from pumphouse.coordination.outbox import Entry
from pumphouse.positions import Position


class Verdict(Enum):
    TAKE = auto()
    #: The sink has all of it.
    SKIP = auto()
    #: Something before it is missing, which the source may still have.
    RESET = auto()
    #: Something before it is missing, and the source starts no earlier.
    GAP = auto()


def judge(
    entry: Entry, applied: Position | None, can_miss_changes: bool, may_cross_gap: bool = False
) -> Verdict:
    """`applied` includes the open transaction."""
    if applied is not None and entry.batch.through <= applied:
        return Verdict.SKIP
    if applied is None or not can_miss_changes or entry.batch.after <= applied:
        return Verdict.TAKE
    if not entry.first:
        return Verdict.RESET
    return Verdict.TAKE if may_cross_gap else Verdict.GAP
