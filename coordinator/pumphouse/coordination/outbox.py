"""What capture and deliveries see of the outbox: a bounded Redis Stream of batches."""

import json
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from pumphouse.changes import Batch
from pumphouse.coordination import connection
from pumphouse.coordination.scripts import Reply, Scripts
from pumphouse.formats import JsonCodec, stored
from pumphouse.positions import Position, ResumePoint
from pumphouse.progress import SinkReport

REPORT = JsonCodec[SinkReport](SinkReport, stored.SINK_REPORT)

# What Redis spends on an entry beside its payload, so that tiny batches are bounded too.
_ENTRY_OVERHEAD_BYTES = 256


@dataclass(frozen=True)
class StagedBatch:
    """A batch encoded once, however often it has to be offered to a full outbox."""

    after: Position
    through: Position
    payload: bytes
    changes: int
    rows_copied: int
    resume: str
    #: Set for a chunk of a table with no key: whether more of the same snapshot will follow.
    snapshot_continues: bool | None = None

    @classmethod
    def of(cls, batch: Batch) -> "StagedBatch":
        if batch.through <= batch.after:
            raise ValueError("a batch must end after it starts")
        changes = sum(len(each[3]) for each in batch.transactions)
        rows_copied = len(batch.chunk.rows) if batch.chunk else 0
        chunk = batch.chunk
        continues = chunk.end is not None if chunk and not chunk.table.key else None
        return cls(
            batch.after,
            batch.through,
            batch.encode(),
            changes,
            rows_copied,
            batch.resume,
            continues,
        )

    @property
    def size_bytes(self) -> int:
        return len(self.payload) + _ENTRY_OVERHEAD_BYTES


@dataclass(frozen=True)
class Entry:
    """A batch as a delivery reads it, with the number of the outbox reset that it belongs to."""

    reset: int
    #: The first batch after a reset starts as early as the source can.
    first: bool
    batch: Batch
    size_bytes: int = 0


class Reader:
    """Reads the outbox for one delivery's `Session`, from where checkpoint.lua says.

    While there is a backlog, a short-lived thread fetches the next read as the sink applies this
    one.
    """

    def __init__(self, scripts: Scripts, key: str, deadline_seconds: float) -> None:
        # The client is looked up at each read, since it is replaced when a password rotates.
        self._scripts = scripts
        self._key = key
        self._deadline_seconds = deadline_seconds
        self._ahead: dict[tuple[int, int], Future[list[Entry]]] = {}

    def read(self, next_read: Reply, timeout_seconds: float) -> list[Entry]:
        reset, sequence, (count, next_count) = (
            next_read["reset"],
            next_read["sequence"],
            next_read["counts"],
        )
        fetched, self._ahead = self._ahead.get((reset, sequence)), {}
        entries = (
            fetched.result() if fetched else self._fetch(reset, sequence, count, timeout_seconds)
        )
        if next_count and entries:
            start = (reset, sequence + len(entries))
            future = self._ahead[start] = Future()
            threading.Thread(
                target=self._fetch_into, args=(future, *start, next_count), daemon=True
            ).start()
        return entries

    def _fetch_into(
        self, future: Future[list[Entry]], reset: int, sequence: int, count: int
    ) -> None:
        try:
            future.set_result(self._fetch(reset, sequence, count, 0))
        except Exception as error:
            future.set_exception(error)

    def _fetch(self, reset: int, sequence: int, count: int, timeout_seconds: float) -> list[Entry]:
        streams: Any = {self._key: f"{reset}-{sequence}"}
        block_ms = int(timeout_seconds * 1000) or None
        reply: Any = connection.call(
            lambda: self._scripts.client.xread(streams, max(count, 1), block_ms),
            self._deadline_seconds,
        )
        entries = []
        for entry_id, fields in reply[0][1] if reply else ():
            reset, sequence = map(int, entry_id.split(b"-"))
            payload = fields[b"batch"]
            entries.append(Entry(reset, sequence == 1, Batch.decode(payload), len(payload)))
        return entries


@dataclass(frozen=True)
class OutboxState:
    """The outbox and the sinks' progress at one instant, as poll.lua gives them to capture."""

    reset: int
    reset_wanted: bool
    #: The end of the last batch, and the last transaction boundary. None after a reset.
    tail: Position | None
    boundary: Position | None
    #: The furthest that any sink can be, resets included. None until every sink has reported.
    furthest: Position | None
    held_bytes: int
    limit_bytes: int
    #: The newest `wait` request.
    sync: int
    checkpoints: dict[str, Position | None]
    #: How far the source may be acknowledged. None until every sink has a checkpoint.
    oldest_checkpoint: Position | None
    reports: dict[str, SinkReport]
    promoted: bool = False
    #: The resume tokens of `boundary`, and of the checkpoints by sink.
    resume: str = ""
    resumes: dict[str, str] = field(default_factory=dict)
    origin: ResumePoint | None = None
    #: See `Claim.unchecked_run`.
    unchecked_run: str = ""

    @classmethod
    def from_reply(cls, reply: Reply) -> "OutboxState":
        checkpoints = reply["checkpoints"]
        all_reported = reply["reports"].keys() == checkpoints.keys()
        return cls(
            reset=reply["reset"],
            reset_wanted=reply["reset_wanted"],
            tail=reply.get("tail"),
            boundary=reply.get("boundary"),
            furthest=max([reply["furthest"], *checkpoints.values()]) if all_reported else None,
            held_bytes=reply["held_bytes"],
            limit_bytes=reply["limit_bytes"],
            sync=reply["sync"],
            checkpoints={sink: at or None for sink, at in checkpoints.items()},
            oldest_checkpoint=reply.get("oldest_checkpoint"),
            reports={sink: REPORT.validate_json(text) for sink, text in reply["reports"].items()},
            promoted=reply["promoted"],
            resume=reply.get("resume", ""),
            resumes=reply["resumes"],
            unchecked_run=reply["unchecked_run"],
            origin=ResumePoint(*json.loads(reply["origin"])) if "origin" in reply else None,
        )

    def has_room(self, batch: StagedBatch) -> bool:
        """Return whether the batch fits. An empty outbox takes a batch of any size."""
        return self.held_bytes == 0 or self.held_bytes + batch.size_bytes <= self.limit_bytes
