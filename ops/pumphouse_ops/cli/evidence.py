"""Commands on evidence: six reports from files, `collect` for a live pipeline, and `promote`."""

import gc
import hashlib
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from pumphouse.errors import BadInput, suggest
from pumphouse_ops.cli.app import Json, SharedOptions, Yes, app, command, err, say
from pumphouse_ops.evidence import (
    certification,
    collecting,
    evolution,
    gate,
    handoff,
    inputs,
    observability,
    page,
    recovery,
)
from pumphouse_ops.evidence.inputs import Policy
from pumphouse_ops.evidence.measuring import Meter
from pumphouse_ops.evidence.report import (
    APPLY,
    GATE,
    HANDOFF,
    OBSERVABILITY,
    RECOVERY,
    SCHEMA,
    Report,
    Stream,
    Upstream,
    Written,
    as_json,
    save,
)
from pumphouse_ops.operations import check, decisions, pause_resume, records
from pumphouse_ops.process.logs import printable

group = typer.Typer(
    no_args_is_help=True, help="Write reports for a release review, and promote a pipeline."
)
app.add_typer(group, name="evidence", rich_help_panel="Data in the sinks")

P = TypeVar("P", bound=Policy)
_FILES, _LIVE = "From files", "From a live pipeline"
_FOLDER = Path("cdc-evidence")


class Format(StrEnum):
    md = "md"
    json = "json"


def _name(text: str) -> Any:
    return typer.Option(metavar="NAME", help=text)


def _file(text: str) -> Any:
    return typer.Option(metavar="FILE", help=text)


Source = Annotated[str, _name("The source's name, for the report.")]
Sink = Annotated[str, _name("The sink's name, for the report.")]
SourceDataset = Annotated[str, _name("The table that is read.")]
TargetDataset = Annotated[str, _name("The table that is written.")]
Strategy = Annotated[str, _name("The replication strategy's name, for the report.")]
CertificationFile = Annotated[Path, _file("The report of `apply-certification`.")]
HandoffFile = Annotated[Path, _file("The report of `handoff`.")]
ObservabilityFile = Annotated[Path, _file("The report of `observability`.")]
RecoveryFile = Annotated[Path, _file("The report of `recovery`.")]
PolicyFile = Annotated[Path | None, _file("A policy to use instead of the default one.")]
Folder = Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write the reports.")]
Printed = Annotated[
    Format,
    typer.Option("--format", case_sensitive=False, help="Print the report as Markdown or as JSON."),
]
Pipeline = Annotated[str, typer.Argument(metavar="PIPELINE", help="The pipeline's name.")]


def _stream(*names: str) -> Stream:
    if not all(each.strip() and each.isprintable() for each in names):
        raise BadInput("bad_name", "A route's or a dataset's name is empty or not printable.")
    return Stream(**dict(zip(Stream.model_fields, map(str.strip, names), strict=True)))


def _upstream(*paths: Path) -> Upstream:
    kinds = APPLY, HANDOFF, OBSERVABILITY, RECOVERY, SCHEMA
    return {kind: Written.load(path, kind) for kind, path in zip(kinds, paths, strict=False)}


def _policy(path: Path | None, default: P) -> P:
    return inputs.load(path, type(default)) if path else default


def _finish(report: Report, folder: Path, printed: Format, json: bool) -> None:
    report.write(folder)
    wants_json = json or printed is Format.json
    print(as_json(report.document(folder)) if wants_json else report.markdown(), end="")
    if report.blockers:
        raise typer.Exit(1)


@command(_FILES, group, "apply-certification")
def apply_certification(
    shared: SharedOptions,
    source: Source,
    sink: Sink,
    source_dataset: SourceDataset,
    target_dataset: TargetDataset,
    fixture_json: Annotated[Path, _file("The events, and the rows expected after them.")],
    strategy: Strategy = "cdc",
    output_dir: Folder = _FOLDER,
    printed: Printed = Format.md,
    json: Json = False,
) -> None:
    """Apply a fixture's events, and compare the result with its expected rows."""
    # A fixture is millions of objects with no cycles, which the collector would scan for nothing.
    gc.disable()
    stream = _stream(source, sink, strategy, source_dataset, target_dataset)
    report = certification.certify(stream, inputs.load(fixture_json, certification.Fixture))
    certification.write(report, output_dir)
    _finish(report, output_dir, printed, json)


