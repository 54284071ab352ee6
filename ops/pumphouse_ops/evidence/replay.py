"""Runs a fixture's events through the code with which a delivery skips and merges changes."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from pydantic import Field

from pumphouse import positions
from pumphouse.changes import (
    DELETE,
    INSERT,
    NULL,
    UPDATE,
    Batch,
    Change,
    row_of,
    values_of,
)
from pumphouse.tables import Column, Table
from pumphouse_ops.evidence.inputs import Input, Offset, Word, offset_number
from pumphouse_workers.delivery.continuity import Verdict, judge
from pumphouse_workers.tables.compaction import NetEffect

Record: TypeAlias = dict[str, Any]
canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
#: Keys and rows travel as their JSON, so they keep their types.
_TABLE = Table("", "fixture", (Column("key", "json"), Column("row", "json")), key=(0,))


class Event(Input):
    """One change in a fixture."""

    operation: Word
    position: Offset
    sequence: int = 0
    key: Record = Field(default_factory=dict)
    before: Record = Field(default_factory=dict)
    after: Record = Field(default_factory=dict)

    @property
    def id(self) -> bytes:
        return hashlib.sha256(canonical(vars(self)).encode()).digest()

    @property
    def old_row(self) -> Record:
        """A record that has the key that the row had before this event."""
        return self.after | self.key | self.before


@dataclass
class Outcome:
    """The rows after a replay, and counts of what it did."""

    #: Each as JSON, by its key's JSON.
    rows: dict[bytes, bytes]
    applied: Counter[str] = field(default_factory=Counter)
    duplicates: int = 0
    #: The keys that were last deleted, or moved away from.
    deleted: set[bytes] = field(default_factory=set)


def key_json(record: Record, unique_key: Sequence[str]) -> bytes:
    return canonical([record[name] for name in unique_key]).encode()


def by_key(records: Iterable[Record], unique_key: Sequence[str]) -> dict[bytes, bytes]:
    return {key_json(each, unique_key): canonical(each).encode() for each in records}


def replay(
    unique_key: Sequence[str], initial: Iterable[Record], events: Iterable[Event]
) -> Outcome:
    """Apply the events to the initial rows in commit order, skipping repeats."""
    outcome = Outcome(by_key(initial, unique_key))
    effect = NetEffect(_TABLE, _changes(unique_key, _taken(events, outcome), outcome))
    for key in effect.deletes:
        outcome.rows.pop(key, None)
    for key, row in (effect.upserts | effect.inserts).items():
        outcome.rows[key] = values_of(row)[1]
    return outcome


def _taken(events: Iterable[Event], outcome: Outcome) -> Iterator[Event]:
    """Yield the events in commit order, without repeats.

    A repeated event is given its first position again, as when a source's log is read twice.
    """
    numbers: dict[bytes, int] = {}
    applied = positions.boundary(1, 0)
    for event in sorted(events, key=lambda each: (offset_number(each.position), each.sequence)):
        number = numbers.setdefault(event.id, len(numbers))
        batch = Batch(positions.boundary(1, number), positions.boundary(1, number + 1))
        if judge(batch, applied, if_missing=Verdict.RESET) is Verdict.TAKE:
            applied = batch.through
            outcome.applied[event.operation] += 1
            yield event
        else:
            outcome.duplicates += 1


def _changes(
    unique_key: Sequence[str], events: Iterable[Event], outcome: Outcome
) -> Iterator[Change]:
    """Yield the events as a source would log them: an insert only for a key that is not there."""
    present = set(outcome.rows)
    for event in events:
        new = b"" if event.operation == "delete" else key_json(event.key | event.after, unique_key)
        old = new if event.operation == "insert" else key_json(event.old_row, unique_key)
        if old != new:
            present.discard(old)
            outcome.deleted.add(old)
            yield DELETE, 0, 0, row_of([old, NULL]), b""
        if new:
            op = UPDATE if new in present else INSERT
            present.add(new)
            outcome.deleted.discard(new)
            yield op, 0, 0, b"", row_of([new, canonical(event.after).encode()])
