"""Writes all six reports for a live pipeline, and checks a gate before promotion."""

import hashlib
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pumphouse.errors import PumphouseError
from pumphouse.monitoring.status import PipelineStatus
from pumphouse.positions import Position
from pumphouse.specs import type_of_scheme
from pumphouse_ops.evidence import certification, evolution, gate, observability, recovery
from pumphouse_ops.evidence.evolution import SchemaPolicy
from pumphouse_ops.evidence.inputs import Input
from pumphouse_ops.evidence.measuring import Measurements
from pumphouse_ops.evidence.observability import Metrics, Slo
from pumphouse_ops.evidence.recovery import RecoveryPolicy, Scenario
from pumphouse_ops.evidence.report import APPLY, Live, Report, Stream, Written, finding
from pumphouse_ops.operations import records

_GATE_SECONDS = 24 * 3600
#: A live pipeline applies a breaking change only with an approval, and then backfills the table.
LIVE_SCHEMA_POLICY = SchemaPolicy(
    allowed_compatibility_levels=["compatible", evolution.GOVERNED], allow_approved_narrowing=True
)


class _Fault(Input):
    kind: str
    bit: bool


class ChaosReport(Input):
    """The parts of a chaos run's report that can serve as recovery evidence."""

    outcome: str
    seed: int
    #: A report without this key is from a run on PostgreSQL.
    source: str = "postgres"
    violations: dict[str, str]
    sinks: list[str]
    faults: list[_Fault]


@dataclass(frozen=True)
class Rules:
    """The limits and policies by which the reports judge a pipeline."""

    slo: Slo
    recovery: RecoveryPolicy
    schema: SchemaPolicy


def write_chain(
    pipeline: PipelineStatus,
    sinks: list[str],
    measured: Measurements,
    chaos: ChaosReport | None,
    rules: Rules,
    began_at: float,
    folder: Path,
) -> list[Report]:
    """Write and return every report for the route to `sinks`, with the promotion gate last."""
    spec = records.spec_of(pipeline)
    types = sorted({spec.sinks[each].type for each in sinks})
    stream = Stream(
        source=spec.source.type,
        sink="_and_".join(types),
        strategy="cdc",
        source_dataset=",".join(spec.source.tables),
        target_dataset=",".join(f"{pipeline.name}.{each}" for each in sinks),
    )
    live = Live(
        pipeline=pipeline.name,
        pipeline_id=pipeline.id,
        settings_digest=_settings_digest(pipeline),
        collected_at=began_at,
    )
    if chaos and not (
        spec.source.type == type_of_scheme(chaos.source) and {*types} <= {"postgres", *chaos.sinks}
    ):
        measured.warnings.append("The chaos report is not of this route, so it does not count.")
        chaos = None
    certified = _certification(stream, measured)
    certified.live, certified.warnings = live, measured.warnings
    written, embedded = certification.write(certified, folder)
    upstream, reports = dict(written), [certified, embedded]

    def add(report: Report) -> None:
        report.live, report.upstream = live, dict(report.upstream)
        upstream[report.kind] = report.write(folder)
        reports.append(report)

    add(observability.assess(upstream, _metrics(measured), rules.slo))
    add(recovery.assess(upstream, _scenario(measured, chaos), rules.recovery))
    add(evolution.assess(upstream, measured.changes, rules.schema))
    final = gate.assess(upstream)
    final.warnings += measured.warnings
    add(final)
    return reports


def check_gate(written: Written, pipeline: PipelineStatus) -> None:
    """Raise unless this gate report may lift the pipeline's hold."""
    live, why = written.live, None
    if live is None:
        why = "was not measured on a live pipeline"
    elif live.pipeline_id != pipeline.id:
        why = f"is not that of this pipeline {pipeline.name}"
    elif not written.is_green:
        why = "is red"
    elif live.settings_digest != _settings_digest(pipeline):
        why = "was measured with other settings"
    elif live.collected_at < pipeline.measured_at:
        why = "is not the latest"
    elif time.time() - live.collected_at > _GATE_SECONDS:
        why = "is more than a day old"
    if why:
        remedy = f"Run: pumphouse evidence collect {pipeline.name} --drill --output-dir DIR"
        raise PumphouseError("gate_refused", f"The gate in {written.json_path} {why}.", remedy)


def _settings_digest(pipeline: PipelineStatus) -> str:
    """Hash the pipeline's settings. The hash is a slow one, since they may contain a password."""
    return hashlib.scrypt(
        pipeline.stored_spec.encode(), salt=pipeline.id.encode(), n=2**14, r=8, p=1, dklen=16
    ).hex()


def _hex(position: Position | None) -> str | None:
    return position and f"0x{position}"


