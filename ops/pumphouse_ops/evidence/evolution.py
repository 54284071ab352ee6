"""Schema evolution: is each change classified, tried, approved and in order?"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, cast, get_args

from pydantic import Field

from pumphouse import schema
from pumphouse.schema import NOT_NULL, NULLABLE, LoggedChange, SchemaChange, SchemaPlan
from pumphouse_ops.evidence import dialects, inputs
from pumphouse_ops.evidence.inputs import Input, Names, Policy, Word, offset_number
from pumphouse_ops.evidence.report import APPLY, SCHEMA, Finding, Report, Upstream

_KINDS = get_args(schema.Kind)
GOVERNED = "governed_breaking"


class Change(Input):
    """A schema change, as an input file or a live pipeline describes it."""

    change_id: str = ""
    kind: Word = ""
    captured_at: str = ""
    source_table: str = ""
    source_column: str = ""
    target_table: str = ""
    target_column: str = ""
    old_type: str = Field(default="", max_length=100_000)
    new_type: str = Field(default="", max_length=100_000)
    old_nullable: bool | None = None
    new_nullable: bool | None = None
    source_offset: str | int = ""
    breaking: bool = False
    variant: schema.Variant = ""
    #: Set by a pipeline, which spells every source's types as PostgreSQL does.
    standard_types: bool = False


class Plan(Input):
    """How a sink would apply a schema change, and who has approved it."""

    sink_impact: str = ""
    compatibility_level: Word = ""
    target_ddl_preview: str = ""
    ddl_dry_run_passed: bool | None = None
    #: Set if the sink has already applied the change, which proves more than a dry run.
    applied_at: datetime | None = Field(default=None, strict=False)
    backfill_required: bool | None = None
    backfill_plan: str = ""
    type_widening_safe: bool | None = None
    offset_schema_ordering_safe: bool = False
    approved_by: Names = []


class Planned(Input):
    change: Change
    plan: Plan


class Changes(Input):
    changes: list[Planned]


class SchemaPolicy(Policy):
    """What the schema evolution report demands of each change."""

    allowed_compatibility_levels: list[Word] = ["compatible", "backward_compatible"]
    require_ddl_dry_run: bool = True
    require_breaking_approval: bool = True
    require_offset_schema_ordering: bool = True
    allow_approved_narrowing: bool = False


_BLOCKERS = (
    "cdc_schema_change_capture.invalid",
    "cdc_schema_compatibility.incompatible",
    "cdc_type_widening_safety.unsafe",
    "cdc_target_ddl_dry_run.failed",
    "cdc_backfill_requirement.missing_plan",
    "cdc_breaking_change_gate.unapproved",
    "cdc_offset_schema_ordering.unsafe",
)


def load(path: Path) -> list[Planned]:
    """Read a file that has one change with its plan, or a list of them under `changes`."""
    value = inputs.parse(path, inputs.read(path))
    if isinstance(value, dict) and "changes" in map(str.lower, value):
        if "change" in map(str.lower, value):
            inputs.refuse(path, "it has both change and changes", "Keep one.")
        return inputs.validate(path, value, Changes).changes
    return [inputs.validate(path, value, Planned)]


def assess(upstream: Upstream, changes: Sequence[Planned] | None, policy: SchemaPolicy) -> Report:
    """Return the schema evolution report. `changes` is None if the schema was not watched."""
    source = upstream[APPLY].stream.source
    verdicts = [
        (each.change.change_id, _judge(source, each.change, each.plan, policy))
        for each in changes or ()
    ]
    findings = []
    for number, blocker in enumerate(_BLOCKERS):
        name = blocker.partition(".")[0]
        failing = [change_id for change_id, holds in verdicts if not holds[number]]
        blockers = [blocker] if failing else []
        if changes is None:
            blockers = [f"{name}.missing"]
        findings.append(Finding(name, blockers, {"changes": len(verdicts), "failing": failing}))
    first = changes[0] if changes else None
    return Report.after(
        SCHEMA,
        upstream,
        findings,
        change=first and first.change,
        plan=first and first.plan,
        changes=changes or [],
        policy=policy,
    )


def _judge(source: str, change: Change, plan: Plan, policy: SchemaPolicy) -> Sequence[object]:
    """Return whether each of `_BLOCKERS` is clear. The classifier overrules the plan's claims."""
    assessed = {each.kind: schema.classify(each) for each in _schema_changes(source, change)}
    breaking = change.breaking or not all(each.safe for each in assessed.values())
    # Our own sinks stay nullable where they must. Nothing says that another tool's would.
    breaking |= "nullable_changed" in assessed and not (
        change.new_nullable or change.standard_types
    )
    backfill = plan.backfill_required or any(each.backfill for each in assessed.values())
    narrows = plan.type_widening_safe is False or (
        "alter_type" in assessed and not assessed["alter_type"].safe
    )
    planned = plan.backfill_plan.strip()
    return (
        change.change_id.strip()
        and change.kind in _KINDS
        and change.source_table.strip()
        and _is_offset(change.source_offset),
        plan.compatibility_level in policy.allowed_compatibility_levels,
        not narrows or (policy.allow_approved_narrowing and plan.approved_by and planned),
        not policy.require_ddl_dry_run
        or (plan.applied_at and plan.ddl_dry_run_passed is not False)
        or (plan.target_ddl_preview.strip() and plan.ddl_dry_run_passed),
        planned if backfill else plan.backfill_required is not None,
        not (breaking and policy.require_breaking_approval) or plan.approved_by,
        plan.offset_schema_ordering_safe or not policy.require_offset_schema_ordering,
    )


