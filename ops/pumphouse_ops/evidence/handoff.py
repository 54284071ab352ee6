"""Handoff: are all seven artifacts of a certification there, and green?"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pumphouse.errors import BadInput
from pumphouse_ops.evidence import inputs
from pumphouse_ops.evidence.inputs import Input
from pumphouse_ops.evidence.report import HANDOFF, Finding, Live, Report, Stream

ARTIFACTS = (
    "cdc_snapshot_boundary",
    "cdc_window",
    "retention_preflight",
    "cdc_apply_correctness",
    "delete_semantics",
    "typed_cdc_hash",
    "schema_drift_governance",
)
_DEGRADED_SCORE = 80


class _Artifact(Input):
    passed: bool
    blockers: list[str] = []
    name: str | None = None
    stream: Stream | None = None
    live: Live | None = None


def assess(stream: Stream, paths: Mapping[str, Path]) -> Report:
    """Return the handoff report for the artifact files, which are given by name."""
    findings, entries, lives = [], [], set()
    for name in ARTIFACTS:
        path = paths.get(name)
        content = inputs.read(path) if path and path.is_file() else None
        blockers, live = (
            _judge(name, stream, path, content)
            if path and content is not None
            else ([f"{name}.missing"], None)
        )
        lives.add(live)
        details: dict[str, Any] = {
            "path": path,
            "missing": content is None,
            "sha256": None if content is None else hashlib.sha256(content).hexdigest(),
        }
        # Under another name, since the artifact itself may be in the same folder.
        findings.append(Finding(f"handoff_{name}", blockers, details))
        entries.append(
            details | {"name": name, "required": True, "passed": not blockers, "blockers": blockers}
        )
    score = round(100 * sum(not each.blockers for each in findings) / len(findings), 2)
    level = (
        "handoff_ready" if score == 100 else "degraded" if score >= _DEGRADED_SCORE else "blocked"
    )
    more = {"score": score, "level": level, "evidence": entries}
    return Report(HANDOFF, stream, findings, more, live=lives.pop() if len(lives) == 1 else None)


def _judge(name: str, stream: Stream, path: Path, content: bytes) -> tuple[list[str], Live | None]:
    """Return an artifact's blockers, and the live measurement that it came from, if any."""
    fault = "invalid_json"
    try:
        value = inputs.parse(path, content)
        fault = "invalid_shape"
        artifact = inputs.validate(path, value, _Artifact)
    except BadInput:
        return [f"{name}.{fault}"], None
    if artifact.name not in (None, name):
        return [f"{name}.invalid_shape"], None
    if artifact.stream not in (None, stream):
        return [f"{HANDOFF.name}.stream_mismatch"], None
    if artifact.blockers or artifact.passed:
        return artifact.blockers, artifact.live
    return [f"{name}.not_passed"], artifact.live
