"""Positions in a log to which no marker can be written.

A position holds the log's own offset and a counter, the tick. A transaction's changes have tick 0,
and its end has tick 1. Catalogs and chunks take later ticks, which orders them between
transactions.
"""

from typing import NamedTuple

from pumphouse import positions
from pumphouse.positions import Position, ResumePoint

_TICK_BITS = 56
_DIGITS = 44


class Point(NamedTuple):
    """The end of a transaction in a source's log: its offset and its resume token."""

    #: At most 120 bits. It rises with each transaction, and is the same on every read.
    offset: int
    #: What the source needs to read on from here, and to detect a restore. Never empty.
    resume: str

    @classmethod
    def of(cls, point: ResumePoint) -> "Point":
        return cls(offset_of(point.position), point.resume)

    def resume_point(self, era: int) -> ResumePoint:
        return ResumePoint(position(era, self.offset), self.resume)


def position(era: int, offset: int, tick: int = 1) -> Position:
    return positions.boundary(era, offset << _TICK_BITS | tick, _DIGITS)


def offset_of(at: Position) -> int:
    """Return the log's own offset in a position, without the tick."""
    return positions.offset_of(at) >> _TICK_BITS


def tick_of(at: Position) -> int:
    return positions.offset_of(at) % (1 << _TICK_BITS)
