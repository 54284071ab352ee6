"""Parses the text of values. Every source writes its values as PostgreSQL does."""

import re
from datetime import date
from decimal import Decimal
from typing import TypeAlias

Nested: TypeAlias = "list[Nested] | str | None"

DAY_MICROSECONDS = 86_400 * 10**6
_ARRAY_TOKEN = re.compile(r'[{}]|"(?:[^"\\]++|\\.)*+"|[^{},]+', re.DOTALL)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_CLOCK = re.compile(r"(\d+):(\d\d):(\d\d)(?:\.(\d+))?")
_DATE = re.compile(r"(\d+)-(\d\d)-(\d\d)")
_EPOCH = date(1970, 1, 1).toordinal()
DAYS_IN_400_YEARS = 146_097


def parse_array(text: str) -> list[Nested]:
    """Return an array's elements as nested lists of text. Its lower bounds are dropped."""
    stack: list[list[Nested]] = [[]]
    for token in _ARRAY_TOKEN.findall(text, text.index("{")):
        if token == "{":
            stack.append([])
        elif token == "}":
            finished = stack.pop()
            if len(stack) == 1:
                return finished
            stack[-1].append(finished)
        elif token[0] == '"':
            stack[-1].append(_ESCAPE.sub(r"\1", token[1:-1]))
        else:
            stack[-1].append(None if token == "NULL" else token)
    raise ValueError("an array does not end")


def days(text: str) -> int:
    """Return the days since 1970 for a date or timestamp of any year.

    Raises ValueError for an infinite one.
    """
    found = _DATE.match(text)
    if not found:
        raise ValueError("not a finite date")
    year, month, day = map(int, found.groups())
    cycles, year = divmod(-year if text.endswith(" BC") else year - 1, 400)
    return date(year + 1, month, day).toordinal() - _EPOCH + cycles * DAYS_IN_400_YEARS


def clock_microseconds(text: str) -> int:
    """Return the first time of day in the text as microseconds, or 0 if it has none."""
    found = _CLOCK.search(text)
    if not found:
        return 0
    hours, minutes, seconds, fraction = found.groups("")
    whole = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
    return whole * 10**6 + int(fraction.ljust(6, "0")[:6])


def microseconds(text: str) -> int:
    """Return a timestamp as microseconds since 1970. One with a time zone is always in UTC."""
    return days(text) * DAY_MICROSECONDS + clock_microseconds(text)


def float_text(shortest: str, single: bool) -> str:
    """Return a float's shortest text in PostgreSQL's notation, with the same digits."""
    number = Decimal(shortest)
    if not number.is_finite():
        return "NaN" if number.is_nan() else str(number)
    number = number.normalize()
    if -4 <= number.adjusted() < (6 if single else 15):
        return f"{number:f}"
    digits, _, exponent = f"{number:e}".partition("e")
    return f"{digits}e{int(exponent):+03}"
