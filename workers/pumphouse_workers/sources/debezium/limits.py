"""Limits on a record, so that a small one cannot take unbounded time or memory. No I/O."""

from collections.abc import Iterable, Sized
from decimal import Decimal
from typing import Any, TypeVar

T = TypeVar("T", bound=Sized)

#: Digits before and after the point, as in PostgreSQL's numeric.
WHOLE_DIGITS, FRACTION_DIGITS = 131_072, 16_383
DECIMAL_BYTES = 64 * 1024
BITS = 2**24
COLUMNS = 4096
DEPTH = 200
PATH_CHARACTERS = 4096
#: A row's or an array's text may have this many bytes, and so many more for each of its JSON.
_TEXT_BYTES, _GROWTH = 16 * 2**20, 16
_INTEGER_BITS = 127


class OverLimit(Exception):
    """A record is over a limit. The message says what it has, and names the limit."""


def too_deep() -> OverLimit:
    return OverLimit(f"JSON that is nested more than {DEPTH} deep")


def too_many_digits() -> OverLimit:
    return OverLimit(
        f"a decimal with more than {WHOLE_DIGITS:,} digits before its point, or "
        f"{FRACTION_DIGITS:,} after it"
    )


def integer(value: Any, bits: int = _INTEGER_BITS) -> int:
    """Return a JSON number as an integer. Anything else could be multiplied into a long text."""
    if type(value) is not int and type(value) is not Decimal:
        raise TypeError("not a number")
    if not -(1 << bits) <= value < 1 << bits:
        raise OverLimit(f"a time, a scale or a position of more than {bits + 1} bits")
    return int(value)


def bounded(texts: Iterable[T], source: Any) -> list[T]:
    """Collect the texts that are made from `source`, and raise once they are far longer than it."""
    found, size, limit = [], 0, _TEXT_BYTES
    for text in texts:
        found.append(text)
        size += len(text)
        if size > limit and size > (limit := _TEXT_BYTES + _GROWTH * len(repr(source))):
            raise OverLimit(
                f"values whose text would be over {_TEXT_BYTES // 2**20} MiB, and over {_GROWTH} "
                "times as long as their JSON"
            )
    return found
