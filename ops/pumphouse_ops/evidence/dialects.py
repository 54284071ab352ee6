"""Spells other databases' column types as PostgreSQL does, so that one classifier judges all.

A name that is not known here stays as it is, and a change to or from it counts as a narrowing.
"""

import re

from pumphouse.column_types import ColumnType

_SYNONYMS = {
    "int2": "smallint",
    "int": "integer",
    "int4": "integer",
    "int8": "bigint",
    "decimal": "numeric",
    "dec": "numeric",
    "number": "numeric",
    "varchar": "character varying",
    "varchar2": "character varying",
    "nvarchar": "character varying",
    "nvarchar2": "character varying",
    "datetime2": "timestamp",
    "timestamptz": "timestamp with time zone",
    "timetz": "time with time zone",
    "ntext": "text",
    "longtext": "text",
    "clob": "text",
    "nclob": "text",
}
_MYSQL = {
    "tinytext": "character varying(255)",
    "text": "character varying(65535)",
    "mediumtext": "character varying(16777215)",
    "datetime": "timestamp",
    "timestamp": "mysql timestamp",
}
_SQLSERVER = {"timestamp": "rowversion"}
_BITS = {"tinyint": 8, "smallint": 16, "mediumint": 24, "integer": 32, "bigint": 64}
#: What a type means when it is written with no size, where that is not "no limit".
_SIZES = {"numeric": "(10,0)", "character varying": "(1)", "time": "(0)", "timestamp": "(0)"}
_SQLSERVER_SIZES = {
    "numeric": "(18,0)",
    "character varying": "(1)",
    "time": "(7)",
    "timestamp": "(7)",
}
_SIZE = re.compile(r" ?\((max|\d{1,9}(?:,-?\d{1,9})?)(?: (?:char|byte))?\)")


def comparable(source: str, old: str, new: str) -> tuple[str, str]:
    """Return an old and a new type, respelt so that `holds` gives the right answer for them.

    Where PostgreSQL has no such pair, as for unsigned integers, another with the same answer stands
    in.
    """
    (was, was_range), (now, now_range) = _standard(source, old), _standard(source, new)
    if was_range and now_range:
        wider = now_range.start <= was_range.start and was_range.stop <= now_range.stop
        return ("integer", "bigint") if wider else ("bigint", "integer")
    if ColumnType.parse(now).name == "character varying":
        was = re.sub(r"^n?char\(", "character varying(", was)
    if was.startswith("varbinary") and now.startswith("varbinary"):
        was, now = (
            each.replace("varbinary", "bit varying").replace("(max)", "") for each in (was, now)
        )
    if source in ("mssql", "sqlserver") and (was, now) == ("real", "float"):
        return "integer", "bigint"
    national = [bool(re.match(r"\s*n(var|text|c)", each, re.IGNORECASE)) for each in (old, new)]
    return was, f"single-byte {now}" if national == [True, False] else now


def _standard(source: str, written: str) -> tuple[str, range | None]:
    """Return a type in PostgreSQL's spelling, and its range of values if it is an integer."""
    text = re.sub(r" ?([(,)]) ?(?![a-z]{4})", r"\1", " ".join(written.lower().split()))
    found, is_mysql = _SIZE.search(text), source in ("mysql", "mariadb")
    is_sqlserver = source in ("mssql", "sqlserver")
    name = _SIZE.sub("", text).removesuffix(" unsigned")
    own_names = _MYSQL if is_mysql else _SQLSERVER if is_sqlserver else {}
    standard = (_SYNONYMS | own_names).get(name, name)
    if bits := _BITS.get(standard):
        unsigned = text.endswith(" unsigned") or (is_sqlserver and bits == 8)
        span = range(2**bits) if unsigned else range(-(2 ** (bits - 1)), 2 ** (bits - 1))
        exact = standard in ("smallint", "integer", "bigint") and not unsigned
        return standard if exact else f"numeric({len(str(span.stop))},0)", span
    sizes = _SIZES if is_mysql else _SQLSERVER_SIZES if is_sqlserver else {}
    if found and standard == name:
        return text, None
    size = sizes.get(standard, "")
    if found:
        size = "" if found[1] == "max" else f"({found[1]})"
    sign = " unsigned" if text.endswith(" unsigned") else ""
    return standard + size + sign, None
