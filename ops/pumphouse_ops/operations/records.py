"""What is kept for one delivery, be it in its sink, in its store or in Redis."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pumphouse.admin import Admin
from pumphouse.cluster import Cluster
from pumphouse.errors import BadInput
from pumphouse.monitoring.status import PipelineStatus
from pumphouse.progress import SinkCommand
from pumphouse.schema import LoggedChange
from pumphouse.secrets import Secrets
from pumphouse.specs import PipelineSpec, SinkSpec
from pumphouse_workers import connectors
from pumphouse_workers.protocols import SinkRecords


def spec_of(pipeline: PipelineStatus) -> PipelineSpec:
    if pipeline.spec is None:
        raise BadInput("own_pipeline", f"{pipeline.name} is run by a program of its own.")
    return pipeline.spec


@contextmanager
def of(cluster: Cluster, pipeline: PipelineStatus, sink: str) -> Iterator[SinkRecords]:
    connector = connectors.for_sink(spec_of(pipeline).sinks[sink], cluster.secrets)
    with connector.records(pipeline.id, sink) as kept:
        yield kept or _InRedis(cluster.admin, pipeline.name, sink)


def forget(spec: SinkSpec, pipeline_id: str, sink: str, secrets: Secrets) -> None:
    with connectors.for_sink(spec, secrets).records(pipeline_id, sink) as kept:
        if kept:
            kept.forget()


@dataclass(frozen=True)
class _InRedis:
    admin: Admin
    pipeline: str
    sink: str
    dead_letter_store = None

    def store_commands(self, commands: Sequence[SinkCommand]) -> None:
        self.admin.store_commands(self.pipeline, self.sink, commands)

    def schema_log(self) -> list[LoggedChange]:
        return self.admin.schema_log(self.pipeline, self.sink)

    def forget(self) -> None:
        """It goes with the partition."""
