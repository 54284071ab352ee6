"""Loads pipeline files, and tests their sources and sinks. Changes nothing."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pumphouse import pipeline_file
from pumphouse.errors import BadInput, Blocked, PumphouseError, Transient
from pumphouse.secrets import Secrets
from pumphouse.specs import PipelineSpec
from pumphouse_workers import connectors
from pumphouse_workers.protocols import SinkCheck, SourceCheck


@dataclass(frozen=True)
class Problem:
    pipeline: str
    #: "source", or "sink NAME".
    where: str
    error: PumphouseError

    def __str__(self) -> str:
        return f"{self.pipeline}, {self.where}: {self.error}"

    @property
    def sql(self) -> str:
        return self.error.sql if isinstance(self.error, Blocked) else ""


@dataclass
class Checked:
    name: str
    spec: PipelineSpec
    source: SourceCheck = field(default_factory=lambda: SourceCheck([]))
    sinks: dict[str, SinkCheck] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def add(self, where: str, *errors: PumphouseError) -> None:
        self.problems += [Problem(self.name, where, error) for error in errors]


def load(paths: Sequence[Path], secrets: Secrets) -> dict[str, PipelineSpec]:
    """Also refuses an unknown type, a missing variable and a malformed URL."""
    pipelines: dict[str, PipelineSpec] = {}
    for path in paths:
        for name, spec in pipeline_file.load(path).items():
            if name in pipelines:
                raise BadInput(
                    "bad_file", f"{path}: pipeline {name} is also in an earlier file.", "Keep one."
                )
            pipelines[name] = spec
            key = f"{path}: pipelines.{name}"
            _construct(f"{key}.source", partial(connectors.for_source, spec.source, secrets))
            for sink, sink_spec in spec.sinks.items():
                _construct(f"{key}.sinks.{sink}", partial(connectors.for_sink, sink_spec, secrets))
    return pipelines


def _construct(key: str, make: Callable[[], object]) -> None:
    try:
        make()
    except Blocked as error:
        field_name = "type" if error.code == "unknown_type" else "url"
        raise BadInput(error.code, f"{key}.{field_name}: {error.cause}", error.remedy) from None


def check(pipelines: Mapping[str, PipelineSpec], secrets: Secrets) -> list[Checked]:
    checked = [_check_one(name, spec, secrets) for name, spec in pipelines.items()]
    writers: dict[tuple[str, str], str] = {}
    for each in checked:
        for sink, result in each.sinks.items():
            me = f"sink {sink} of pipeline {each.name}"
            for table in each.source.tables if result.place else ():
                first = writers.setdefault((result.place, table.qualified), me)
                if first != me:
                    cause = f"Table {table.qualified} there is also written by {first}."
                    each.add(f"sink {sink}", Blocked("target_taken", cause, "Keep one of the two."))
                    break
    return checked


def _check_one(name: str, spec: PipelineSpec, secrets: Secrets) -> Checked:
    checked = Checked(name, spec)
    try:
        checked.source = connectors.for_source(spec.source, secrets).check(name)
        checked.add("source", *checked.source.problems)
    except (Blocked, Transient) as error:
        checked.add("source", error)
    for sink, sink_spec in spec.sinks.items():
        where = f"sink {sink}"
        try:
            result = connectors.for_sink(sink_spec, secrets).check(
                name, sink, checked.source.tables
            )
        except (Blocked, Transient) as error:
            checked.add(where, error)
            continue
        checked.sinks[sink] = result
        checked.add(where, *result.problems)
        if result.place and result.place == checked.source.place:
            cause = "The sink is the source itself, so its tables would be written over."
            checked.add(where, Blocked("sink_is_source", cause, "Name another database."))
    return checked
