"""Apply certification: do a window's events give the rows that are expected?"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from pumphouse_ops.evidence import handoff
from pumphouse_ops.evidence.inputs import Input, Names, OptionalOffset, offset_number
from pumphouse_ops.evidence.replay import Event, Record, by_key, replay
from pumphouse_ops.evidence.report import APPLY, HANDOFF, Finding, Report, Stream, Upstream, finding

_OPERATIONS = ("insert", "update", "delete")


class _SchemaChange(Input):
    approved: bool | None = None
    approved_by: Names = []


class Fixture(Input):
    """A window of change events, with the rows before it and the rows expected after it."""

    unique_key: Names = Field(min_length=1)
    snapshot_boundary: OptionalOffset = None
    window_start: OptionalOffset = None
    window_end: OptionalOffset = None
    retention_min: OptionalOffset = None
    initial_rows: list[Record] = []
    events: list[Event]
    expected_rows: list[Record]
    schema_changes: list[_SchemaChange] = []

    @model_validator(mode="after")
    def _has_its_keys(self) -> Self:
        for name in ("initial_rows", "expected_rows"):
            rows = getattr(self, name)
            for number, row in enumerate(rows):
                self._check_key(row, name, number)
            if len(by_key(rows, self.unique_key)) < len(rows):
                raise ValueError(f"{name} has two rows with one key")
        for number, each in enumerate(self.events):
            if not _fault(each):
                row = each.old_row if each.operation == "delete" else each.key | each.after
                self._check_key(row, "events", number)
        for number, each in enumerate(self.events):
            if each.operation == "insert" and any(
                each.key.get(name, value) != value for name, value in each.after.items()
            ):
                raise ValueError(f"events[{number}].key is not that of its after")
        return self

    def _check_key(self, row: Record, name: str, number: int) -> None:
        if lacking := [column for column in self.unique_key if column not in row]:
            raise ValueError(f"{name}[{number}] lacks the key column {min(lacking)[:100]}")


def _fault(event: Event) -> str | None:
    """Return the blocker for an event that cannot be replayed, or None."""
    if event.operation not in _OPERATIONS:
        return f"cdc_event.unsupported_operation:{event.operation[:40]}"
    if event.operation != "delete" and not event.after:
        return f"cdc_event.{event.operation}.after_missing"
    return None


def certify(stream: Stream, fixture: Fixture) -> Report:
    """Replay a fixture's events, and report whether they give the expected rows."""
    key, events = fixture.unique_key, fixture.events
    faults = sorted(set(filter(None, map(_fault, events))))[:20]
    outcome = replay(key, fixture.initial_rows, (each for each in events if not _fault(each)))
    final, expected = outcome.rows, by_key(fixture.expected_rows, key)
    hashes = {"source_hash": row_hash(expected), "sink_hash": row_hash(final)}
    counts = {"final_rows": len(final), "expected_rows": len(expected)}
    absent = outcome.deleted.isdisjoint(final) and outcome.deleted.isdisjoint(expected)
    differing = sorted({each.decode() for each, _ in final.items() ^ expected.items()})
    mismatch = ["cdc_apply_correctness.mismatch"] if differing else []
    unapproved = sum(
        not (each.approved_by if each.approved is None else each.approved)
        for each in fixture.schema_changes
    )
    findings = [
        *_window(fixture),
        Finding(
            "cdc_apply_correctness",
            faults + mismatch,
            counts | {"differing_rows": len(differing), "first_keys": differing[:10]},
        ),
        finding("delete_semantics.mismatch", absent, deleted_keys=len(outcome.deleted)),
        finding("typed_cdc_hash.mismatch", hashes["source_hash"] == hashes["sink_hash"], **hashes),
        finding(
            "schema_drift_governance.unapproved_change",
            not unapproved,
            changes=len(fixture.schema_changes),
            unapproved=unapproved,
        ),
    ]
    metrics = {
        "events_seen": len(events),
        "events_applied": outcome.applied.total(),
        "duplicate_events": outcome.duplicates,
        **{f"{each}_events": outcome.applied[each] for each in _OPERATIONS},
        "deleted_keys_absent": absent,
    }
    warnings = [] if events else ["The fixture has no event, so it shows little."]
    return Report(
        APPLY, stream, findings, {"metrics": metrics | counts | hashes}, warnings=warnings
    )


def row_hash(rows: dict[bytes, bytes]) -> str:
    """Return the SHA-256 of the rows as one JSON list, sorted by their keys as text."""
    ordered = sorted(rows, key=lambda key: (list(map(str, json.loads(key))), key))
    return hashlib.sha256(b"[%b]" % b",".join(map(rows.__getitem__, ordered))).hexdigest()


def _window(fixture: Fixture) -> Sequence[Finding]:
    """Check that the window follows the snapshot, contains every event, and is still in the log."""
    written = fixture.model_dump(
        include={"snapshot_boundary", "window_start", "window_end", "retention_min"}
    )
    boundary, start, end, earliest = (
        None if each is None else offset_number(each) for each in written.values()
    )
    valid = start is not None and end is not None and (boundary or 0) <= start <= end
    span = range(start or 0, (end or 0) + 1)
    outside = sum(offset_number(each.position) not in span for each in fixture.events)
    retained = earliest is not None and start is not None and earliest <= start
    return [
        finding(
            "cdc_snapshot_boundary.missing",
            boundary is not None,
            snapshot_boundary=fixture.snapshot_boundary,
        ),
        finding(
            "cdc_window.invalid",
            valid and not outside,
            window_start=fixture.window_start,
            window_end=fixture.window_end,
            events_outside=outside,
        ),
        finding(
            "retention_preflight.window_not_available",
            retained,
            retention_min=fixture.retention_min,
        ),
    ]


def write(report: Report, folder: Path) -> tuple[Upstream, Report]:
    """Write a certification and the handoff report that it embeds.

    Returns both as later reports see them, and the handoff report itself.
    """
    inner = folder / "handoff"
    report.more["handoff_json_path"] = inner / f"{HANDOFF.file}.json"
    written = report.write(folder)
    embedded = handoff.assess(report.stream, report.evidence_paths(folder))
    return {APPLY: written, HANDOFF: embedded.write(inner)}, embedded
