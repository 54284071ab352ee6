"""Judges what an event sink was given, against the record of what the source committed.

A change is taken as the arrival of one version of a row, the removal of one key, or both. That is
the same for every source and sink, though some give a change of key as a delete and an insert.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from pumphouse.consumer import Consumer
from pumphouse_ops.chaos.history import FILTERED_COLUMN, SCHEMA, Finding, History, Row, RowChange
from pumphouse_ops.chaos.tables import difference, format_row

_Event: TypeAlias = dict[str, Any]
_CHANGES = ("insert", "update", "delete")
#: The columns that name a row. Where a table has none of them, all of its columns do.
_KEY_COLUMNS = ("id", "transfer", "account")


class _Effect(NamedTuple):
    table: str
    removes: bool
    #: A key, or what tells one version of a row from all others.
    values: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        what = "the removal of" if self.removes else "the row"
        return f"{what} {format_row(dict(self.values))} of {self.table}"


class _Committed(NamedTuple):
    #: Its transaction's number. The rows that the source began with have 0.
    number: int
    change: RowChange
    #: A copy of its table may have brought it instead of an event.
    may_be_copied: bool


def judge(name: str, history: History) -> Iterator[Finding]:
    """Repeats may come late, but first arrivals must be in order and leave nothing out."""
    committed = _committed(name, history)
    yield from _judge_arrivals(name, history, committed)
    yield from _judge_changes(name, history, committed)
    yield from _judge_schemas(name, history)
    yield from _judge_copies(name, history)
    yield from _judge_rebuild(name, history)


def _key(row: Row) -> tuple[tuple[str, Any], ...]:
    return tuple((name, row[name]) for name in _KEY_COLUMNS if name in row) or _whole(row)


def _whole(row: Row) -> tuple[tuple[str, Any], ...]:
    return tuple(sorted(row.items()))


def _effects(change: RowChange) -> Iterator[_Effect]:
    table, before, after = change
    if before and (after is None or _key(before) != _key(after)):
        yield _Effect(table, True, _key(before))
    if after and "id" in after and "version" in after:
        # Its other columns can be unchanged, excluded, added or dropped.
        yield _Effect(table, False, (("id", after["id"]), ("version", after["version"])))
    elif after:
        yield _Effect(table, False, _whole(after))


def _committed(name: str, history: History) -> dict[_Effect, list[_Committed]]:
    found = defaultdict(list)
    for table, rows in history.initial.items():
        for change in (RowChange(table, None, row) for row in rows):
            for effect in _effects(change):
                found[effect].append(_Committed(0, change, True))
    for transaction in history.transactions:
        for change in transaction.changes:
            may_be_copied = history.may_copy(name, change.table, transaction.at)
            for effect in _effects(change):
                found[effect].append(_Committed(transaction.number, change, may_be_copied))
    return dict(found)


def _events(name: str, history: History) -> Iterator[tuple[_Event, str]]:
    return (
        (json.loads(text), ordering_key) for text, ordering_key in history.event_sinks[name].events
    )


def _change_of(event: _Event) -> RowChange:
    return RowChange(event["table"].removeprefix(f"{SCHEMA}."), event["before"], event["after"])


def _is_streamed(event: _Event) -> bool:
    return event["op"] in _CHANGES and event["committed_at"] is not None


def _judge_arrivals(
    name: str, history: History, committed: dict[_Effect, list[_Committed]]
) -> Iterator[Finding]:
    exactly_once = history.event_sinks[name].exactly_once
    first: dict[str, int] = {}
    reached: dict[str, str] = {}
    for event, ordering_key in _events(name, history):
        if event["op"] not in (*_CHANGES, "read"):
            continue
        known = [committed.get(effect, []) for effect in _effects(_change_of(event))]
        # A new column rule or a new copy changes what is sent of a change, and whether it is.
        is_steady = not any(each.may_be_copied for matches in known for each in matches)
        if error := _content_error(event, known, is_steady):
            yield "wrong_event", f"event {event['id']} {error}"
        content = hash(repr([event[field] for field in ("position", "op", "before", "after")]))
        if event["id"] in first:
            if exactly_once or (is_steady and content != first[event["id"]]):
                yield "repeated", f"event {event['id']} came twice"
        elif is_steady and _is_streamed(event):
            if event["position"] < reached.get(ordering_key, ""):
                yield "reordered", f"event {event['id']} came after {reached[ordering_key]}"
            reached[ordering_key] = event["position"]
        first.setdefault(event["id"], content)


def _content_error(event: _Event, known: list[list[_Committed]], is_steady: bool) -> str | None:
    table, before, after = _change_of(event)
    if event["op"] == "delete" and not _is_streamed(event):
        # A copy says so of a key that it looked for in vain.
        return None
    if not (known and all(known)):
        return f"has {format_row(after or before or {})}, which {table} never had"
    if after is None:
        return None
    actual = known[-1][0].change
    for column, value in (actual.after or {}).items():
        if column in after:
            if after[column] != value:
                return (
                    f"has {format_row({column: after[column]})} for {format_row({column: value})}"
                )
        elif column in event["unchanged"]:
            if not actual.before or actual.before.get(column) != value:
                return f"calls {column} unchanged, though it changed"
        elif is_steady and _is_streamed(event):
            return f"lacks {column}"
    return None


def _judge_changes(
    name: str, history: History, committed: dict[_Effect, list[_Committed]]
) -> Iterator[Finding]:
    """Each change must have come at one position, and positions must be in commit order."""
    positions: dict[_Effect, set[str]] = defaultdict(set)
    for event, _ in _events(name, history):
        if _is_streamed(event):
            for effect in _effects(_change_of(event)):
                positions[effect].add(event["position"])
    arrivals = []
    for effect, matches in committed.items():
        count = len(positions[effect])
        if effect.table not in history.event_sinks[name].tables:
            continue
        if count < sum(not each.may_be_copied for each in matches):
            yield "lost", f"no event had {effect}, from transaction {matches[-1].number}"
        elif count > len(matches):
            yield "repeated", f"{effect} came at {count} positions"
        elif count == len(matches) == 1:
            arrivals.append((min(positions[effect]), matches[0].number))
    for (_, earlier), (_, later) in pairwise(sorted(arrivals)):
        if later < earlier:
            yield "reordered", f"transaction {earlier} has a position before that of {later}"


def _judge_schemas(name: str, history: History) -> Iterator[Finding]:
    """DDL leaves a table's first columns alone, so only a column rule takes one away."""
    for event, _ in _events(name, history):
        if event["op"] == "schema":
            table, columns = _change_of(event).table, event["columns"]
            for column in (*columns["dropped"], *columns["renamed"]):
                is_original = any(column in row for row in history.initial.get(table, [])[:1])
                if is_original and f"{table}.{column}" != FILTERED_COLUMN:
                    yield "wrong_event", f"event {event['id']} says that {table}.{column} is gone"


