"""An external runtime's reports, and what they say of it. No I/O."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, field_validator

from pumphouse.errors import PumphouseError
from pumphouse.external.specs import Label, RuntimeSpec
from pumphouse.monitoring.health import LAGGING_SECONDS, Cause, Health
from pumphouse.secrets import redact_message

Coverage: TypeAlias = Literal["not-bound", "unreported", "partially-reported", "fully-reported"]
ReporterState: TypeAlias = Literal["active", "standby", "rejected"]
Takeover: TypeAlias = Literal["awaited", "completed"]

_REPORTS_KEPT, _REPORTERS_KEPT = 200, 50
_CLOCK_SLACK_SECONDS = 300
_MAX_TEXT_LENGTH = 500


class Observation(BaseModel):
    """What a report says about one capture."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    capture: Label
    outcome: Literal["started", "captured", "idle", "failed"]
    #: Since its last report.
    changes: int = Field(default=0, ge=0, lt=2**63)
    checkpoint: str | None = Field(default=None, max_length=_MAX_TEXT_LENGTH)
    lag_seconds: float | None = Field(default=None, ge=0)
    error: str | None = Field(default=None, max_length=_MAX_TEXT_LENGTH)


class Report(BaseModel):
    """What a reporter sends: its observations of a runtime's captures."""

    model_config = ConfigDict(extra="forbid")

    report_id: Label
    reporter: Label
    edge_node: Label | None = None
    observed_at: AwareDatetime
    observations: list[Observation] = Field(max_length=1000)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:24]


class Seen(BaseModel):
    """The latest observation of a capture, with who sent it and when."""

    observation: Observation
    reporter: str
    edge_node: str | None
    #: Unix times, by the reporter's clock and by ours.
    observed_at: float
    received_at: float
    total_changes: int

    @field_validator("observation")
    @classmethod
    def _without_secrets(cls, observation: Observation) -> Observation:
        """Redact the texts. This runs when a report is stored, and again when it is read."""
        texts = {"error": observation.error, "checkpoint": observation.checkpoint}
        return observation.model_copy(
            update={
                key: text and redact_message(text)[:_MAX_TEXT_LENGTH] for key, text in texts.items()
            }
        )


class Reporter(BaseModel):
    edge_node: str | None
    at: float
    #: Why its last report was refused.
    refusal: str | None = None


class RuntimeRecord(BaseModel):
    """All that Redis keeps about a runtime, besides its settings."""

    format: Literal[1] = 1
    captures: dict[str, Seen] = {}
    reporters: dict[str, Reporter] = {}
    #: The latest reports' digests, by their ids.
    reports: dict[str, str] = {}
    #: The last reporter that was heard, and the one before it.
    holder: str | None = None
    former_holder: str | None = None


def is_new_report(spec: RuntimeSpec, record: RuntimeRecord, report: Report, now: float) -> bool:
    """Return False for a report that was accepted before. Raise for one that is refused."""
    if (report.edge_node or spec.edge_nodes) and report.edge_node not in spec.edge_nodes:
        raise PumphouseError(
            "unknown_edge_node", f"{report.edge_node} is not among this runtime's edge_nodes."
        )
    if foreign := {each.capture for each in report.observations} - set(spec.captures):
        cause = f"This runtime does not own the capture {min(foreign)}."
        raise PumphouseError("capture_not_owned", cause)
    if (digest := record.reports.get(report.report_id)) == report.digest:
        return False
    if digest:
        raise PumphouseError(
            "report_id_reused",
            f"Report {report.report_id} was accepted with another payload.",
            "Use a new id.",
        )
    at = report.observed_at.timestamp()
    if at > now + _CLOCK_SLACK_SECONDS:
        raise PumphouseError(
            "report_from_the_future",
            "It was observed more than 5 minutes from now.",
            "Set the reporter's clock.",
        )
    for each in report.observations:
        if (seen := record.captures.get(each.capture)) and at < seen.observed_at:
            raise PumphouseError("report_too_old", f"There is a newer report of {each.capture}.")
    return True


