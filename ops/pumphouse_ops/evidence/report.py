"""What the six reports share: a stream, findings that may block, and the files that they become."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from pydantic_core import to_jsonable_python

from pumphouse.errors import BadInput
from pumphouse_ops.evidence import inputs
from pumphouse_ops.evidence.advice import next_action
from pumphouse_ops.evidence.inputs import Input, Word

_Name = Annotated[Word, Field(min_length=1)]


@dataclass(frozen=True)
class Kind:
    """One of the six kinds of report."""

    #: The prefix of its blockers' codes.
    name: str
    file: str
    title: str

    @property
    def schema_version(self) -> str:
        return f"dpone.{self.file}.v1"


APPLY = Kind("cdc_apply_certification", "cdc_apply_certification", "Apply certification")
HANDOFF = Kind("cdc_handoff", "cdc_handoff", "Handoff")
OBSERVABILITY = Kind("cdc_observability", "cdc_observability", "Observability")
RECOVERY = Kind("cdc_recovery", "cdc_recovery_evidence", "Recovery")
SCHEMA = Kind("cdc_schema_evolution", "cdc_schema_evolution_evidence", "Schema evolution")
GATE = Kind("cdc_promotion_gate", "cdc_promotion_gate", "Promotion gate")


class Stream(Input):
    """The source, the sink and the datasets that a report is about."""

    source: _Name
    sink: _Name
    strategy: _Name
    source_dataset: str
    target_dataset: str

    @property
    def route(self) -> dict[str, str]:
        pair = f"{self.source}_to_{self.sink}"
        parts = {"source": self.source, "sink": self.sink, "strategy": self.strategy}
        return parts | {
            "pair_id": pair,
            "case_id": f"{pair}__{self.strategy}",
            "colon_id": ":".join(parts.values()),
        }

    @property
    def described(self) -> dict[str, str]:
        datasets = (
            re.sub(r"\W+", "_", each).strip("_").lower()
            for each in (self.source_dataset, self.target_dataset)
        )
        return (
            self.route
            | self.model_dump()
            | {"stream_id": "__".join([self.route["case_id"], *datasets])}
        )


class Live(Input):
    """The pipeline that was measured."""

    pipeline: str
    pipeline_id: str
    settings_digest: str
    collected_at: float


class Written(Input):
    """A report that has been written, with the fields that later reports read."""

    schema_version: str
    stream: Stream
    passed: bool
    blockers: list[str] = []
    live: Live | None = None
    json_path: str = ""

    @property
    def is_green(self) -> bool:
        return self.passed and not self.blockers

    @classmethod
    def load(cls, path: Path, kind: Kind) -> "Written":
        found = inputs.load(path, cls)
        if found.schema_version != kind.schema_version:
            cause = (
                f"schema_version: it is {found.schema_version[:80]!r}, not {kind.schema_version}"
            )
            inputs.refuse(path, cause, f"Name {kind.file}.json here.")
        return found.model_copy(update={"json_path": str(path)})


Upstream = Mapping[Kind, Written]


@dataclass(frozen=True)
class Finding:
    """The result of one check. It has passed if it has no blockers."""

    name: str
    blockers: Sequence[str]
    details: Mapping[str, Any]


def finding(blocker: str, holds: bool | None, /, **details: Any) -> Finding:
    """Return a finding that has `blocker` unless `holds` is true.

    `holds` is None for what was not measured, which blocks with the code `NAME.missing`.
    """
    name = blocker.partition(".")[0]
    if holds is None:
        return Finding(name, [f"{name}.missing"], details)
    return Finding(name, [] if holds else [blocker], details)


def inherited(kind: Kind, upstream: Upstream) -> Iterator[str]:
    """Yield the blockers that a report takes on from the reports before it."""
    for each, report in upstream.items():
        if not report.is_green:
            yield from (f"{each.name}.not_passed", *report.blockers)
    if len({report.stream for report in upstream.values()}) > 1:
        yield f"{kind.name}.stream_mismatch"


@dataclass
class Report:
    """A report's findings, which it writes as JSON, Markdown and one artifact for each finding."""

    kind: Kind
    stream: Stream
    findings: Sequence[Finding]
    #: The JSON keys that only this kind of report has.
    more: dict[str, Any] = field(default_factory=dict)
    #: Blockers that come from no finding, such as inherited ones.
    other_blockers: Sequence[str] = ()
    warnings: list[str] = field(default_factory=list)
    upstream: Upstream = field(default_factory=dict)
    live: Live | None = None

    @classmethod
    def after(
        cls, kind: Kind, upstream: Upstream, findings: Sequence[Finding], **more: Any
    ) -> "Report":
        """Return a report that builds on earlier ones, and inherits their stream and blockers."""
        return cls(
            kind,
            upstream[APPLY].stream,
            findings,
            more,
            list(inherited(kind, upstream)),
            upstream=upstream,
        )

    @property
    def blockers(self) -> list[str]:
        own = (blocker for each in self.findings for blocker in each.blockers)
        return list(dict.fromkeys([*self.other_blockers, *own]))

    def json_path(self, folder: Path) -> Path:
        return folder / f"{self.kind.file}.json"

    def evidence_paths(self, folder: Path) -> dict[str, Path]:
        return {each.name: folder / "evidence" / f"{each.name}.json" for each in self.findings}

    def document(self, folder: Path) -> dict[str, Any]:
        blockers = self.blockers
        document: dict[str, Any] = to_jsonable_python(
            self._head(blockers)
            | {
                "schema_version": self.kind.schema_version,
                "route": self.stream.route,
                "warnings": self.warnings,
                "next_actions": [f"{each}: {next_action(each)}" for each in blockers],
                "output_dir": folder,
                "json_path": self.json_path(folder),
                "markdown_path": self.json_path(folder).with_suffix(".md"),
                "evidence_artifacts": self.evidence_paths(folder),
                "upstream": {each.name: report.json_path for each, report in self.upstream.items()},
            }
            | self.more
        )
        return document

    def markdown(self) -> str:
        lines = [
            f"# {self.kind.title}: {'red' if self.blockers else 'green'}\n",
            f"Stream {_plain(self.stream.described['stream_id'])}, "
            f"{'measured live' if self.live else 'from files alone'}.\n",
        ]
        lines += [f"- **{_plain(each)}**: {next_action(each)}" for each in self.blockers]
        lines += [f"- Warning: {_plain(each)}" for each in self.warnings]
        lines += ["", "| evidence | result | details |", "| --- | --- | --- |"]
        for each in self.findings:
            result = ", ".join(each.blockers) or "passed"
            lines.append(f"| {each.name} | {_plain(result)} | {_plain(summary(each))} |")
        return "\n".join(lines).replace("\n\n\n", "\n\n") + "\n"

    def write(self, folder: Path) -> Written:
        document, paths = self.document(folder), self.evidence_paths(folder)
        for each in self.findings:
            own = {"name": each.name, "details": each.details}
            save(paths[each.name], as_json(self._head(each.blockers) | own))
        save(self.json_path(folder), as_json(document))
        save(self.json_path(folder).with_suffix(".md"), self.markdown())
        return Written.model_validate(document)

    def _head(self, blockers: Sequence[str]) -> dict[str, Any]:
        verdict = "FAIL" if blockers else "PASS"
        return {
            "stream": self.stream.described,
            "passed": not blockers,
            "blockers": blockers,
            "evidence_status": "UNVERIFIED" if self.live is None else verdict,
            "live": self.live,
        }


def summary(result: Finding) -> str:
    """Return a finding's details on one line."""
    details = sorted(to_jsonable_python(result.details).items())
    return ", ".join(f"{name} {json.dumps(value, sort_keys=True)}" for name, value in details)


def as_json(value: object) -> str:
    return json.dumps(to_jsonable_python(value), indent=2, sort_keys=True) + "\n"


def save(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    except OSError as error:
        raise BadInput(
            "bad_path",
            f"{path} cannot be written: {error.strerror}.",
            "Choose another --output-dir.",
        ) from None


def _plain(text: str) -> str:
    """Escape text so that Markdown shows it as it is."""
    text = re.sub(r"[\\`*<>\[\]|&~]|(?<![\w])_", r"\\\g<0>", text)
    return "".join(each if each.isprintable() else " " for each in text)
