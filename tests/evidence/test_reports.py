import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pumphouse import BadInput
from pumphouse_ops.evidence import (
    advice,
    certification,
    evolution,
    gate,
    handoff,
    inputs,
    observability,
    recovery,
)
from pumphouse_ops.evidence.certification import Fixture
from pumphouse_ops.evidence.report import (
    APPLY,
    HANDOFF,
    OBSERVABILITY,
    RECOVERY,
    SCHEMA,
    Stream,
    Written,
)
from tests.support.rig import ROOT

EXAMPLES = ROOT / "docs/evidence"
DOCS = (ROOT / "docs/evidence.md").read_text()
STREAM = Stream(
    source="mssql",
    sink="clickhouse",
    strategy="cdc",
    source_dataset="dbo.orders",
    target_dataset="analytics.orders",
)
GREEN = Written(schema_version="", stream=STREAM, passed=True)
UPSTREAM = dict.fromkeys((APPLY, HANDOFF, OBSERVABILITY, RECOVERY, SCHEMA), GREEN)


def example(name):
    return json.loads((EXAMPLES / f"{name}.json").read_text())


FIXTURE = example("fixture")
INSERT, UPDATE, DELETE = EVENTS = FIXTURE["events"]
PAID, NEW = FIXTURE["expected_rows"]


def certify(**changed):
    return certification.certify(STREAM, Fixture.model_validate(FIXTURE | changed))


def test_the_documented_chain_is_green_and_the_same_however_its_files_are_saved(tmp_path):
    script = re.findall(r"```sh\n(.*?)```", DOCS, re.DOTALL)[1]
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    outputs = []
    for folder in (tmp_path / "clean", tmp_path / "windows"):
        shutil.copytree(EXAMPLES, folder)
        for path in folder.iterdir() if folder.name == "windows" else ():
            text = json.dumps(json.loads(path.read_text()), indent=1, sort_keys=True)
            path.write_text(text, "utf-8-sig", newline="\r\n")
        subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, check=True)
        outputs.append(
            {e.relative_to(folder): e.read_bytes() for e in (folder / "out").rglob("*.*")}
        )
    assert outputs[0] == outputs[1]
    report = json.loads(outputs[0][Path("out/cdc_apply_certification.json")])
    assert (
        report["metrics"]["sink_hash"]
        == "dd37cf8e5717032cf26339659c3c5d0cb74d89e3a2e6d1a0213c3c41d7f85d74"
    )
    assert report["stream"]["stream_id"] == "mssql_to_clickhouse__cdc__dbo_orders__analytics_orders"
    final = json.loads(outputs[0][Path("out/cdc_promotion_gate.json")])
    assert (final["promote_offsets"], final["evidence_status"]) == (True, "UNVERIFIED")


def test_the_runbook_has_every_blocker():
    assert all(f"`{name}` | {text}" in DOCS for name, text in advice.BY_BLOCKER.items())
    assert all(f"`….{name}` | {text}" in DOCS for name, text in advice.BY_ENDING.items())


DIFFERENT = "cdc_apply_correctness.mismatch typed_cdc_hash.mismatch"


