"""Oracle's types, from the text that both LogMiner and `to_char` give. No I/O."""

import re
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from pumphouse_workers.sources.read_only import texts
from pumphouse_workers.sources.read_only.queries import Field, Unsupported
from pumphouse_workers.value_types import DAYS_IN_400_YEARS

_TEXTS = ("CHAR", "VARCHAR2", "NCHAR", "NVARCHAR2")
_LARGE = ("BLOB", "CLOB", "NCLOB", "LONG", "LONG RAW")
_INTEGERS = {"smallint": 4, "integer": 9, "bigint": 18}
_MOMENT = re.compile(
    r" ?(-?\d{4})-(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)(?:\.(\d*))?(?: ([-+])(\d\d):(\d\d))? ?"
)
_INTERVAL = re.compile(r"([-+])(\d+)(?:-(\d+)| (\d\d:\d\d:\d\d)(\.\d*)?)")


class Described(NamedTuple):
    """A row of all_tab_cols."""

    name: str
    type: str
    length: int
    precision: int | None
    scale: int | None
    nullable: str
    key_position: int | None

    @property
    def is_large(self) -> bool:
        """It is logged in pieces."""
        return self.type in _LARGE or self.length > 4000


def field_of(column: Described, microsecond_times: bool, is_in_utc: bool) -> Field:
    base = re.sub(r"\(\d\)", "", column.type)
    if column.is_large:
        raise Unsupported(f"a large {base}")
    if base in ("NUMBER", "FLOAT"):
        return _number(column.precision, column.scale)
    if base == "BINARY_DOUBLE":
        return Field("double precision", "to_char({})", lambda text: texts.double(float(text)))
    if base == "BINARY_FLOAT":
        return Field("real", "to_char({})", lambda text: texts.single(float(text)))
    if base in _TEXTS:
        return Field("text", literal=partial(_text, base))
    if base == "RAW":
        return Field(
            "bytea", text=texts.bytea, literal=lambda t: f"hextoraw('{bytes.fromhex(t[2:]).hex()}')"
        )
    # Two keys that differ in the seventh digit must stay two.
    is_fine = (column.scale or 0) > 6 and bool(column.key_position or not microsecond_times)
    moment = partial(_moment, 9 if is_fine else 6)
    if base in ("DATE", "TIMESTAMP"):
        return Field(
            "text" if is_fine else texts.TIMESTAMP,
            "to_char({})",
            partial(moment, ""),
            partial(_time, base),
        )
    if base == "TIMESTAMP WITH TIME ZONE" or (
        base == "TIMESTAMP WITH LOCAL TIME ZONE" and is_in_utc
    ):
        return Field("text" if is_fine else texts.ZONED, "to_char({})", partial(moment, "+00"))
    if base.startswith("INTERVAL"):
        return Field(
            "text" if is_fine else "interval",
            "to_char({})",
            partial(_interval, 9 if is_fine else 6),
        )
    if "LOCAL" in base:
        raise Unsupported(f"of type {base}, in a database whose zone is not UTC")
    raise Unsupported(f"of type {base}")


def _number(precision: int | None, scale: int | None) -> Field:
    kind, digits = "numeric", precision or 38
    if scale is not None and scale <= 0:
        digits, scale = digits - scale, 0
    if scale is not None:
        kind = f"numeric({max(digits, scale)},{scale})"
    if scale == 0:
        kind = next((name for name, most in _INTEGERS.items() if digits <= most), kind)
    text: Callable[[str], bytes] = partial(texts.number, scale=scale)
    return Field(kind, "to_char({}, 'TM9')", text, lambda t: f"{Decimal(t):f}")


def _text(base: str, text: str) -> str:
    """Return a text literal with every character escaped, so that none can end it."""
    units = text.encode("utf-16-be").hex("\\", 2)
    wide = f"unistr('\\{units}')"
    return wide if base.startswith("N") else f"to_char({wide})"


def _time(base: str, text: str) -> str:
    spelt = f"-{text[:-3]}" if text.endswith(" BC") else text
    if not _MOMENT.fullmatch(spelt):
        raise ValueError
    if base == "DATE":
        return f"to_date('{spelt}', 'SYYYY-MM-DD HH24:MI:SS')"
    return f"to_timestamp('{spelt}{'.0' * ('.' not in spelt)}', 'SYYYY-MM-DD HH24:MI:SS.FF9')"


def _moment(digits: int, zone: str, text: str) -> bytes:
    found = _MOMENT.fullmatch(text)
    if not found:
        raise ValueError
    year, month, day, hour, minute, second = map(int, found.groups()[:6])
    # There is no year 0, and the calendar repeats every 400 years.
    cycles, like = divmod(year + (year < 0) - 2000, 400)
    days = date(2000 + like, month, day).toordinal() + cycles * DAYS_IN_400_YEARS - texts.EPOCH_DAY
    ahead = int(f"{found[8]}{int(found[9]) * 60 + int(found[10])}") if found[8] else 0
    seconds = ((days * 24 + hour) * 60 + minute - ahead) * 60 + second
    fraction = int((found[7] or "").ljust(digits, "0")[:digits])
    return texts.timestamp(seconds * 10**digits + fraction, digits, zone).encode()


def _interval(digits: int, text: str) -> bytes:
    found = _INTERVAL.fullmatch(text)
    if not found:
        raise ValueError
    sign, count, months, clock, fraction = found.groups("")
    amounts = {"year": int(count), "mon": int(months)} if months else {"day": int(count)}
    minus = sign.strip("+")
    parts = [
        f"{minus}{n} {unit}{'s' * (n != 1 or bool(minus))}" for unit, n in amounts.items() if n
    ]
    time = texts.trimmed((clock + fraction[: digits + 1]).encode()).decode()
    if time.strip("0:"):
        parts.append(minus + time)
    return (" ".join(parts) or "00:00:00").encode()
