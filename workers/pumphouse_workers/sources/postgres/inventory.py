"""Lists and drops the slots and publications that any Pumphouse cluster has left on a server."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal, TypeAlias

from psycopg import errors
from pydantic import BaseModel, ValidationError

from pumphouse.decisions import DECISIONS
from pumphouse.errors import Blocked, PumphouseError, Transient
from pumphouse_workers.drivers.postgres.connection import Connection, connect, one, quoted
from pumphouse_workers.drivers.postgres.errors import explained
from pumphouse_workers.sources.postgres.publication import INSTALL_LOCK
from pumphouse_workers.sources.postgres.slots import PREFIX

#: See `slots` for the copies. A `removal_record` is an empty publication with no slot.
Kind: TypeAlias = Literal[
    "main_slot", "ahead_slot", "catchup_slot", "publication", "removal_record"
]

# Whole names, since a user's own slot or publication may start with the same word.
_ID = rf"{PREFIX}(?P<id>[0-9a-f]{{16}})"
_SLOT_NAME = re.compile(rf"{_ID}(?:(?P<ahead>_ahead_[0-9]+)|(?P<catchup>_catchup_[0-9a-f]{{8}}))?")
_PUBLICATION_NAME = re.compile(rf"{_ID}(?P<removed>_removed)?")

_SLOTS = """
select slot_name, database, active,
  (case when pg_is_in_recovery() then pg_last_wal_replay_lsn() else pg_current_wal_lsn() end
   - restart_lsn)::int8,
  wal_status is not distinct from 'lost' or to_jsonb(s) ->> 'invalidation_reason' is not null
from pg_replication_slots s where plugin = 'pgoutput' order by database, slot_name
"""
_PUBLICATIONS = """
select pubname, obj_description(oid, 'pg_publication') from pg_publication order by pubname
"""
_LOCKED_DATABASES = """
select datname from pg_locks join pg_database d on d.oid = database
where locktype = 'advisory' and granted and pid <> pg_backend_pid()
  and objsubid = 1 and (classid::int8 << 32 | objid::int8) = $1
"""


@dataclass(frozen=True)
class Entry:
    """One slot or publication of ours."""

    name: str
    kind: Kind
    database: str
    pipeline_id: str
    #: The pipeline's name, from its publication. None if that is gone, or in another database.
    pipeline: str | None
    #: The rest is None for a publication. An invalidated slot keeps no log.
    active: bool | None = None
    invalidated: bool | None = None
    retained_bytes: int | None = None

    @property
    def is_slot(self) -> bool:
        return self.kind.endswith("_slot")


@dataclass(frozen=True)
class Contents:
    """Our slots on the whole server, and our publications in the database of the connection."""

    database: str
    entries: list[Entry]
    is_standby: bool
    #: The databases in which somebody else held `INSTALL_LOCK`, just after the entries were read.
    locked_databases: set[str]


class _Comment(BaseModel):
    """The part of a publication's `Record` that says whose it is, whichever release wrote it."""

    format: int
    pipeline: str
    decisions: str = ""


class Inventory:
    """Reads what every pipeline keeps on one server. It needs no pipeline's settings."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @explained("source")
    def read(self) -> Contents:
        database = one(self._connection, "select current_database()")
        publications = list(self._publications(database))
        names = {each.pipeline_id: each.pipeline for each in publications if each.pipeline}
        entries = [*self._slots(names), *publications]
        locked = {name for (name,) in self._connection.execute(_LOCKED_DATABASES, [INSTALL_LOCK])}
        is_standby = one(self._connection, "select pg_is_in_recovery()")
        return Contents(database, entries, is_standby, locked)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold `INSTALL_LOCK`, so that no `apply` is between making a slot and storing it."""
        with explained("source"):
            try:
                with self._connection.transaction():
                    self._connection.execute("set local lock_timeout = '2min'")
                    self._connection.execute("select pg_advisory_lock($1)", [INSTALL_LOCK])
            except errors.LockNotAvailable:
                raise Transient(
                    "source_locked",
                    "Another command, such as `apply`, has been changing the source for 2 minutes.",
                    "Let it finish, then run this again.",
                ) from None
        try:
            yield
        finally:
            # A broken connection has let go of it, and must not hide the block's own error.
            with suppress(errors.OperationalError):
                self._connection.execute("select pg_advisory_unlock($1)", [INSTALL_LOCK])

    def drop(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """Drop one pipeline's entries in this database, and yield each once it is gone.

        Ends no connection: it stops at a slot that has come into use.
        """
        # A copy that outlived the main slot would stand in for it. The publication goes last.
        for entry in sorted(entries, key=lambda each: (not each.is_slot, each.kind == "main_slot")):
            with explained("source"):
                self._drop(entry)
            yield entry

    def _drop(self, entry: Entry) -> None:
        try:
            if entry.is_slot:
                one(self._connection, "select pg_drop_replication_slot($1)", entry.name)
            else:
                self._connection.execute(f"drop publication {quoted(entry.name)}")
        except errors.UndefinedObject:
            pass
        except errors.ObjectInUse:
            raise Transient(
                "slot_in_use",
                f"Slot {entry.name} has just come into use, so it is no orphan and was kept.",
                "Look for the cluster that reads it.",
            ) from None
        except errors.InsufficientPrivilege:
            who = "a user with REPLICATION" if entry.is_slot else "the publication's owner"
            raise Blocked(
                "source_denied",
                f"User {self._connection.info.user} may not drop {entry.name}.",
                f"Run this again with {who} in the URL.",
            ) from None

    def _slots(self, names: dict[str, str]) -> Iterator[Entry]:
        for name, database, active, retained, lost in self._connection.execute(_SLOTS).fetchall():
            if found := _SLOT_NAME.fullmatch(name):
                copy: Kind = "ahead_slot" if found["ahead"] else "catchup_slot"
                kind = copy if found["ahead"] or found["catchup"] else "main_slot"
                pipeline, size = names.get(found["id"]), 0 if lost else retained
                yield Entry(name, kind, database, found["id"], pipeline, active, lost, size)

    def _publications(self, database: str) -> Iterator[Entry]:
        for name, text in self._connection.execute(_PUBLICATIONS).fetchall():
            found, comment = _PUBLICATION_NAME.fullmatch(name), _parse(text)
            if found and comment and found["removed"]:
                yield Entry(name, "removal_record", database, found["id"], _removed_name(comment))
            elif found and comment:
                yield Entry(name, "publication", database, found["id"], comment.pipeline)


@contextmanager
def open_inventory(url: str) -> Iterator[Inventory]:
    with connect(url, "source") as connection:
        yield Inventory(connection)


@explained("source")
def slot_wal_limit(url: str) -> str | None:
    """Return the server's `max_slot_wal_keep_size`, such as "50GB", or None if it has no limit."""
    with connect(url, "source") as connection:
        limit = str(one(connection, "show max_slot_wal_keep_size"))
    return None if limit == "-1" else limit


def _removed_name(comment: _Comment) -> str | None:
    """Return the name of a removed pipeline, which only its decisions have."""
    try:
        return DECISIONS.validate_json(comment.decisions).pipeline
    except PumphouseError:
        return None


def _parse(text: str | None) -> _Comment | None:
    try:
        return _Comment.model_validate_json(text or "")
    except ValidationError:
        return None
