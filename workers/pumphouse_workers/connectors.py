"""Finds connectors by entry point, so that a user can ship one."""

from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any

from pumphouse.errors import Blocked
from pumphouse.pipeline_file import suggest
from pumphouse.secrets import Secrets
from pumphouse.specs import SinkSpec, SourceSpec
from pumphouse_workers.protocols import SinkConnector, SourceConnector


def for_source(spec: SourceSpec, secrets: Secrets) -> SourceConnector:
    connector: SourceConnector = _load("source", spec.type)(spec, secrets)
    return connector


def for_sink(spec: SinkSpec, secrets: Secrets) -> SinkConnector:
    connector: SinkConnector = _load("sink", spec.type)(spec, secrets)
    return connector


@cache
def _installed(kind: str) -> EntryPoints:
    return entry_points(group=f"pumphouse.{kind}s")


def _load(kind: str, name: str) -> Any:
    installed = _installed(kind)
    if name not in installed.names:
        raise Blocked(
            "unknown_type",
            f"No {kind} of type {name[:80]!r} is installed.",
            suggest(name, installed.names),
        )
    return installed[name].load()
