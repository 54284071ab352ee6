"""Checks that the source's WAL still continues from what the sinks hold.

Each `*_fault` function returns the cause of a gap as a sentence, or None if it finds none.
"""

from pumphouse import positions
from pumphouse.positions import Position
from pumphouse_workers.drivers.postgres.connection import Connection, one
from pumphouse_workers.sources.postgres.publication import Publication, Record
from pumphouse_workers.sources.postgres.replication import Replication


def log_fault(
    connection: Connection, replication: Replication, record: Record, furthest: Position
) -> str | None:
    """Check the recorded gap, the server's timeline and the furthest sink's position."""
    return (
        record.gap
        or _history_fault(replication, record, furthest)
        or position_fault(connection, record, furthest)
    )


def server_started(connection: Connection) -> str:
    """Return the server's start time, which identifies one run of the server."""
    return str(one(connection, "select extract(epoch from pg_postmaster_start_time())::text"))


def slot_fault(publication: Publication) -> str | None:
    """Check that the replication slot exists and has not been invalidated."""
    slot = publication.slot()
    if slot is None:
        return f"Replication slot {publication.name} is gone from the source."
    return f"Replication slot {publication.name} has been invalidated." if slot.lost else None


def _history_fault(replication: Replication, record: Record, furthest: Position) -> str | None:
    """Check the system id and timeline. A promoted standby passes if it had all that a sink has."""
    system_id, timeline = replication.identify()
    if (system_id, timeline) == (record.system_id, record.timeline):
        return None
    fork_lsn = (
        replication.fork(timeline, record.timeline) if system_id == record.system_id else None
    )
    if fork_lsn is None:
        return "The source has another history: it was restored, upgraded or replaced."
    if furthest > positions.boundary(record.era, fork_lsn):
        return "The source was promoted or restored without changes that a sink may already have."
    return None


def position_fault(connection: Connection, record: Record, position: Position) -> str | None:
    """Check that the position is not beyond the end of the WAL."""
    end_lsn = one(connection, "select (pg_current_wal_insert_lsn() - '0/0')::int8")
    if position > positions.boundary(record.era, end_lsn):
        return "A sink is ahead of the source's log, so the source was restored."
    return None
