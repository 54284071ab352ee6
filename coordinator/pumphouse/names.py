"""Table names and patterns, in SQL spelling: unquoted parts fold to lower case."""

import re
import string
from dataclasses import dataclass
from fnmatch import fnmatchcase

_PART = r'\s*("(?:[^"\x00]|"")+"|[\w$*]+)\s*'
_PATTERN = re.compile(rf"(?:{_PART}\.)?{_PART}")
_TEMPLATE = re.compile(_PATTERN.pattern.replace("$*", "${}"))
_FIELD = re.compile(r"\{(pipeline|schema|table)\}")
_PLAIN = re.compile(r"[a-z_][a-z0-9_]*")
_FOLD = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def qualified(schema: str, name: str) -> str:
    """The name as a user would write it in a pipeline file."""
    return ".".join(
        part if _PLAIN.fullmatch(part) else '"' + part.replace('"', '""') + '"'
        for part in (schema, name)
    )


@dataclass(frozen=True)
class _Part:
    text: str
    wild: bool

    @classmethod
    def parse(cls, written: str) -> "_Part":
        if written.startswith('"'):
            return cls(written[1:-1].replace('""', '"'), wild=False)
        return cls(written.translate(_FOLD), wild="*" in written)

    def matches(self, name: str) -> bool:
        return fnmatchcase(name, self.text) if self.wild else name == self.text


class TablePattern:
    """One entry of `tables`. Outside quotes, `*` stands for any characters."""

    def __init__(self, written: str) -> None:
        found = _PATTERN.fullmatch(written)
        if not found:
            raise ValueError(
                f"{written!r} is not a table name. "
                'Write it as in SQL: orders, sales.*, public."Order Lines"'
            )
        self.written = written.strip()
        self._schema = _Part.parse(found[1] or "public")
        self._name = _Part.parse(found[2])

    @property
    def exact(self) -> tuple[str, str] | None:
        """The schema and name, unless this is a wildcard."""
        if self._schema.wild or self._name.wild:
            return None
        return self._schema.text, self._name.text

    def matches(self, schema: str, name: str) -> bool:
        return self._schema.matches(schema) and self._name.matches(name)


class TargetTemplate:
    """A sink's `target`: a name in SQL spelling, with {pipeline}, {schema} and {table} in it."""

    def __init__(self, written: str) -> None:
        found = _TEMPLATE.fullmatch(written)
        self._parts = (
            [_Part.parse(part or "public").text for part in found.groups()] if found else []
        )
        if not found or any(re.search("[{}]", _FIELD.sub("", part)) for part in self._parts):
            raise ValueError(
                f"{written[:200]!r} is not a target. Write a name such as {{schema}}.{{table}}, "
                "in which {pipeline}, {schema} and {table} are filled in"
            )
        self.written = written.strip()

    def fill(self, pipeline: str, schema: str, table: str) -> tuple[str, str]:
        fields = {"pipeline": pipeline, "schema": schema, "table": table}
        target_schema, name = (
            _FIELD.sub(lambda found: fields[found[1]], part) for part in self._parts
        )
        return target_schema, name
