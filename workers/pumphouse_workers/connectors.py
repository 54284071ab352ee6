"""Finds connectors by entry point, so that a user can ship one."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from pumphouse.config.pipeline_file import check_options
from pumphouse.errors import Blocked, suggest
from pumphouse.secrets import Secrets
from pumphouse.specs import EndpointSpec, SinkSpec, SourceSpec, Spec
from pumphouse_workers.protocols import SinkConnector, SourceConnector


def for_source(spec: SourceSpec, secrets: Secrets) -> SourceConnector:
    connector: SourceConnector = _load("source", spec)(spec, secrets)
    return connector


def source_remembers(spec: SourceSpec) -> bool:
    """Needs none of its secrets."""
    return bool(_load("source", spec).remembers)


def for_sink(spec: SinkSpec, secrets: Secrets) -> SinkConnector:
    connector: SinkConnector = _load("sink", spec)(spec, secrets)
    return connector


@cache
def _installed(kind: str) -> EntryPoints:
    return entry_points(group=f"pumphouse.{kind}s")


def _load(kind: str, spec: EndpointSpec) -> Any:
    installed, name = _installed(kind), spec.type
    if name not in installed.names:
        raise Blocked(
            "unknown_type",
            f"No {kind} of type {name[:80]!r} is installed.",
            suggest(name, installed.names),
        )
    try:
        factory = installed[name].load()
    except ModuleNotFoundError as error:
        raise Blocked(
            "driver_missing",
            f"A {kind} of type {name} needs the module {error.name}, which is not installed.",
            f"Install it here and wherever a worker runs: pip install 'pumphouse[{name}]'",
        ) from None
    check_options(spec, getattr(factory, "Options", Spec))
    return factory