def _rereads(name: str, history: History) -> set[str]:
    """The positions of chunks that follow up a change of key which omitted TOAST values.

    Such a chunk may have other rows too, which were changing while it was read.
    """
    moved, positions = set(), set()
    for event, _ in _events(name, history):
        table, before, after = _change_of(event)
        if before and after and event["unchanged"] and _key(before) != _key(after):
            moved.add((table, _key(after)))
        elif not _is_streamed(event) and (table, _key(after or before or {})) in moved:
            positions.add(event["position"])
    return positions


def _judge_copies(name: str, history: History) -> Iterator[Finding]:
    sink, rereads, start = history.event_sinks[name], _rereads(name, history), 0
    seen: set[str] = set()
    unread = {(table, _key(row)) for table, rows in history.initial.items() for row in rows}
    for snapshot in history.snapshots:
        end = snapshot.event_counts[name]
        for event in (json.loads(text) for text, _ in sink.events[start:end]):
            if event["op"] not in ("read", "gap", "truncate") or event["id"] in seen:
                continue
            seen.add(event["id"])
            table, _, row = _change_of(event)
            unread.discard((table, _key(row or {})))
            expected = sink.may_copy_again or (name, table) in snapshot.copies
            if not (expected or (row and event["position"] in rereads)):
                yield "copied_again", f"{table} was read again after {snapshot.after}"
        start = end
    # A row that was there from first to last can only have come with the first copy.
    for table, rows in history.snapshots[-1].source.items():
        for row in rows:
            if table in sink.tables and (table, _key(row)) in unread:
                yield "lost", f"no copy of {table} had {format_row(row)}"


def _judge_rebuild(name: str, history: History) -> Iterator[Finding]:
    sink, consumer, start = history.event_sinks[name], Consumer(), 0
    for snapshot in history.snapshots:
        end = snapshot.event_counts[name]
        for text, _ in sink.events[start:end]:
            consumer.apply(json.loads(text))
        start = end
        for table in sorted(snapshot.source.keys() & sink.tables):
            if mismatch := difference(snapshot.source[table], consumer.rows(f"{SCHEMA}.{table}")):
                yield "not_rebuilt", f"{table}, after {snapshot.after}: {mismatch}"