@command(_FILES, group, "handoff")
def hand_off(
    shared: SharedOptions,
    source: Source,
    sink: Sink,
    source_dataset: SourceDataset,
    target_dataset: TargetDataset,
    artifact: Annotated[
        list[str] | None, typer.Option(metavar="NAME=FILE", help="An artifact. Give one for each.")
    ] = None,
    strategy: Strategy = "cdc",
    output_dir: Folder = _FOLDER,
    printed: Printed = Format.md,
    json: Json = False,
) -> None:
    """Check that the seven artifacts of a certification are present and have passed."""
    paths: dict[str, Path] = {}
    for name, _, path in (each.partition("=") for each in artifact or ()):
        if name not in handoff.ARTIFACTS:
            raise BadInput(
                "bad_name", f"There is no artifact {name[:80]!r}.", suggest(name, handoff.ARTIFACTS)
            )
        if not path or name in paths:
            raise BadInput(
                "bad_name", f"{name} needs exactly one file.", f"Write --artifact {name}=FILE once."
            )
        paths[name] = Path(path)
    stream = _stream(source, sink, strategy, source_dataset, target_dataset)
    _finish(handoff.assess(stream, paths), output_dir, printed, json)


@command(_FILES, group, "observability")
def observe(
    shared: SharedOptions,
    apply_certification_json: CertificationFile,
    handoff_json: HandoffFile,
    metrics_json: Annotated[Path, _file("The stream's measured figures.")],
    slo_json: Annotated[
        Path | None,
        typer.Option(
            "--slo-json",
            "--policy-json",
            metavar="FILE",
            help="Objectives to use instead of the defaults.",
        ),
    ] = None,
    output_dir: Folder = _FOLDER,
    printed: Printed = Format.md,
    json: Json = False,
) -> None:
    """Compare a stream's metrics with its service level objectives."""
    upstream = _upstream(apply_certification_json, handoff_json)
    metrics = inputs.load(metrics_json, observability.Metrics)
    slo = _policy(slo_json, observability.Slo())
    _finish(observability.assess(upstream, metrics, slo), output_dir, printed, json)


@command(_FILES, group, "recovery")
def recover(
    shared: SharedOptions,
    apply_certification_json: CertificationFile,
    handoff_json: HandoffFile,
    observability_json: ObservabilityFile,
    scenario_json: Annotated[Path, _file("The fault, and what followed it.")],
    policy_json: PolicyFile = None,
    output_dir: Folder = _FOLDER,
    printed: Printed = Format.md,
    json: Json = False,
) -> None:
    """Assess how a stream recovered from a fault."""
    upstream = _upstream(apply_certification_json, handoff_json, observability_json)
    scenario = inputs.load(scenario_json, recovery.Scenario)
    policy = _policy(policy_json, recovery.RecoveryPolicy())
    _finish(recovery.assess(upstream, scenario, policy), output_dir, printed, json)


@command(_FILES, group, "schema-evolution")
def evolve(
    shared: SharedOptions,
    apply_certification_json: CertificationFile,
    handoff_json: HandoffFile,
    observability_json: ObservabilityFile,
    recovery_json: RecoveryFile,
    schema_change_json: Annotated[Path, _file("The schema change and its plan.")],
    policy_json: PolicyFile = None,
    output_dir: Folder = _FOLDER,
    printed: Printed = Format.md,
    json: Json = False,
) -> None:
    """Assess a schema change and its plan, or the output of `schema plan --json`."""
    upstream = _upstream(apply_certification_json, handoff_json, observability_json, recovery_json)
    changes = evolution.load(schema_change_json)
    policy = _policy(policy_json, evolution.SchemaPolicy())
    _finish(evolution.assess(upstream, changes, policy), output_dir, printed, json)


