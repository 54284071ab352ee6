"""A source with no changes and a sink that keeps nothing, to measure the cluster alone."""

import time
from pathlib import Path
from typing import Any, Self

from pumphouse import positions
from pumphouse.changes import Batch
from pumphouse.errors import Blocked
from pumphouse.positions import Position
from pumphouse.progress import Checkpoint
from pumphouse.tables import Catalog
from pumphouse_workers.protocols import SinkCapabilities, StartPoints

_IDLE_PROGRESS_SECONDS = 5


def install(folder: Path) -> None:
    """Makes both known as type `trivial`, to a Python that has `folder` on its path."""
    metadata = folder / "trivial-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: trivial\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        f"[pumphouse.sources]\ntrivial = {__name__}:Source\n"
        f"[pumphouse.sinks]\ntrivial = {__name__}:Sink\n"
    )


class _Trivial:
    """Is its own connector, and does nothing for any call that it does not define."""

    def __init__(self, *_: object) -> None:
        pass

    def open(self, _: object) -> Self:
        return self

    def __getattr__(self, _: str) -> Any:
        return lambda *_: None


class Source(_Trivial):
    age_seconds = lag_seconds = silent_seconds = 0.0

    def start(self, start_points: StartPoints) -> Position:
        self._position = (
            start_points.boundary.position if start_points.boundary else positions.boundary(1, 0)
        )
        self._catalog: Catalog | None = None
        self._due = 0.0
        return self._position

    def examine(self, _: bool) -> tuple[Catalog, list[Blocked]]:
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


class Sink(_Trivial):
    capabilities, dead_letters = SinkCapabilities(), 0

    def start(self) -> Checkpoint:
        return Checkpoint()

    def missing(self, _: object) -> list[object]:
        return []
