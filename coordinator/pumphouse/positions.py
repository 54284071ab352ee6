"""A position is a place in a source's commit order: fixed-width hex that sorts as text.

Its parts are the era, the source's own offset and the change's ordinal in its transaction.
Ordinal 0 makes it a boundary: a place between transactions.
"""

from typing import NamedTuple, TypeAlias

Position: TypeAlias = str

_ERA_DIGITS = 8
_ORDINAL_DIGITS = 12


class ResumePoint(NamedTuple):
    """A boundary, and what its source needs in order to go on from there."""

    position: Position
    #: Empty for a source that needs only the position.
    resume: str = ""


def boundary(era: int, offset: int, digits: int = 16) -> Position:
    """A source always uses the same number of digits, up to 44."""
    return f"{era:08x}{offset:0{digits}x}000000000000"


def with_ordinal(position: Position, ordinal: int) -> Position:
    return f"{position[:-_ORDINAL_DIGITS]}{ordinal:012x}"


def era_of(position: Position) -> int:
    return int(position[:_ERA_DIGITS], 16)


def in_era_of(other: Position, position: Position) -> Position:
    return other[:_ERA_DIGITS] + position[_ERA_DIGITS:]


def offset_of(position: Position) -> int:
    return int(position[_ERA_DIGITS:-_ORDINAL_DIGITS], 16)


def ordinal_of(position: Position) -> int:
    return int(position[-_ORDINAL_DIGITS:], 16)


def is_boundary(position: Position) -> bool:
    return ordinal_of(position) == 0
