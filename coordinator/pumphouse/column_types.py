"""Which PostgreSQL types hold every value of which others."""

import re

_INTEGER_DIGITS = {"smallint": 5, "integer": 10, "bigint": 19}
_MODIFIER = re.compile(r"\((\d+)(?:,(-?\d+))?\)")
_WIDENED_BY_MODIFIER = ("character varying", "bit varying", "time", "interval")


def holds(wide: str, narrow: str) -> bool:
    """True if no value of `narrow` is refused or changed by `wide`. Names are format_type's."""
    if wide in (narrow, "text", "character varying"):
        return True
    if wide.endswith("[]") or narrow.endswith("[]"):
        both = wide.endswith("[]") and narrow.endswith("[]")
        return both and holds(wide[:-2], narrow[:-2])
    if narrow in _INTEGER_DIGITS:
        if wide in _INTEGER_DIGITS:
            return _INTEGER_DIGITS[wide] > _INTEGER_DIGITS[narrow]
        narrow = f"numeric({_INTEGER_DIGITS[narrow]},0)"
    base = _MODIFIER.sub("", wide)
    if base != _MODIFIER.sub("", narrow) or not base.startswith(("numeric", *_WIDENED_BY_MODIFIER)):
        return False
    wide_size, narrow_size = _size(wide), _size(narrow)
    if wide_size is None or narrow_size is None:
        return wide_size is None
    return all(more >= less for more, less in zip(wide_size, narrow_size, strict=True))


def _size(name: str) -> tuple[int, int] | None:
    """Digits before and after the point, or a length and 0. None if there is no limit."""
    found = _MODIFIER.search(name)
    if not found:
        return None
    scale = int(found[2] or 0)
    return int(found[1]) - scale, scale
