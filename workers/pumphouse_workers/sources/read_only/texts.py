"""Formats values as PostgreSQL does, which is the text that every source must give."""

import datetime
import struct
from contextlib import suppress
from decimal import Decimal

from pumphouse.errors import Blocked
from pumphouse.tables import Column
from pumphouse_workers.value_types import DAYS_IN_400_YEARS, float_text

TIMESTAMP, ZONED = "timestamp without time zone", "timestamp with time zone"
DOCUMENT_COLUMNS = (Column("_id", "text", 1, not_null=True), Column("document", "json", 2))
_SINGLE = struct.Struct("<f")

EPOCH_DAY = datetime.date(1970, 1, 1).toordinal()


def bytea(data: bytes) -> bytes:
    return b"\\x" + data.hex().encode()


def double(value: float) -> bytes:
    return float_text(repr(value), single=False).encode()


def single(value: float) -> bytes:
    """Format a `real` with the fewest digits that give the same 32 bits."""
    bits = _SINGLE.pack(value)
    for digits in range(1, 9):
        text = f"{value:.{digits}g}"
        with suppress(OverflowError):
            if _SINGLE.pack(float(text)) == bits:
                break
    else:
        text = f"{value:.9g}"
    return float_text(text, single=True).encode()


def trimmed(moment: bytes) -> bytes:
    """Remove the zeros at the end of a fraction."""
    return moment.rstrip(b"0").rstrip(b".") if b"." in moment else moment


def date(days: int) -> str:
    """Format a count of days since 1970, in any year."""
    cycles, rest = divmod(days + EPOCH_DAY - 1, DAYS_IN_400_YEARS)
    day = datetime.date.fromordinal(rest + 1)
    year = day.year + 400 * cycles
    return f"{year:04}-{day:%m-%d}" if year > 0 else f"{1 - year:04}-{day:%m-%d} BC"


def clock(amount: int, digits: int = 6) -> str:
    """Format a time of day or a duration, given in units of `10**-digits` seconds."""
    seconds, fraction = divmod(abs(amount), 10**digits)
    whole = f"{'-' * (amount < 0)}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{whole}.{fraction:0{digits}}".rstrip("0").rstrip(".")


def timestamp(amount: int, digits: int = 6, zone: str = "") -> str:
    """Format a time since 1970, given in units of `10**-digits` seconds."""
    days, rest = divmod(amount, 86_400 * 10**digits)
    day, era, _ = date(days).partition(" BC")
    return f"{day} {clock(rest, digits)}{zone}{era}"


def bad_text(table: str) -> Blocked:
    return Blocked(
        "source_bad_text",
        f"A value of {table} is not valid text.",
        "Correct it, then run `pumphouse backfill` for this pipeline.",
    )


def number(value: str, scale: int | None) -> bytes:
    """Format a decimal at this scale. With no scale, its fraction has no trailing zeros."""
    exact = Decimal(value) or Decimal(0)
    return trimmed(f"{exact:f}".encode()) if scale is None else f"{exact:.{scale}f}".encode()