def _is_offset(written: str | int) -> bool:
    with suppress(ValueError):
        return offset_number(written) >= 0
    return False


def _schema_changes(source: str, change: Change) -> Iterator[SchemaChange]:
    """Yield the changes that a pipeline would see.

    A type or a nullability that changes too is included, whatever the change's `kind` says.
    """
    old, new = change.old_type, change.new_type
    if not change.standard_types:
        old, new = dialects.comparable(source, old, new)
    stays = change.kind not in ("add_column", "drop_column")
    if change.kind == "alter_type" or (
        stays and change.old_type and change.new_type and old != new
    ):
        yield SchemaChange("alter_type", "", "", old or "unknown", new, _variant(change))
    if change.kind == "nullable_changed" or (
        stays and change.old_nullable and change.new_nullable is False
    ):
        yield SchemaChange(
            "nullable_changed", "", "", "", NULLABLE if change.new_nullable else NOT_NULL
        )
    if change.kind in _KINDS and change.kind not in ("alter_type", "nullable_changed"):
        yield SchemaChange(cast(schema.Kind, change.kind), "", "", "", "", change.variant)


def _variant(change: Change) -> schema.Variant:
    """Return the claimed variant if the types bear it out, and otherwise "redefined".

    With a variant, the types list an enum's labels or a composite's attributes.
    """
    old, new = change.old_type.split(", "), change.new_type.split(", ")
    renamed = change.variant == "label_renamed" and len(old) == len(new) > 1
    return change.variant if renamed or set(old) <= set(new) or not change.variant else "redefined"


def of_waiting(plan: SchemaPlan) -> list[Planned]:
    """Describe the changes in a plan that waits for approval, with the DDL's values redacted."""
    ddl = "".join(f"{statement};\n" for statement in plan.ddl) or "-- The sink needs no statement."
    # Redact literals, since a default is the value of every existing row.
    ddl = re.sub(
        r"""("[^"]*")|'(?:[^']|'')*'|(?<=default )-?[0-9.]+""", lambda found: found[1] or "'…'", ddl
    )
    facts = {"target_ddl_preview": ddl, "ddl_dry_run_passed": plan.dry_run_error is None}
    return [_planned(each, plan.target, facts) for each in plan.changes]


def of_applied(logged: LoggedChange, target: str) -> Planned:
    """Describe a change that a sink has applied.

    If it is breaking and nobody approved it, the sink's own setting is named as the approver.
    """
    unasked = [] if schema.classify(logged.change).safe else ['schema_changes = "all"']
    facts = {
        "applied_at": logged.applied_at,
        "approved_by": logged.approved_by or unasked,
    }
    return _planned(logged.change, target, facts)


def _planned(change: SchemaChange, target: str, facts: Mapping[str, Any]) -> Planned:
    """Describe a pipeline's change for the report. Defaults are left out: one may be a secret."""
    assessed = schema.classify(change)
    typed = change.kind in ("add_column", "drop_column", "alter_type")
    nullable = change.kind == "nullable_changed"
    unsafe_level = GOVERNED if facts.get("approved_by") else "breaking"
    return Planned(
        change=Change(
            change_id=change.id,
            kind=change.kind,
            source_table=change.table,
            source_column=change.column,
            target_table=target,
            target_column=change.column,
            old_type=change.old if typed else "",
            new_type=change.new if typed else "",
            old_nullable=change.old == NULLABLE if nullable else None,
            new_nullable=change.new == NULLABLE if nullable else None,
            source_offset=f"0x{change.position}",
            breaking=not assessed.safe,
            variant=change.variant,
            standard_types=True,
        ),
        plan=Plan(
            sink_impact=assessed.impact,
            compatibility_level="compatible" if assessed.safe else unsafe_level,
            backfill_required=assessed.backfill,
            backfill_plan="The pipeline copies the table again." if assessed.backfill else "",
            type_widening_safe=assessed.safe or change.kind != "alter_type",
            # A delivery's checkpoint passes a change only in the commit that applies it.
            offset_schema_ordering_safe=True,
            **facts,
        ),
    )
