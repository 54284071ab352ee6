"""Whether the source's log still continues what the sinks hold."""

from pumphouse import positions
from pumphouse.positions import Position
from pumphouse_workers.drivers.postgres.connection import Connection, one
from pumphouse_workers.sources.postgres.publication import Publication, Record
from pumphouse_workers.sources.postgres.replication import Replication


def log_fault(
    connection: Connection, replication: Replication, record: Record, furthest: Position
) -> str | None:
    return (
        record.gap
        or _history_fault(replication, record, furthest)
        or position_fault(connection, record, furthest)
    )


def server_started(connection: Connection) -> str:
    return str(one(connection, "select extract(epoch from pg_postmaster_start_time())::text"))


def slot_fault(publication: Publication) -> str | None:
    slot = publication.slot()
    if slot is None:
        return f"Replication slot {publication.name} is gone from the source."
    return f"Replication slot {publication.name} has been invalidated." if slot.lost else None


def _history_fault(replication: Replication, record: Record, furthest: Position) -> str | None:
    """A promoted standby is the same history, if it had all that any sink has."""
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
    end_lsn = one(connection, "select (pg_current_wal_insert_lsn() - '0/0')::int8")
    if position > positions.boundary(record.era, end_lsn):
        return "A sink is ahead of the source's log, so the source was restored."
    return None
