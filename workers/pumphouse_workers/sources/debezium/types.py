"""Maps the schema and value of a Debezium field to PostgreSQL's type and text. Does no I/O."""

import base64
import hashlib
import json
import re
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID

from pumphouse_workers import value_types
from pumphouse_workers.events.debezium_types import INFINITIES, UNAVAILABLE
from pumphouse_workers.sources.debezium import limits
from pumphouse_workers.sources.debezium.limits import OverLimit, integer
from pumphouse_workers.sources.read_only import texts

Schema: TypeAlias = dict[str, Any]

_AS_BYTES = base64.b64encode(UNAVAILABLE.encode()).decode()
_AS_UUID = str(
    UUID(bytes=hashlib.md5(UNAVAILABLE.encode(), usedforsecurity=False).digest(), version=3)
)
_PLACEHOLDERS = (
    UNAVAILABLE,
    _AS_BYTES,
    [UNAVAILABLE],
    [_AS_BYTES],
    [_AS_UUID],
    list(UNAVAILABLE.encode()),
    {UNAVAILABLE: UNAVAILABLE},
    {"scale": 0, "value": _AS_BYTES},
    json.dumps({UNAVAILABLE: UNAVAILABLE}, separators=(",", ":")),
)
_ENDLESS_DAYS = {-2147472692: "infinity", -2147472691: "-infinity"}
_DIGITS = {"": 3, "Micro": 6, "Nano": 9}
_ZONED = re.compile(r"([+-]?\d{4,})-(\d\d-\d\d)T([\d:.]+)(?:Z|([+-])(\d\d:\d\d))")


class Kind(NamedTuple):
    """A PostgreSQL type, and the function that formats a JSON value as its text."""

    type: str
    text: Callable[[Any], str]


def is_unavailable(value: Any) -> bool:
    """Return whether this is Debezium's placeholder for a TOAST value that the log omitted."""
    return type(value) is not int and value in _PLACEHOLDERS


def kind_of(schema: Schema, connector: str, microsecond_times: bool) -> Kind:
    name, parameters = schema.get("name", "").rpartition(".")[2], schema.get("parameters", {})
    if schema["type"] == "array" and schema["items"]["type"] != "array":
        element = kind_of(schema["items"], connector, microsecond_times)
        return Kind(f"{element.type}[]", partial(_array, element.text))
    if name == "Decimal":
        scale = int(parameters["scale"])
        precision = int(parameters.get("connect.decimal.precision", 0))
        fits = precision and 0 <= scale <= precision <= 1000
        return Kind(
            f"numeric({precision},{scale})" if fits else "numeric", partial(_decimal, scale)
        )
    if name == "Bits":
        return Kind("bit varying", partial(_bits, int(parameters["length"])))
    if (found := re.fullmatch("(Micro|Nano|)Time(stamp)?", name)) and schema["type"] != "string":
        return _time(
            _DIGITS[found[1]], bool(found[2]), connector in ("mysql", "mariadb"), microsecond_times
        )
    if (
        name == "ZonedTimestamp"
        and not microsecond_times
        and connector in ("sqlserver", "oracle", "db2")
    ):
        return Kind("text", str)
    return _LOGICAL.get(name) or _PLAIN.get(schema["type"]) or Kind("json", as_json)


