"""Recovery: did the stream come through a fault unharmed?"""

from typing import Annotated, Literal

from pumphouse.specs import ANY_CASE
from pumphouse_ops.evidence.inputs import (
    Amount,
    Count,
    Input,
    OptionalOffset,
    Policy,
    Word,
    offset_number,
)
from pumphouse_ops.evidence.observability import at_most
from pumphouse_ops.evidence.report import RECOVERY, Report, Upstream, finding

_Kind = Literal[
    "consumer_restart",
    "partial_sink_commit",
    "offset_commit_failed",
    "duplicate_replay",
    "poison_event",
    "retention_window_pressure",
]


class Scenario(Input):
    """A fault, and what was observed of the recovery from it."""

    scenario_id: str
    kind: Annotated[_Kind, ANY_CASE]
    injected_at: str | None = None
    failed_after_offset: OptionalOffset = None
    recovered_offset: OptionalOffset = None
    resume_completed: bool | None = None
    sink_commit_state: Word | None = None
    offset_commit_state: Word | None = None
    offset_committed_after_sink_commit: bool | None = None
    partial_sink_commit_detected: bool | None = None
    partial_sink_commit_repaired: bool = False
    repair_actions: list[str] = []
    replayed_events: Count | None = None
    duplicate_events: Count | None = None
    idempotent_replay_passed: bool | None = None
    poison_events: Count | None = None
    quarantined_events: Count = 0
    retention_remaining_seconds: Amount | None = None
    recovery_margin_seconds: Amount | None = None
    retention_unbounded: bool = False


class RecoveryPolicy(Policy):
    """What the recovery report demands."""

    min_recovery_margin_seconds: Amount = 900


def assess(upstream: Upstream, seen: Scenario, policy: RecoveryPolicy) -> Report:
    def facts(*names: str) -> dict[str, object]:
        return seen.model_dump(include=set(names))

    # A scenario that ran to its end may omit these two, unless they are the fault that it tests.
    was_completed = seen.resume_completed is not None
    partial, poison = seen.partial_sink_commit_detected, seen.poison_events
    if partial is None and was_completed and seen.kind != "partial_sink_commit":
        partial = False
    if poison is None and was_completed and seen.kind != "poison_event":
        poison = 0
    partial = seen.sink_commit_state in ("partial", "failed") or partial
    offsets = [
        offset_number(each)
        for each in (seen.failed_after_offset, seen.recovered_offset)
        if each is not None
    ]
    repaired = seen.partial_sink_commit_repaired
    ahead = seen.offset_commit_state == "committed" and not (
        repaired or seen.sink_commit_state in (None, "committed")
    )
    spans = seen.recovery_margin_seconds, seen.retention_remaining_seconds
    margin = min((each for each in spans if each is not None), default=None)
    findings = [
        finding(
            "cdc_restart_resume.not_resumed",
            offsets == sorted(offsets) and seen.resume_completed,
            **facts("failed_after_offset", "recovered_offset"),
        ),
        finding(
            "cdc_offset_commit_ordering.unsafe",
            not ahead and seen.offset_committed_after_sink_commit,
            **facts("sink_commit_state", "offset_commit_state"),
        ),
        finding(
            "cdc_idempotent_replay_window.failed",
            seen.idempotent_replay_passed,
            **facts("replayed_events", "duplicate_events"),
        ),
        finding(
            "cdc_partial_commit_repair.unrepaired",
            None if partial is None else repaired or not partial,
            detected=partial,
            **facts("repair_actions"),
        ),
        finding(
            "cdc_poison_event_quarantine.missing",
            at_most(poison, seen.quarantined_events),
            **facts("poison_events", "quarantined_events"),
        ),
        finding(
            "cdc_retention_recovery_margin.too_low",
            (margin is None and seen.retention_unbounded)
            or at_most(policy.min_recovery_margin_seconds, margin),
            margin_seconds=margin,
            unbounded=seen.retention_unbounded,
        ),
    ]
    return Report.after(RECOVERY, upstream, findings, scenario=seen, policy=policy)
