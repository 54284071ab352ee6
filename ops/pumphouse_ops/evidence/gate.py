"""The promotion gate: are the five other reports green, and about one stream?"""

from pumphouse_ops.evidence.report import (
    APPLY,
    GATE,
    HANDOFF,
    OBSERVABILITY,
    RECOVERY,
    SCHEMA,
    Report,
    Upstream,
    finding,
)

_GATES = {
    APPLY: "apply",
    HANDOFF: "handoff",
    OBSERVABILITY: "observability",
    RECOVERY: "recovery",
    SCHEMA: "schema_evolution",
}


def assess(upstream: Upstream) -> Report:
    """Return the gate report. It counts as live only if all five come from one measurement."""
    findings = [
        finding(
            f"cdc_{name}_gate.not_passed", upstream[kind].is_green, report=upstream[kind].json_path
        )
        for kind, name in _GATES.items()
    ]
    streams = {each.stream for each in upstream.values()}
    ids = sorted(each.described["stream_id"] for each in streams)
    findings.append(
        finding("cdc_stream_identity_consistency.mismatch", len(streams) == 1, streams=ids)
    )
    ready = not any(each.blockers for each in findings)
    findings.append(finding("cdc_offset_promotion_decision.blocked", ready, promote_offsets=ready))
    report = Report.after(GATE, upstream, findings, production_ready=ready, promote_offsets=ready)
    lives = {each.live for each in upstream.values()}
    report.live = lives.pop() if len(lives) == 1 else None
    if report.live is None:
        report.warnings.append(
            "Not all of it was measured in one `evidence collect`, so it cannot lift a hold."
        )
    return report
