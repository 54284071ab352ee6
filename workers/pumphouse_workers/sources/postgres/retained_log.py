"""How much WAL the main slot keeps for each sink, and how it lets go of some."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from psycopg import errors
from psycopg.pq import ExecStatus
from pydantic import ByteSize
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, wait_fixed

from pumphouse import positions
from pumphouse.positions import ResumePoint
from pumphouse_workers.drivers.postgres.connection import Connection
from pumphouse_workers.drivers.postgres.eviction import application_name, evict
from pumphouse_workers.protocols import Retention
from pumphouse_workers.sources.gap import history_lost, sink_gap
from pumphouse_workers.sources.postgres.commits import first_lsn_needed
from pumphouse_workers.sources.postgres.publication import Publication, Record
from pumphouse_workers.sources.postgres.slots import Slot, advance_statement, current_lsn

Checkpoints = Mapping[str, ResumePoint | None]

# Each advance reads the WAL again from the slot's restart point.
_ADVANCE_SECONDS = 2
#: The most that one call moves the slot of a pipeline that is not reading.
_IDLE_ADVANCE_BYTES = 512 * 2**20


def oldest_lsn_needed(record: Record, checkpoints: Checkpoints, default: int) -> int:
    """Return how far the main slot may move for these sinks. 0 if any checkpoint is unknown.

    It stops before each sink's last transaction, which shows whether the source was restored.
    """
    needed = (
        first_lsn_needed(point) if point and positions.era_of(point.position) == record.era else 0
        for sink, point in checkpoints.items()
        if sink not in record.sink_gaps
    )
    return min(needed, default=default)


def describe_log(main: Slot, record: Record, detached: Checkpoints) -> Retention:
    """Return the main slot's figures, with what it keeps for each detached sink."""
    end_lsn = main.confirmed_lsn + (main.retention.unacknowledged_bytes or 0)
    return replace(
        main.retention,
        by_sink={
            sink: 0
            if sink in record.sink_gaps
            else max(0, end_lsn - _held_from(main, record, point))
            for sink, point in detached.items()
        },
        gaps={sink: sink_gap(record.pipeline, sink, why) for sink, why in record.sink_gaps.items()},
    )


def give_up_log(
    connection: Connection,
    pipeline_id: str,
    max_bytes: int,
    read_checkpoints: Callable[[], Checkpoints],
) -> set[str]:
    """See `SourceConnector.limit_log`."""
    publication = Publication(connection, pipeline_id)
    slots, known = publication.slots, publication.record()
    main = slots.usable(slots.main)
    if known is None or main is None:
        return set()
    # Measured before the checkpoints are read, so that a worker which freezes in between cannot
    # compare old checkpoints with a newer log.
    end_lsn = current_lsn(connection)

    def too_far_behind(record: Record, checkpoints: Checkpoints) -> set[str]:
        holders = checkpoints.keys() - record.sink_gaps.keys()
        return {
            s for s in holders if end_lsn - _held_from(main, record, checkpoints[s]) > max_bytes
        }

    over, record, checkpoints = set[str](), known, read_checkpoints()
    if too_far_behind(known, checkpoints):
        with publication.amending() as current:
            if current is None or current.era != known.era:
                return set()
            # Again under the lock, since only a worker that still has its lease may decide.
            record, checkpoints = current, read_checkpoints()
            over = too_far_behind(record, checkpoints)
            _record_gaps(record, over, checkpoints, max_bytes)
    if over and record.gap:
        _drop_slots(connection, pipeline_id, record.era)
        raise history_lost(record.pipeline, record.gap)
    copy = slots.usable(slots.ahead(record.era))
    if record.sink_gaps and not (main.is_active or (copy and copy.is_active)):
        # No capture is reading, so none is going to move the slot.
        lsn = oldest_lsn_needed(record, checkpoints, default=0)
        lsn = min(lsn, main.confirmed_lsn + _IDLE_ADVANCE_BYTES)
        slots.advance(slots.main, lsn)
        if copy and copy.confirmed_lsn <= lsn:
            slots.drop(slots.ahead(record.era))
    return over


def _record_gaps(record: Record, over: set[str], checkpoints: Checkpoints, max_bytes: int) -> None:
    limit = ByteSize(max_bytes).human_readable(decimal=True, separator=" ")
    if over and over == checkpoints.keys() - record.sink_gaps.keys():
        record.gap = record.gap or f"The source kept more than max_retained ({limit}) of log."
        return
    for sink in over:
        cause = f"Sink {sink} kept more than max_retained ({limit}) of the source's log."
        record.sink_gaps[sink] = cause


def _held_from(main: Slot, record: Record, checkpoint: ResumePoint | None) -> int:
    if checkpoint is None or positions.era_of(checkpoint.position) != record.era:
        return main.confirmed_lsn
    return max(main.confirmed_lsn, positions.offset_of(checkpoint.position))


def _drop_slots(connection: Connection, pipeline_id: str, era: int) -> None:
    publication = Publication(connection, pipeline_id)

    def drop() -> None:
        with publication.amending() as record:
            if record and record.era == era:
                publication.slots.drop_all()

    evict_and_drop(connection, pipeline_id, drop)


def evict_and_drop(connection: Connection, pipeline_id: str, drop: Callable[[], None]) -> None:
    """End the capture's connections and call `drop`, since a slot in use cannot be dropped."""
    for attempt in Retrying(
        retry=retry_if_exception_type(errors.ObjectInUse),
        stop=stop_after_attempt(20),
        wait=wait_fixed(0.1),
        reraise=True,
    ):
        with attempt:
            evict(connection, application_name(pipeline_id, None), lambda: None)
            drop()


class MainSlotAdvancer:
    """Moves the main slot while capture streams from its copy.

    The server reads the WAL for that, which can take minutes, so capture does not wait for it.
    """

    def __init__(
        self, slot: str, connect: Callable[[], Connection], confirm: Callable[[], None]
    ) -> None:
        self._slot = slot
        self._connect = connect
        self._confirm = confirm
        self._connection: Connection | None = None
        self._asked_lsn, self._has_repeated = 0, True
        self._next_at = 0.0

    def advance(self, lsn: int) -> None:
        """Start to move the slot there, unless it is being moved already."""
        if time.monotonic() < self._next_at or self._is_busy():
            return
        if lsn < self._asked_lsn or (lsn == self._asked_lsn and self._has_repeated):
            return
        self._has_repeated = lsn == self._asked_lsn
        if self._connection is None:
            self._connection = self._connect()
            # A successor ends the connections that it finds. This one might have come too late.
            self._confirm()
        self._connection.pgconn.send_query(advance_statement(self._slot, lsn).encode())
        self._connection.pgconn.flush()
        self._asked_lsn, self._next_at = lsn, time.monotonic() + _ADVANCE_SECONDS

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _is_busy(self) -> bool:
        if self._connection is None:
            return False
        pgconn = self._connection.pgconn
        pgconn.consume_input()
        while not pgconn.is_busy():
            if (result := pgconn.get_result()) is None:
                return False
            if result.status == ExecStatus.FATAL_ERROR:
                # It is tried again. A slot that is lost is found when the log is measured.
                self._asked_lsn, self._has_repeated = 0, True
        return True