@pytest.mark.parametrize(
    ("changed", "blockers"),
    [
        ({"expected_rows": [PAID | {"order_id": "1"}, NEW]}, DIFFERENT),
        (
            {"expected_rows": [PAID, NEW, DELETE["before"]]},
            f"{DIFFERENT} delete_semantics.mismatch",
        ),
        ({"snapshot_boundary": ""}, "cdc_snapshot_boundary.missing"),
        ({"snapshot_boundary": "18"}, "cdc_window.invalid"),
        ({"window_end": "0/12"}, "cdc_window.invalid"),
        ({"retention_min": 18}, "retention_preflight.window_not_available"),
        ({"schema_changes": [{"approved": True}, {}]}, "schema_drift_governance.unapproved_change"),
        ({"events": [*EVENTS, UPDATE | {"after": None}]}, "cdc_event.update.after_missing"),
        (
            {"events": [*EVENTS, UPDATE | {"operation": "merge"}]},
            "cdc_event.unsupported_operation:merge",
        ),
    ],
)
def test_what_blocks_a_certification(changed, blockers):
    assert sorted(certify(**changed).blockers) == sorted(blockers.split())


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["insert", "update", "delete"]), st.integers(1, 3), st.integers(1, 3)
        )
    ),
    st.randoms(),
)
def test_any_window_gives_what_applying_it_in_order_gives(script, random):
    rows, events = {1: {"order_id": 1}}, []
    for number, (operation, key, moved) in enumerate(script):
        after = {"order_id": moved if operation == "update" else key, "n": number}
        rows.pop(key, None)
        rows |= {} if operation == "delete" else {after["order_id"]: after}
        event = {
            "operation": operation,
            "position": 17,
            "sequence": number,
            "key": {"order_id": key},
        }
        events.append(event | ({} if operation == "delete" else {"after": after}))
    again = events[: len(events) // 2]
    shuffled = random.sample(events + again, len(events + again))
    report = certify(
        initial_rows=[{"order_id": 1}], events=shuffled, expected_rows=list(rows.values())
    )
    assert (report.blockers, report.more["metrics"]["duplicate_events"]) == ([], len(again))


def test_what_blocks_a_handoff(tmp_path):
    report = certify()
    report.write(tmp_path)
    paths = report.evidence_paths(tmp_path)
    other = json.loads(paths["cdc_window"].read_text())
    other["stream"]["sink"] = "postgres"
    contents = {
        "{": "cdc_window.invalid_json",
        "[]": "cdc_window.invalid_shape",
        '{"passed": false}': "cdc_window.not_passed",
        '{"passed": true, "blockers": ["own"]}': "own",
        json.dumps(other): "cdc_handoff.stream_mismatch",
    }
    for text, blocker in contents.items():
        paths["cdc_window"].write_text(text)
        found = handoff.assess(STREAM, paths)
        assert (found.blockers, found.more["level"]) == ([blocker], "degraded")
    assert handoff.assess(STREAM, {}).blockers == [f"{name}.missing" for name in handoff.ARTIFACTS]


@pytest.mark.parametrize(
    ("changed", "blocker"),
    [
        ({"lag_seconds": 301}, "cdc_lag_slo.exceeded"),
        ({"lag_seconds": None}, "cdc_lag_slo.missing"),
        ({"freshness_seconds": 601}, "cdc_freshness_slo.exceeded"),
        ({"retention_remaining_seconds": 1799}, "cdc_retention_risk.window_not_available"),
        ({"offset_commit_status": "pending"}, "cdc_offset_commit_health.not_committed"),
        ({"duplicate_events": 1}, "cdc_duplicate_replay_rate.exceeded"),
        ({"events_per_second": 0}, "cdc_throughput_slo.too_low"),
        ({"events_per_second": 0, "lag_seconds": 0}, ""),
    ],
)
def test_what_blocks_observability(changed, blocker):
    metrics = observability.Metrics(**example("metrics") | changed)
    assert observability.assess(UPSTREAM, metrics, observability.Slo()).blockers == blocker.split()


@pytest.mark.parametrize(
    ("changed", "blocker"),
    [
        ({"resume_completed": False}, "cdc_restart_resume.not_resumed"),
        ({"offset_committed_after_sink_commit": False}, "cdc_offset_commit_ordering.unsafe"),
        ({"sink_commit_state": "pending"}, "cdc_offset_commit_ordering.unsafe"),
        ({"recovered_offset": 1}, "cdc_restart_resume.not_resumed"),
        ({"idempotent_replay_passed": False}, "cdc_idempotent_replay_window.failed"),
        ({"partial_sink_commit_detected": True}, "cdc_partial_commit_repair.unrepaired"),
        ({"poison_events": 1}, "cdc_poison_event_quarantine.missing"),
        ({"recovery_margin_seconds": 899}, "cdc_retention_recovery_margin.too_low"),
    ],
)
def test_what_blocks_recovery(changed, blocker):
    scenario = recovery.Scenario(**example("scenario") | changed)
    assert recovery.assess(UPSTREAM, scenario, recovery.RecoveryPolicy()).blockers == [blocker]


def evolve(change, plan, source="mssql", **policy):
    planned = example("schema-change")
    planned = evolution.Planned(change=planned["change"] | change, plan=planned["plan"] | plan)
    upstream = {
        APPLY: GREEN.model_copy(update={"stream": STREAM.model_copy(update={"source": source})})
    }
    return evolution.assess(upstream, [planned], evolution.SchemaPolicy(**policy)).blockers


@pytest.mark.parametrize(
    ("change", "plan", "blocker"),
    [
        *(
            ({"kind": kind}, {}, "")
            for kind in ("drop_column", "rename_column", "nullable_changed", "default_changed")
        ),
        ({"kind": "shuffle"}, {}, "cdc_schema_change_capture.invalid"),
        ({}, {"compatibility_level": "breaking"}, "cdc_schema_compatibility.incompatible"),
        ({}, {"type_widening_safe": False}, "cdc_type_widening_safety.unsafe"),
        ({}, {"target_ddl_preview": " "}, "cdc_target_ddl_dry_run.failed"),
        ({}, {"backfill_required": True}, "cdc_backfill_requirement.missing_plan"),
        ({"breaking": True}, {"approved_by": [""]}, "cdc_breaking_change_gate.unapproved"),
        (
            {"kind": "rename_column", "new_nullable": False},
            {"approved_by": []},
            "cdc_breaking_change_gate.unapproved",
        ),
        ({}, {"offset_schema_ordering_safe": False}, "cdc_offset_schema_ordering.unsafe"),
    ],
)
def test_what_blocks_schema_evolution(change, plan, blocker):
    assert evolve(change, plan) == blocker.split()


@pytest.mark.parametrize(
    ("source", "narrow", "wide"),
    [
        ("mssql", "nvarchar(50)", "NVARCHAR (100)"),
        ("mssql", "nvarchar(4000)", "nvarchar(max)"),
        ("mssql", "varchar(50)", "nvarchar(50)"),
        ("mssql", "varbinary(10)", "varbinary(max)"),
        ("mssql", "nchar(10)", "nvarchar(20)"),
        ("mssql", "real", "float"),
        ("mssql", "tinyint", "smallint"),
        ("mssql", "decimal", "decimal(20, 2)"),
        ("mssql", "datetime2(3)", "datetime2"),
        ("mssql", "datetime2(6)", "datetime2"),
        ("mssql", "time(6)", "time"),
        ("oracle", "timestamp", "timestamp(9)"),
        ("postgres", "timestamptz(3)", "timestamptz"),
        ("mysql", "int(11) unsigned", "bigint"),
        ("mysql", "text", "longtext"),
        ("mysql", "datetime", "datetime(3)"),
        ("oracle", "VARCHAR2(10 CHAR)", "CLOB"),
        ("postgres", "int4", "numeric(12,2)"),
        ("postgres", "timestamp(3) with time zone", "timestamp with time zone"),
    ],
)
def test_a_plan_that_calls_a_narrowing_safe_is_not_believed(source, narrow, wide):
    assert evolve({"kind": "alter_type", "old_type": narrow, "new_type": wide}, {}, source) == []
    narrowing, plan = (
        {"kind": "alter_type", "old_type": wide, "new_type": narrow},
        {"backfill_plan": "All"},
    )
    assert evolve(narrowing, plan, source) == ["cdc_type_widening_safety.unsafe"]
    assert evolve(narrowing | {"variant": "label_added"}, plan, source) != []
    assert evolve(narrowing, plan, source, allow_approved_narrowing=True) == []


def test_a_red_or_foreign_report_blocks_all_that_follows():
    red = GREEN.model_copy(update={"passed": False, "blockers": ["own"]})
    for kind, name in zip(
        UPSTREAM, ("apply", "handoff", "observability", "recovery", "schema_evolution"), strict=True
    ):
        assert gate.assess(UPSTREAM | {kind: red}).blockers == [
            f"{kind.name}.not_passed",
            "own",
            f"cdc_{name}_gate.not_passed",
            "cdc_offset_promotion_decision.blocked",
        ]
    foreign = GREEN.model_copy(
        update={"stream": STREAM.model_copy(update={"source_dataset": "dbo_orders"})}
    )
    assert (
        "cdc_stream_identity_consistency.mismatch"
        in gate.assess(UPSTREAM | {HANDOFF: foreign}).blockers
    )
    assert evolution.assess(
        UPSTREAM | {HANDOFF: foreign}, [], evolution.SchemaPolicy()
    ).blockers == ["cdc_schema_evolution.stream_mismatch"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[" * 100_000, "nested more than 64"),
        ('{"a": 1, "a": 2}', "'a' twice"),
        ("[]", "must be an object"),
        (json.dumps(FIXTURE | {"events": [INSERT | {"position": "x"}]}), r"events\[0\].position"),
        (
            json.dumps(FIXTURE | {"expected_rows": [{}]}),
            r"expected_rows\[0\] lacks the key column order_id",
        ),
        (json.dumps(FIXTURE | {"schema_change": [{}]}), "Did you mean schema_changes"),
    ],
    ids=range(7),
)
def test_a_malformed_file_gets_its_path_and_field(tmp_path, text, cause):
    (tmp_path / "f.json").write_text(text)
    with pytest.raises(BadInput, match=f"f.json: .*{cause}"):
        inputs.load(tmp_path / "f.json", Fixture)


def test_a_number_loses_no_digit():
    one, same, other = inputs.parse(
        Path(), b"[0.10000000000000000001, 1.00000000000000000010e-1, 0.1]"
    )
    assert one == same != other