def _time(digits: int, with_date: bool, any_length: bool, microsecond_times: bool) -> Kind:
    if digits > 6 and not microsecond_times:
        text = texts.timestamp if with_date else texts.clock
        return Kind("text", lambda each: text(integer(each), digits))

    def microseconds(amount: Any) -> int:
        return int(integer(amount) * 10**6 // 10**digits)

    if not with_date:
        return Kind(
            "interval" if any_length else "time without time zone",
            lambda each: texts.clock(microseconds(each)),
        )
    endless = {amount: name for name, amount in INFINITIES.items()}
    return Kind(
        texts.TIMESTAMP,
        lambda each: (
            endless.get(microseconds(each))
            or endless.get(each)
            or texts.timestamp(microseconds(each))
        ),
    )


def _decimal(scale: int, value: Any) -> str:
    if not -limits.WHOLE_DIGITS <= scale <= limits.FRACTION_DIGITS:
        raise limits.too_many_digits()
    if isinstance(value, str):
        data = base64.b64decode(value, validate=True)
        if len(data) > limits.DECIMAL_BYTES:
            raise limits.too_many_digits()
        exact = Decimal(f"{Decimal(int.from_bytes(data, signed=True))}e{-scale}")
    else:
        exact = Decimal(value)
    if exact.adjusted() >= limits.WHOLE_DIGITS:
        raise limits.too_many_digits()
    return f"{exact:.{max(scale, 0)}f}"


def _bits(length: int, value: str) -> str:
    # The largest length stands for a bit string that may have any.
    width = 1 if length == 2**31 - 1 else length
    if not 0 <= width <= limits.BITS:
        raise OverLimit(f"a bit string whose length is not between 0 and {limits.BITS:,}")
    return f"{int.from_bytes(base64.b64decode(value), 'little'):0{width}b}"


def _zoned(value: str) -> str:
    found = _ZONED.fullmatch(value)
    if not found:
        return value
    year = int(found[1])
    clock = f"{found[3]}:00" if len(found[3]) == 5 else found[3]
    day = f"{year}-{found[2]} {clock}" if year > 0 else f"{1 - year}-{found[2]} {clock} BC"
    offset = 0
    if found[4]:
        offset = value_types.clock_microseconds(f"{found[5]}:00") * int(f"{found[4]}1")
    return texts.timestamp(value_types.microseconds(day) - offset, zone="+00")


def _array(element: Callable[[Any], str], values: list[Any]) -> str:
    def quoted(value: Any) -> str:
        text = element(value)
        plain = text and text.upper() != "NULL" and not re.search(r'[{}",\\\s]', text)
        return text if plain else '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'

    elements = ("NULL" if each is None else quoted(each) for each in values)
    return f"{{{','.join(limits.bounded(elements, values))}}}"


def as_json(value: Any, depth: int = 0) -> str:
    """Return the value as JSON, with every digit of its numbers."""
    if depth > limits.DEPTH:
        raise limits.too_deep()
    if isinstance(value, dict):
        members = [f"{json.dumps(name)}:{as_json(each, depth + 1)}" for name, each in value.items()]
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join([as_json(each, depth + 1) for each in value])}]"
    return str(value) if isinstance(value, Decimal) else json.dumps(value)


def _double(value: Any) -> str:
    return texts.double(float(value)).decode()


def _string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("not a string")
    return value


_SINGLE = Kind("real", lambda value: texts.single(float(value)).decode())
_PLAIN = {
    "int8": Kind("smallint", "{:d}".format),
    "int16": Kind("smallint", "{:d}".format),
    "int32": Kind("integer", "{:d}".format),
    "int64": Kind("bigint", "{:d}".format),
    "float": _SINGLE,
    "float32": _SINGLE,
    "double": Kind("double precision", _double),
    "float64": Kind("double precision", _double),
    "boolean": Kind("boolean", lambda value: "t" if value else "f"),
    "string": Kind("text", _string),
    "bytes": Kind(
        "bytea", lambda value: texts.bytea(base64.b64decode(value, validate=True)).decode()
    ),
}
_LOGICAL = {
    "VariableScaleDecimal": Kind(
        "numeric", lambda value: _decimal(integer(value["scale"]), value["value"])
    ),
    "Date": Kind("date", lambda days: _ENDLESS_DAYS.get(days) or texts.date(integer(days))),
    "ZonedTimestamp": Kind(texts.ZONED, _zoned),
    "ZonedTime": Kind("time with time zone", lambda value: value.replace("Z", "+00")),
    "MicroDuration": Kind("interval", lambda value: texts.clock(integer(value))),
    "Uuid": Kind("uuid", _string),
    "Json": Kind("json", _string),
}
