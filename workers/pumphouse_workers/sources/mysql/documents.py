"""Formats MySQL's JSON, from the binlog's binary form or from text, as PostgreSQL's jsonb does."""

import base64
import json
import struct
from decimal import Decimal
from json.encoder import encode_basestring as string
from typing import Any

from pumphouse_workers.sources.mysql import values

_NUMBERS = {5: "<h", 6: "<H", 7: "<i", 8: "<I", 9: "<q", 10: "<Q", 11: "<d"}
_LITERAL, _DOUBLE, _STRING = 4, 11, 12
_DECIMAL, _DATE, _TIME, _MOMENTS = 246, 10, 11, (7, 12)


def from_text(text: bytes) -> bytes:
    return _dump(json.loads(text, parse_float=Decimal)).encode()


def from_binary(data: bytes) -> bytes:
    return _dump(_value(data, data[0], 1) if data else None).encode()


def _dump(value: Any) -> str:
    if isinstance(value, str):
        return string(value)
    if isinstance(value, dict):
        members = [f"{string(name)}: {_dump(each)}" for name, each in value.items()]
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_dump, value))}]"
    if isinstance(value, Decimal):
        # The text does not say whether it was a double or a decimal, so both are written alike.
        whole, _, fraction = f"{value if value else Decimal(0):f}".partition(".")
        return f"{whole}.{fraction.rstrip('0') or '0'}"
    return json.dumps(value)


def _value(data: bytes, kind: int, at: int) -> Any:
    if kind < _LITERAL:
        return _container(data, at, is_object=kind < 2, size=4 if kind % 2 else 2)
    if kind == _LITERAL:
        return (None, True, False)[data[at]]
    if kind in _NUMBERS:
        (number,) = struct.unpack_from(_NUMBERS[kind], data, at)
        return Decimal(repr(number)) if kind == _DOUBLE else number
    if kind == _STRING:
        return _counted(data, at).decode()
    return _opaque(data[at], _counted(data, at + 1))


def _container(data: bytes, start: int, is_object: bool, size: int) -> Any:
    def number(at: int, width: int = size) -> int:
        return int.from_bytes(data[at : at + width], "little")

    count, at, names, items = number(start), start + 2 * size, [], []
    for _ in range(count if is_object else 0):
        names.append(data[start + number(at) : start + number(at) + number(at + size, 2)].decode())
        at += size + 2
    for _ in range(count):
        inline = _LITERAL <= data[at] <= (8 if size == 4 else 6)
        items.append(_value(data, data[at], at + 1 if inline else start + number(at + 1)))
        at += 1 + size
    return dict(zip(names, items, strict=True)) if is_object else items


def _counted(data: bytes, at: int) -> bytes:
    length = shift = 0
    while True:
        length |= (data[at] & 127) << shift
        at, shift = at + 1, shift + 7
        if data[at - 1] < 128:
            return data[at : at + length]


def _opaque(kind: int, data: bytes) -> Any:
    if kind == _DECIMAL:
        text = values.decimal(data[0], data[1])(data, 2)[0].decode()
        return Decimal(text) if data[1] else int(text)
    if kind not in (_DATE, _TIME, *_MOMENTS):
        return f"base64:type{kind}:{base64.encodebytes(data).decode().rstrip()}"
    packed = int.from_bytes(data, "little", signed=True)
    whole, fraction = divmod(abs(packed), 2**24)
    if kind == _TIME:
        sign = "-" if packed < 0 else ""
        return f"{sign}{values.clock(whole).decode()}.{fraction:06}"
    text = values.calendar(whole).decode()
    return text[:10] if kind == _DATE else f"{text}.{fraction:06}"
