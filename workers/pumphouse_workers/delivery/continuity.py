"""Decides whether a batch continues what a sink has. No I/O."""

from enum import Enum, auto

from pumphouse.changes import Batch
from pumphouse.positions import Position


class Verdict(Enum):
    """What a delivery does with a batch."""

    TAKE = auto()
    #: The sink has all of it.
    SKIP = auto()
    #: Changes before it are missing. The source may still have them, so capture must read again.
    RESET = auto()
    #: Changes before it are missing, and the source no longer has them.
    GAP = auto()


def judge(batch: Batch, applied: Position | None, if_missing: Verdict) -> Verdict:
    """Compare a batch with the sink's position, which includes its open transaction.

    Returns `if_missing` if the batch starts after that position.
    """
    if applied is None:
        return Verdict.TAKE
    if batch.through <= applied:
        return Verdict.SKIP
    return Verdict.TAKE if batch.after <= applied else if_missing
