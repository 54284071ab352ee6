"""A source with no changes and a sink that keeps nothing, to measure the cluster alone."""

import time
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from pumphouse import positions
from pumphouse.changes import Batch, Chunk
from pumphouse.errors import PumphouseError
from pumphouse.positions import Position
from pumphouse.progress import Checkpoint, CheckpointDelta
from pumphouse.tables import Catalog, Table
from pumphouse_workers.protocols import (
    ConnectorContext,
    Installer,
    Sink,
    SinkCheck,
    SinkConnector,
    Source,
    SourceCapabilities,
    SourceCheck,
    SourceConnector,
    StartPoints,
)

_IDLE_PROGRESS_SECONDS = 5


def install(folder: Path) -> None:
    """Register both connectors as type `trivial`, for any Python with `folder` on its path."""
    metadata = folder / "trivial-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: trivial\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        f"[pumphouse.sources]\ntrivial = {__name__}:TrivialSourceConnector\n"
        f"[pumphouse.sinks]\ntrivial = {__name__}:TrivialSinkConnector\n"
    )


class TrivialSource(Source):
    def start(self, start_points: StartPoints) -> Position:
        boundary = start_points.boundary
        self._position = boundary.position if boundary else positions.boundary(1, 0)
        self._catalog: Catalog | None = None
        self._due = 0.0
        return self._position

    def examine(self, thorough: bool) -> tuple[Catalog, list[PumphouseError]]:
        return Catalog(()), []

    @property
    def is_injecting(self) -> bool:
        return self._catalog is not None

    def announce(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def read(self, timeout_seconds: float) -> list[Batch]:
        if self._catalog is None and time.monotonic() < self._due:
            time.sleep(timeout_seconds)
            return []
        batch = Batch(self._position, positions.boundary(1, time.time_ns()), catalog=self._catalog)
        self._position, self._catalog = batch.through, None
        self._due = time.monotonic() + _IDLE_PROGRESS_SECONDS
        return [batch]


class TrivialSourceConnector(SourceConnector):
    capabilities = SourceCapabilities(has_slot=True)

    def __init__(self, *_: object) -> None:
        pass

    def check(self, pipeline: str) -> SourceCheck:
        return SourceCheck([])

    def installer(self) -> AbstractContextManager[Installer]:
        raise NotImplementedError("the benchmark stores its pipelines itself")

    def open(self, context: ConnectorContext) -> Source:
        return TrivialSource()


class TrivialSink(Sink):
    def start(self) -> Checkpoint:
        return Checkpoint()

    def write(self, batches: Sequence[Batch], copying: Collection[str]) -> set[str]:
        return set()

    def write_chunk(self, chunk: Chunk, position: Position) -> None:
        pass

    def commit(self, position: Position, delta: CheckpointDelta) -> None:
        pass


class TrivialSinkConnector(SinkConnector):
    def __init__(self, *_: object) -> None:
        pass

    def check(self, pipeline: str, sink: str, tables: Sequence[Table]) -> SinkCheck:
        return SinkCheck([])

    def open(self, context: ConnectorContext) -> Sink:
        return TrivialSink()
