"""The `runtimes` and `connectors` sections of a pipeline file."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, StringConstraints

from pumphouse.specs import ANY_CASE, PipelineName, Spec

Label = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]*$", max_length=200)]


class RuntimeSpec(Spec):
    """A system that runs captures outside the workers, and reports on them."""

    token: str = Field(repr=False)
    captures: list[PipelineName] = Field(default=[], max_length=1000)
    #: With none, a report names no node.
    edge_nodes: list[Label] = []
    lease_seconds: float = Field(default=30, ge=0.5, le=86_400)
    stale_seconds: float = Field(default=60, ge=1, le=10**7)


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield a config as flat text pairs, since TOML nests a dotted key that has no quotes."""
    for name, value in config.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        elif isinstance(value, list):
            yield prefix + name, ",".join(map(str, value))
        else:
            yield prefix + name, str(value).lower() if isinstance(value, bool) else str(value)


class ConnectorSpec(Spec):
    """A Kafka Connect connector to observe or manage."""

    url: str = Field(repr=False)
    #: In Kafka Connect. The default is its name in the file.
    name: str = ""
    mode: Annotated[Literal["observe", "manage"], ANY_CASE] = "observe"
    config: Annotated[dict[str, Any], AfterValidator(lambda given: dict(flattened(given)))] = Field(
        default={}, repr=False
    )
    #: Of the Kafka cluster that the URL must lead to.
    cluster_id: str = ""
    approve: Annotated[Literal["destructive", "all"], ANY_CASE] = "destructive"
    max_attempts: int = Field(default=3, ge=1, le=20)
    cooldown_seconds: float = Field(default=10, ge=0.1, le=3600)
    restart_failed_tasks: bool = False
    max_restarts_per_hour: int = Field(default=3, ge=1, le=30)
