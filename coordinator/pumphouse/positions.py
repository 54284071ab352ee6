"""A position is a place in a source's commit order: fixed-width hex that sorts as text.

Its parts are the era, the source's own offset and the change's ordinal in its transaction.
Ordinal 0 makes it a boundary: a place between transactions.
"""

from typing import TypeAlias

Position: TypeAlias = str

_ERA_DIGITS = 8
_ORDINAL_DIGITS = 12


def boundary(era: int, offset: int) -> Position:
    return f"{era:08x}{offset:016x}000000000000"


def with_ordinal(position: Position, ordinal: int) -> Position:
    return f"{position[:-_ORDINAL_DIGITS]}{ordinal:012x}"


def era_of(position: Position) -> int:
    return int(position[:_ERA_DIGITS], 16)


def offset_of(position: Position) -> int:
    return int(position[_ERA_DIGITS:-_ORDINAL_DIGITS], 16)


def ordinal_of(position: Position) -> int:
    return int(position[-_ORDINAL_DIGITS:], 16)


def is_boundary(position: Position) -> bool:
    return ordinal_of(position) == 0