def _certification(stream: Stream, measured: Measurements) -> Report:
    compared, start, end = measured.comparison, measured.start, measured.end
    kinds = compared.kinds if compared else None
    counts = {"tables": compared.tables, "rows": compared.rows} if compared else {}
    findings = [
        finding("cdc_snapshot_boundary.missing", bool(start), backfill_done_by=_hex(start)),
        finding(
            "cdc_window.invalid",
            start <= end if start and end else None,
            window_start=_hex(start),
            window_end=_hex(end),
        ),
        finding(
            "retention_preflight.window_not_available",
            measured.earliest <= start if start and measured.earliest else None,
            retention_min=_hex(measured.earliest),
        ),
        finding(
            "cdc_apply_correctness.mismatch",
            _equal(measured),
            differing_rows=compared and compared.differing,
            **counts,
        ),
        finding(
            "delete_semantics.mismatch",
            None if kinds is None else not kinds["extra"],
            extra_rows=None if kinds is None else kinds["extra"],
        ),
        finding(
            "typed_cdc_hash.mismatch",
            _equal(measured),
            method="checksums of each range, on both sides",
            **counts,
        ),
        finding(
            "schema_drift_governance.unapproved_change",
            None if measured.changes is None else not measured.waiting_changes,
            changes=len(measured.changes or ()),
            unapproved=measured.waiting_changes,
        ),
    ]
    metrics: dict[str, object] = {"events_seen": measured.watch and measured.watch.changes}
    if compared and kinds is not None:
        final_rows = compared.rows - kinds["missing"] + kinds["extra"]
        metrics |= {
            "expected_rows": compared.rows,
            # A comparison lists a limited number of keys, so beyond that the count is unknown.
            "final_rows": final_rows if compared.differing == kinds.total() else None,
            "deleted_keys_absent": not kinds["extra"],
        }
    return Report(APPLY, stream, findings, {"metrics": metrics})


def _equal(measured: Measurements) -> bool | None:
    """Return whether the sinks match the source, or None if that was not fully measured."""
    compared = measured.comparison
    if compared is None or (compared.unmeasured and not compared.differing):
        return None
    return not compared.differing


def _unbounded(measured: Measurements) -> bool:
    """Return whether the source was asked, and is not going to drop any log that is needed."""
    return bool(measured.retention and measured.end) and measured.retention_left_seconds is None


def _metrics(measured: Measurements) -> Metrics:
    watch, compared = measured.watch, measured.comparison
    return Metrics(
        captured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        lag_seconds=watch.lag_seconds if watch else None,
        freshness_seconds=watch.freshness_seconds if watch else None,
        retention_remaining_seconds=measured.retention_left_seconds,
        retention_unbounded=_unbounded(measured),
        events_per_second=round(watch.changes / watch.seconds, 2) if watch else None,
        caught_up=measured.end is not None,
        duplicate_events=compared.kinds["extra"] if compared else None,
        replayed_events=watch.replayed if watch else None,
        offset_commit_status={True: "committed", False: "pending", None: None}[measured.committed],
        last_committed_offset=_hex(measured.end),
    )


def _scenario(measured: Measurements, chaos: ChaosReport | None) -> Scenario:
    """Describe the recovery in the drill if there was one, or else in a chaos run."""
    drill, compared = measured.drill, measured.comparison
    facts: dict[str, object] = {"scenario_id": "none"}
    if drill:
        facts = {
            "scenario_id": "drill",
            "injected_at": drill.began_at,
            "failed_after_offset": _hex(drill.before),
            "recovered_offset": _hex(drill.after),
            "resume_completed": (drill.after or "") > (drill.before or ""),
            "repair_actions": drill.moves,
            "offset_committed_after_sink_commit": measured.ordered,
            "replayed_events": drill.replayed,
            "idempotent_replay_passed": _equal(measured),
            "partial_sink_commit_detected": compared and bool(compared.kinds["missing"]),
        }
    elif chaos and chaos.outcome != "inconclusive" and any(each.bit for each in chaos.faults):
        broken = chaos.violations.keys()
        facts = {
            "scenario_id": f"chaos-{chaos.seed}",
            "resume_completed": "not_recovered" not in broken
            and (chaos.outcome == "passed" or bool(broken)),
            "offset_committed_after_sink_commit": "lost" not in broken and measured.ordered,
            "idempotent_replay_passed": broken <= {"not_recovered", "lost", "torn"},
            "partial_sink_commit_detected": "torn" in broken,
        }
    if measured.watch:
        facts |= {
            "poison_events": measured.dead_letters,
            "quarantined_events": measured.dead_letters,
        }
    left = {
        "retention_remaining_seconds": measured.retention_left_seconds,
        "retention_unbounded": _unbounded(measured),
    }
    return Scenario.model_validate({"kind": "consumer_restart"} | facts | left)
