"""The next action for each blocker."""

BY_BLOCKER = {
    "cdc_apply_correctness.mismatch": (
        "Check the events' order, the unique key and the expected rows. "
        "Live, run `pumphouse verify --repair`."
    ),
    "typed_cdc_hash.mismatch": (
        'Give each value one type on both sides: 1 is not "1". '
        "Live, run `pumphouse verify --repair`."
    ),
    "delete_semantics.mismatch": (
        "A deleted key is still expected, or still at the sink. "
        "Correct the expected rows, or repair the sink."
    ),
    "cdc_snapshot_boundary.missing": "Give `snapshot_boundary`. Live, let the backfill finish.",
    "cdc_window.invalid": "Make boundary <= start <= end, with every event between start and end.",
    "retention_preflight.window_not_available": (
        "The source no longer has the window's start. Take a new snapshot, and keep the log longer."
    ),
    "schema_drift_governance.unapproved_change": (
        "Approve each schema change in the window: `pumphouse schema plan`."
    ),
    "cdc_lag_slo.exceeded": "Find the slow stage with `pumphouse status`, and let it catch up.",
    "cdc_freshness_slo.exceeded": "Resume or unblock the pipeline, and let it catch up.",
    "cdc_retention_risk.window_not_available": "Have the source keep its log for longer.",
    "cdc_offset_commit_health.not_committed": "Fix the sink whose checkpoint does not move.",
    "cdc_duplicate_replay_rate.exceeded": (
        "Find the cause of the repeats in `pumphouse history`, and measure again."
    ),
    "cdc_throughput_slo.too_low": "It is behind and barely moving. Fix the slow stage.",
    "cdc_restart_resume.not_resumed": (
        "Fix what kept it from going on after the fault, and repeat the drill."
    ),
    "cdc_offset_commit_ordering.unsafe": "Commit an offset only after the sink has committed.",
    "cdc_idempotent_replay_window.failed": (
        "A replay changed the result. Repair the sink, and repeat the drill."
    ),
    "cdc_partial_commit_repair.unrepaired": "Repair the sink: `pumphouse verify --repair`.",
    "cdc_poison_event_quarantine.missing": (
        'Set each refused row aside: `on_error = "dead_letter"`.'
    ),
    "cdc_retention_recovery_margin.too_low": (
        "Have the source keep its log for longer than a recovery takes."
    ),
    "cdc_schema_change_capture.invalid": (
        "Give the change an id, a supported kind, a source table and a source offset."
    ),
    "cdc_schema_compatibility.incompatible": (
        "Add first and remove later, or allow this level in the policy."
    ),
    "cdc_type_widening_safety.unsafe": (
        "Choose a type that holds every old value, "
        "or approve it with a backfill under `allow_approved_narrowing`."
    ),
    "cdc_target_ddl_dry_run.failed": (
        "Give the target's DDL, and make its dry run pass: `pumphouse schema plan`."
    ),
    "cdc_backfill_requirement.missing_plan": (
        "Say whether it needs a backfill and, if so, give `backfill_plan`."
    ),
    "cdc_breaking_change_gate.unapproved": (
        "Name who approves it: `pumphouse schema approve --by NAME`."
    ),
    "cdc_offset_schema_ordering.unsafe": (
        "Keep the offset before the change until the target has followed it."
    ),
    "cdc_offset_promotion_decision.blocked": "Clear the other blockers, and run the gate again.",
    "cdc_stream_identity_consistency.mismatch": (
        "Make every report for the same route and datasets."
    ),
}
BY_ENDING = {
    "missing": "Measure or supply it. Live recovery needs `--drill` or `--chaos-report`.",
    "not_passed": "Clear that report's own blockers, and make it again.",
    "stream_mismatch": BY_BLOCKER["cdc_stream_identity_consistency.mismatch"],
    "invalid_json": "Make that artifact again: it is not JSON.",
    "invalid_shape": "Name the artifact of that name, which is an object with `passed`.",
    "after_missing": "Give each insert and update its `after`.",
    "unsupported_operation": "Use insert, update or delete.",
}


def next_action(blocker: str) -> str:
    """Return the advice for a blocker, by its full code or else by the code's last part."""
    ending = blocker.partition(":")[0].rpartition(".")[2]
    return BY_BLOCKER.get(blocker) or BY_ENDING.get(ending, "See the report that raised it.")
