"""Observability: does the stream keep its service levels?"""

from pumphouse_ops.evidence.inputs import Amount, Count, Input, OptionalOffset, Policy, Word
from pumphouse_ops.evidence.report import OBSERVABILITY, Report, Upstream, finding

#: A stream with no more lag than this keeps up, however little it has to do.
_CAUGHT_UP_SECONDS = 1


class Metrics(Input):
    """What was observed of a stream. None means that it was not measured."""

    captured_at: str | None = None
    lag_seconds: Amount | None = None
    freshness_seconds: Amount | None = None
    retention_remaining_seconds: Amount | None = None
    #: The source was asked, and is not going to drop any log that is needed.
    retention_unbounded: bool = False
    events_per_second: Amount | None = None
    #: It was seen to deliver all that there was, however little.
    caught_up: bool = False
    duplicate_events: Count | None = None
    replayed_events: Count | None = None
    offset_commit_status: Word | None = None
    last_committed_offset: OptionalOffset = None


class Slo(Policy):
    """The service levels that a stream must keep."""

    max_lag_seconds: Amount = 300
    max_freshness_seconds: Amount = 600
    min_retention_remaining_seconds: Amount = 1800
    max_duplicate_events: Count = 0
    max_replayed_events: Count = 0
    min_events_per_second: Amount = 1


def at_most(low: float | None, high: float | None) -> bool | None:
    """Return whether `low <= high`, or None if either was not measured."""
    return None if low is None or high is None else low <= high


def assess(upstream: Upstream, seen: Metrics, slo: Slo) -> Report:
    left, status = seen.retention_remaining_seconds, seen.offset_commit_status
    retained = at_most(slo.min_retention_remaining_seconds, left)
    fast = at_most(slo.min_events_per_second, seen.events_per_second)
    idle = fast is False and bool(seen.caught_up or at_most(seen.lag_seconds, _CAUGHT_UP_SECONDS))
    findings = [
        finding(
            "cdc_lag_slo.exceeded",
            at_most(seen.lag_seconds, slo.max_lag_seconds),
            lag_seconds=seen.lag_seconds,
            limit=slo.max_lag_seconds,
        ),
        finding(
            "cdc_freshness_slo.exceeded",
            at_most(seen.freshness_seconds, slo.max_freshness_seconds),
            freshness_seconds=seen.freshness_seconds,
            limit=slo.max_freshness_seconds,
        ),
        finding(
            "cdc_retention_risk.window_not_available",
            (left is None and seen.retention_unbounded) or retained,
            remaining_seconds=left,
            unbounded=seen.retention_unbounded,
            least=slo.min_retention_remaining_seconds,
        ),
        finding(
            "cdc_offset_commit_health.not_committed",
            None if status is None else status == "committed",
            status=status,
            offset=seen.last_committed_offset,
        ),
        finding(
            "cdc_duplicate_replay_rate.exceeded",
            at_most(seen.duplicate_events, slo.max_duplicate_events)
            and at_most(seen.replayed_events, slo.max_replayed_events),
            duplicate_events=seen.duplicate_events,
            replayed_events=seen.replayed_events,
        ),
        finding(
            "cdc_throughput_slo.too_low",
            idle or fast,
            events_per_second=seen.events_per_second,
            idle=idle,
            least=slo.min_events_per_second,
        ),
    ]
    return Report.after(OBSERVABILITY, upstream, findings, metrics=seen, slo_profile=slo)
