"""Parses the parts of pgoutput's messages (protocol version 1). No state, no I/O."""

import re
import struct
from dataclasses import dataclass

from pumphouse.changes import NULL, SEPARATOR, UNCHANGED, Row

_UINT32 = struct.Struct(">I").unpack_from
_COLUMN_TYPE = struct.Struct(">Ii").unpack_from
_TEXT = ord("t")
_MARKS = {ord("n"): NULL, ord("u"): UNCHANGED}

# Text holds no NUL, so in a message under 16 MiB "t" and a NUL can only start a value's header.
_split_at_headers = re.compile(rb"t\x00...", re.DOTALL).split
_SHORT_BYTES = 512


@dataclass(frozen=True)
class Relation:
    """A Relation message, which describes a table before the first change to it."""

    oid: int
    namespace: str
    name: str
    identity: str
    columns: tuple[str, ...]
    type_oids: tuple[int, ...]
    type_modifiers: tuple[int, ...]
    key: tuple[str, ...]


def parse_relation(message: bytes, at: int) -> Relation:
    (oid,) = _UINT32(message, at)
    namespace, at = parse_string(message, at + 4)
    name, at = parse_string(message, at)
    identity, count = chr(message[at]), int.from_bytes(message[at + 1 : at + 3])
    at += 3
    columns, oids, modifiers, key = [], [], [], []
    for _ in range(count):
        in_key = message[at] & 1
        column, at = parse_string(message, at + 1)
        type_oid, modifier = _COLUMN_TYPE(message, at)
        at += 8
        columns.append(column)
        oids.append(type_oid)
        modifiers.append(modifier)
        if in_key:
            key.append(column)
    return Relation(
        oid, namespace, name, identity, tuple(columns), tuple(oids), tuple(modifiers), tuple(key)
    )


def parse_string(message: bytes, at: int) -> tuple[str, int]:
    end = message.index(0, at)
    return message[at:end].decode(), end + 1


def parse_row(message: bytes, at: int, width: int) -> tuple[Row, int]:
    """Return the row whose values start at `at`, and the index at which it ends."""
    values = [b""]
    for _ in range(width):
        kind = message[at]
        if kind == _TEXT:
            start = at + 5
            at = start + _UINT32(message, at + 1)[0]
            values.append(message[start:at])
        else:
            values.append(_MARKS[kind])
            at += 1
    return SEPARATOR.join(values), at


def parse_last_row(message: bytes, at: int, width: int) -> Row:
    """Return a row that ends its message. Faster than `parse_row` if short and without NULL."""
    if len(message) < _SHORT_BYTES:
        values = _split_at_headers(message[at:])
        if len(values) > width:
            return SEPARATOR.join(values)
    return parse_row(message, at, width)[0]