def take(record: RuntimeRecord, report: Report, now: float) -> None:
    """Add an accepted report to the record."""
    for each in report.observations:
        before = record.captures.get(each.capture)
        record.captures[each.capture] = Seen(
            observation=each,
            reporter=report.reporter,
            edge_node=report.edge_node,
            observed_at=report.observed_at.timestamp(),
            received_at=now,
            total_changes=each.changes + (before.total_changes if before else 0),
        )
    record.reports = dict(
        [*record.reports.items(), (report.report_id, report.digest)][-_REPORTS_KEPT:]
    )
    if record.holder != report.reporter:
        record.holder, record.former_holder = report.reporter, record.holder
    note_reporter(record, report, now, None)


def note_reporter(record: RuntimeRecord, report: Report, now: float, refusal: str | None) -> None:
    others = [each for each in record.reporters.items() if each[0] != report.reporter]
    latest = (report.reporter, Reporter(edge_node=report.edge_node, at=now, refusal=refusal))
    record.reporters = dict([*others, latest][-_REPORTERS_KEPT:])


@dataclass(frozen=True)
class CaptureView:
    name: str
    #: None if it has never been reported.
    freshness_seconds: float | None
    last: Seen | None
    #: False once its last report is stale, or no reporter has the lease.
    is_current: bool
    #: None unless it is current.
    lag_seconds: float | None


@dataclass(frozen=True)
class ReporterView:
    name: str
    state: ReporterState
    edge_node: str | None
    refusal: str | None


@dataclass(frozen=True)
class RuntimeView:
    coverage: Coverage
    takeover: Takeover | None
    captures: list[CaptureView]
    reporters: list[ReporterView]


def view(spec: RuntimeSpec, record: RuntimeRecord, holder: str | None, now: float) -> RuntimeView:
    """Return a runtime as operators see it. `holder` is the reporter that has the lease."""
    captures = []
    for name in spec.captures:
        seen = record.captures.get(name)
        age_seconds = round(now - min(seen.observed_at, seen.received_at), 1) if seen else None
        is_current = bool(holder) and age_seconds is not None and age_seconds <= spec.stale_seconds
        lag_seconds = seen.observation.lag_seconds if seen and is_current else None
        captures.append(CaptureView(name, age_seconds, seen, is_current, lag_seconds))
    reporters = [
        ReporterView(name, _reporter_state(each, name == holder), each.edge_node, each.refusal)
        for name, each in record.reporters.items()
    ]
    return RuntimeView(_coverage(captures), _takeover(record, holder), captures, reporters)


def _reporter_state(reporter: Reporter, holds_lease: bool) -> ReporterState:
    if holds_lease:
        return "active"
    return "rejected" if reporter.refusal else "standby"


def _coverage(captures: list[CaptureView]) -> Coverage:
    if not captures:
        return "not-bound"
    if all(each.last for each in captures):
        return "fully-reported"
    return "partially-reported" if any(each.last for each in captures) else "unreported"


def _takeover(record: RuntimeRecord, holder: str | None) -> Takeover | None:
    if record.holder and not holder:
        return "awaited"
    return "completed" if record.former_holder else None


def causes(
    name: str, spec: RuntimeSpec, record: RuntimeRecord, runtime: RuntimeView, now: float
) -> Iterator[Cause]:
    def cause(code: str, where: str, text: str, severity: Health = "attention") -> Cause:
        return Cause(severity, code, where, text, f"pumphouse status {name}")

    for each in runtime.captures:
        observation = each.last.observation if each.last else None
        if observation is None:
            yield cause("unreported", each.name, "No reporter has reported it yet.")
        elif observation.outcome == "failed":
            text = f"It has failed. {observation.error or ''}".strip()
            yield cause("capture_failed", each.name, text, "blocked")
        elif (each.freshness_seconds or 0) > spec.stale_seconds:
            text = f"Its last report is over {spec.stale_seconds:g} s old."
            yield cause("stale", each.name, text)
        elif (each.lag_seconds or 0) > LAGGING_SECONDS:
            yield cause("lagging", each.name, f"It is more than {LAGGING_SECONDS} s behind.")
    if runtime.coverage == "not-bound":
        yield Cause("attention", "not_bound", name, "It owns no capture.", "pumphouse apply FILE")
    if runtime.takeover == "awaited":
        text = f"The lease of {record.holder} has ended, and nobody has taken over."
        yield cause("takeover_awaited", name, text)
    for reporter, last in record.reporters.items():
        if last.refusal and now - last.at < spec.stale_seconds:
            text = f"A report of {reporter} was refused: {last.refusal}."
            yield cause("reporter_rejected", name, text)
