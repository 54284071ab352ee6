"""Rows in the text forms that PostgreSQL reads and writes in bulk: COPY lines and arrays.

Text holds no NUL byte, so NUL can stand between values while they are escaped all at once.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from pumphouse.changes import Row, Value

_ESCAPE = re.compile(rb"\\(.)", re.DOTALL)
_UNESCAPED = {b"b": b"\b", b"f": b"\f", b"n": b"\n", b"r": b"\r", b"t": b"\t", b"v": b"\v"}
# No UTF-8 text holds these bytes.
_NULL = b"\xff"
_ROW_END = b"\xfe"


def parse_line(line: bytes) -> Row:
    """One line of COPY TO, with its newline."""
    values = line[:-1].split(b"\t")
    if b"\\" not in line:
        return values
    return [
        value if b"\\" not in value else None if value == b"\\N" else _ESCAPE.sub(_unescape, value)
        for value in values
    ]


def _unescape(found: re.Match[bytes]) -> bytes:
    return _UNESCAPED.get(found[1], found[1])


def copy_block(rows: Iterable[Row]) -> bytes:
    """Input for COPY FROM."""
    block = _ROW_END.join([*map(_joined, rows), b""])
    for plain, escaped in ((b"\\", b"\\\\"), (b"\t", b"\\t"), (b"\n", b"\\n"), (b"\r", b"\\r")):
        block = block.replace(plain, escaped)
    return block.replace(b"\0", b"\t").replace(_ROW_END, b"\n").replace(_NULL, b"\\N")


def text_array(values: Sequence[Value]) -> str:
    """A literal for text[]. There must be at least one value."""
    body = _joined(values).replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\0", b'","')
    return (b'{"' + body + b'"}').replace(b'"' + _NULL + b'"', b"NULL").decode()


def _joined(values: Sequence[Any]) -> bytes:
    if None in values:
        values = [_NULL if value is None else value for value in values]
    return b"\0".join(values)