@command(_FILES, group, "promotion-gate")
def promotion_gate(
    shared: SharedOptions,
    apply_certification_json: CertificationFile,
    handoff_json: HandoffFile,
    observability_json: ObservabilityFile,
    recovery_json: RecoveryFile,
    schema_evolution_json: Annotated[Path, _file("The report of `schema-evolution`.")],
    output_dir: Folder = _FOLDER,
    printed: Printed = Format.md,
    json: Json = False,
) -> None:
    """Pass only if the five other reports have passed and are about the same stream."""
    upstream = _upstream(
        apply_certification_json,
        handoff_json,
        observability_json,
        recovery_json,
        schema_evolution_json,
    )
    _finish(gate.assess(upstream), output_dir, printed, json)


@command(_LIVE, group)
def collect(
    shared: SharedOptions,
    name: Pipeline,
    output_dir: Folder = _FOLDER,
    drill: Annotated[
        bool, typer.Option("--drill", help="Hand over every partition, and check the recovery.")
    ] = False,
    chaos_report: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A report of `chaos`, to use instead of a drill."),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=86_400, help="How long to watch the pipeline.")
    ] = 5,
    timeout: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="How long the pipeline may take to catch up."),
    ] = 300,
    max_changing_rows: Annotated[
        int, typer.Option(min=0, help="How many rows may change too often to compare.")
    ] = 0,
    slo_json: PolicyFile = None,
    recovery_policy_json: PolicyFile = None,
    schema_policy_json: PolicyFile = None,
    printed: Printed = Format.md,
    json: Json = False,
    yes: Yes = False,
) -> None:
    """Measure a pipeline, and write all six reports and one page for a reviewer.

    Anything that was not measured counts as missing, and never passes.
    """
    rules = collecting.Rules(
        _policy(slo_json, observability.Slo()),
        _policy(recovery_policy_json, recovery.RecoveryPolicy()),
        _policy(schema_policy_json, collecting.LIVE_SCHEMA_POLICY),
    )
    chaos = inputs.load(chaos_report, collecting.ChaosReport) if chaos_report else None
    if drill and chaos:
        raise BadInput(
            "bad_option", "--drill and --chaos-report are alternatives.", "Give only one."
        )
    pipeline = pause_resume.named(shared.admin, name)
    spec = records.spec_of(pipeline)
    sinks = check.comparable_sinks(spec, shared.secrets) or list(spec.sinks)
    # So that a run which is cut short leaves no earlier verdict behind.
    for unfinished in (f"{GATE.file}.json", f"{GATE.file}.md", "index.html"):
        save(output_dir / unfinished, "")
    if drill:
        shared.operator.note([name], "recovery drill")
    began_at = round(time.time(), 3)
    shared.admin.note_measured(name, began_at)
    found = Meter(shared.cluster, pipeline, timeout, max_changing_rows).run(drill, seconds)
    reports = collecting.write_chain(pipeline, sinks, found, chaos, rules, began_at, output_dir)
    save(output_dir / "index.html", page.html(reports))
    err.print(printable(f"For the reviewer: {output_dir / 'index.html'}"))
    _finish(reports[-1], output_dir, printed, json)


@command(_LIVE, group)
def promote(
    shared: SharedOptions,
    name: Pipeline,
    gate_json: Annotated[
        Path,
        typer.Option(
            "--gate-json",
            "--promotion-gate-json",
            "--output-dir",
            metavar="PATH",
            help="The gate report that `collect` wrote, or its folder.",
        ),
    ] = _FOLDER,
    yes: Yes = False,
) -> None:
    """Promote a pipeline whose `collect` passed, so that `require_promotion` releases its log."""
    path = gate_json / f"{GATE.file}.json" if gate_json.is_dir() else gate_json
    written, pipeline = Written.load(path, GATE), pause_resume.named(shared.admin, name)
    collecting.check_gate(written, pipeline)
    if pipeline.held:
        for warning in decisions.decide(
            shared.cluster, [pipeline], lambda: shared.admin.promote(name)
        ):
            say(warning)
    digest = hashlib.sha256(inputs.read(path)).hexdigest()
    shared.operator.note([name], f"promotion, by the gate with SHA-256 {digest}")
    released = " The source now releases its log." if pipeline.held else ""
    say(f"{name} is promoted.{released}")
