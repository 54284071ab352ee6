"""Rewrites SQL so that it has no control characters and still names the same objects."""

import re
from collections.abc import Callable

from pumphouse_ops.process.logs import UNPRINTABLE, printable

_UNPRINTABLE = re.compile("[" + "".join(map(chr, UNPRINTABLE)) + "]")
_COMMENT = r"--[^\n]*"
_LITERAL = r"'(?:[^']|'')*'"
_ESCAPED_LITERAL = r"'(?:[^'\\]|\\.|'')*'"
_NAME = r'"(?:[^"]|"")*"'
_POSTGRES_TOKEN = re.compile(rf"{_COMMENT}|\b[eE]{_ESCAPED_LITERAL}|{_LITERAL}|{_NAME}", re.S)


def printable_sql(sql: str, dialect: str) -> str:
    """Return SQL that is safe to print. `dialect` is the type of the source or sink to run it."""
    if dialect == "postgres":
        return _POSTGRES_TOKEN.sub(lambda found: _postgres_token(found[0]), sql)
    if dialect not in _INDIRECT:
        return _for_unknown_dialect(sql)
    quoted, indirect = _INDIRECT[dialect]

    def rewritten(found: re.Match[str]) -> str:
        statement = found[0]
        if not any(_UNPRINTABLE.search(each) for each in re.findall(quoted, statement, re.S)):
            return statement
        return indirect(statement.removesuffix(";"))

    return re.sub(rf"(?=\S)(?:{quoted}|[^;])+;?", rewritten, sql, flags=re.S)


def _postgres_token(token: str) -> str:
    if not _UNPRINTABLE.search(token):
        return token
    if token.startswith("--"):
        return printable(token)
    if token.startswith('"'):
        return "U&" + _escaped(token.replace("\\", "\\\\"), "\\")
    return _escaped(token if token[0] in "eE" else "E" + token.replace("\\", "\\\\"), "\\u")


def _escaped(text: str, prefix: str) -> str:
    return _UNPRINTABLE.sub(lambda found: f"{prefix}{ord(found[0]):04x}", text)


def _mysql(statement: str) -> str:
    text = f"convert(x'{statement.encode().hex()}' using utf8mb4)"
    return f"set @fix = {text}; prepare fix from @fix; execute fix;"


def _sqlserver(statement: str) -> str:
    text = f"convert(nvarchar(max), 0x{statement.encode('utf-16-le').hex()})"
    return f"exec (N'declare @fix nvarchar(max) = {text}; exec (@fix)');"


def _oracle(statement: str) -> str:
    text = _escaped(statement.replace("\\", "\\\\").replace("'", "''"), "\\")
    return f"begin execute immediate to_char(unistr('{text}')); end;\n/"


def _for_unknown_dialect(sql: str) -> str:
    """Comment the SQL out if it needs escapes, since a wrong escape could name another object."""
    if not _UNPRINTABLE.search(re.sub("[\n\t]", "", sql)):
        return sql
    return f"-- Not runnable as printed. `pumphouse check --json` has it: {printable(sql)}"


#: These have no escapes in names, so they run such a statement from a string.
_INDIRECT: dict[str, tuple[str, Callable[[str], str]]] = {
    "mysql": (rf"`[^`]*`|{_ESCAPED_LITERAL}", _mysql),
    "sqlserver": (rf"\[(?:[^\]]|\]\])*\]|{_LITERAL}", _sqlserver),
    "oracle": (rf"{_NAME}|{_LITERAL}", _oracle),
}
