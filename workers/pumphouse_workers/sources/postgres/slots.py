"""A pipeline's replication slots: the main one, and the copies that exist while a sink is detached.

The main slot never passes any sink, so it alone decides what can still be read. The copies only
save decoding, and losing one loses nothing:

- `NAME_ahead_ERA` follows the attached sinks, and the main capture streams from it.
- `NAME_catchup_ID` is a temporary slot, from which one detached sink's capture streams.
"""

import secrets
from dataclasses import dataclass

from psycopg import errors

from pumphouse_workers.drivers.postgres.connection import Connection, one
from pumphouse_workers.protocols import Retention

PREFIX = "pumphouse_"


@dataclass(frozen=True)
class Slot:
    """The state of a replication slot. It is `lost` once the server has invalidated it."""

    confirmed_lsn: int
    lost: bool
    is_active: bool
    retention: Retention


class Slots:
    """Reads, creates and drops one pipeline's replication slots."""

    def __init__(self, connection: Connection, pipeline_id: str) -> None:
        self._connection = connection
        self.main = PREFIX + pipeline_id

    def ahead(self, era: int) -> str:
        """Return the name of the main capture's copy. That of an earlier era is never used."""
        return f"{self.main}_ahead_{era}"

    def new_catch_up_name(self) -> str:
        return f"{self.main}_catchup_{secrets.token_hex(4)}"

    def read(self, name: str) -> Slot | None:
        row = self._connection.execute(
            "select (confirmed_flush_lsn - '0/0')::int8,"
            " wal_status is not distinct from 'lost'"
            " or to_jsonb(s) ->> 'invalidation_reason' is not null, active,"
            " (pg_current_wal_lsn() - restart_lsn)::int8,"
            " (pg_current_wal_lsn() - confirmed_flush_lsn)::int8, safe_wal_size"
            " from pg_replication_slots s"
            " where slot_name = $1 and database = current_database()",
            [name],
        ).fetchone()
        return Slot(row[0] or 0, row[1], row[2], Retention(*row[3:])) if row else None

    def usable(self, name: str) -> Slot | None:
        """Return the slot, unless it is missing or invalidated."""
        slot = self.read(name)
        return slot if slot and not slot.lost else None

    def create_main(self) -> None:
        """Create the main slot. From PostgreSQL 17 it is a failover slot, for standbys."""
        failover = ", failover => true" if self.has_failover else ""
        create = f"select pg_create_logical_replication_slot($1, 'pgoutput'{failover})"
        one(self._connection, create, self.main)

    @property
    def has_failover(self) -> bool:
        return self._connection.info.server_version >= 170000

    def copy_ahead(self, era: int) -> bool:
        """Copy the main slot for the main capture, if that leaves a slot to catch up on."""
        self.drop(self.ahead(era))
        free = one(
            self._connection,
            "select current_setting('max_replication_slots')::int - count(*)"
            " from pg_replication_slots",
        )
        if free < 2:
            return False
        try:
            self.copy(self.main, self.ahead(era))
        except errors.ConfigurationLimitExceeded:
            return False
        return True

    def copy(self, source: str, name: str) -> None:
        one(self._connection, "select pg_copy_logical_replication_slot($1, $2)", source, name)

    def advance(self, name: str, lsn: int) -> None:
        """Move a slot that nobody streams from. The server reads the WAL up to there."""
        self._connection.execute(advance_statement(name, lsn))

    def drop(self, name: str) -> None:
        if self.read(name):
            one(self._connection, "select pg_drop_replication_slot($1)", name)

    def drop_all(self) -> None:
        """Drop every slot. Raises `ObjectInUse` while a connection has yet to let go of one."""
        # The main slot goes last, since a copy that outlived it would stand in for it.
        for name, temporary, pid in self._connection.execute(
            "select slot_name, temporary, active_pid from pg_replication_slots"
            " where starts_with(slot_name, $1) and database = current_database()",
            [f"{self.main}_"],
        ).fetchall():
            if temporary:
                one(self._connection, "select pg_terminate_backend($1)", pid)
            else:
                self.drop(name)
        self.drop(self.main)


def advance_statement(name: str, lsn: int) -> str:
    """Return the SQL that moves a slot forward. It does nothing if the slot is further already.

    The server releases most of the WAL in between only when the statement is run a second time.
    """
    target = f"'{lsn >> 32:X}/{lsn & 0xFFFFFFFF:X}'::pg_lsn"
    return (
        f"select pg_replication_slot_advance(slot_name, {target}) from pg_replication_slots"
        f" where slot_name = '{name}' and confirmed_flush_lsn <= {target}"
    )


def current_lsn(connection: Connection) -> int:
    return int(one(connection, "select (pg_current_wal_lsn() - '0/0')::int8"))
