"""Takes excluded fields out of the MongoDB document in a dead letter.

The source does this for new changes, but a dead letter may be older than the rule.
"""

import json
from dataclasses import dataclass
from typing import Any

from pumphouse.changes import NULL, UNCHANGED, Row, row_of, values_of
from pumphouse.names import ColumnPattern
from pumphouse.specs import PipelineSpec
from pumphouse_workers.events.event import Event
from pumphouse_workers.sources.read_only.selection import without_fields


@dataclass(frozen=True)
class _Number:
    """A JSON number as it was written, since a float would lose digits."""

    text: str


def without_excluded_fields(event: Event, spec: PipelineSpec) -> Event:
    """Return the event without the fields that `exclude_columns` names, if it has a document."""
    table = event.table
    if not table.has_documents:
        return event
    rules = list(map(ColumnPattern, spec.source.exclude_columns))

    def is_excluded(path: str) -> bool:
        return any(rule.takes(table, path) for rule in rules)

    def stripped(text: bytes) -> bytes:
        if text in (NULL, UNCHANGED):
            return text
        document = json.loads(text, parse_float=_Number, parse_int=_Number, parse_constant=_Number)
        kept = without_fields(document, is_excluded)
        # Debezium's documents may hold a lone surrogate, which JSON has only as an escape.
        return text if kept == document else _as_json(kept).encode(errors="backslashreplace")

    def stripped_row(row: Row) -> Row:
        # The document is the only JSON column, and a mask would have made it text.
        return row and row_of(
            stripped(value) if column.type == "json" else value
            for column, value in zip(table.columns, values_of(row), strict=True)
        )

    return event._replace(old=stripped_row(event.old), new=stripped_row(event.new))


def _as_json(value: Any) -> str:
    if isinstance(value, dict):
        members = [f"{_as_json(name)}:{_as_json(member)}" for name, member in value.items()]
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_as_json, value))}]"
    return value.text if isinstance(value, _Number) else json.dumps(value, ensure_ascii=False)
