"""The PostgreSQL `Source`: one claim's stream, catalog and chunks."""

import time
from contextlib import ExitStack
from dataclasses import replace

from psycopg import errors

from pumphouse import positions
from pumphouse.changes import Batch
from pumphouse.errors import Blocked
from pumphouse.positions import Position
from pumphouse.progress import Copy
from pumphouse.specs import SourceSpec
from pumphouse.tables import Catalog, Table
from pumphouse_workers.postgres.connection import Connection, connect, one
from pumphouse_workers.postgres.errors import explained
from pumphouse_workers.postgres.eviction import application_name, evict
from pumphouse_workers.protocols import Ownership
from pumphouse_workers.sources.postgres.catalog import CatalogReader, SourceTable
from pumphouse_workers.sources.postgres.copier import Copier
from pumphouse_workers.sources.postgres.decoder import MAX_BATCH_BYTES, Decoded, Decoder
from pumphouse_workers.sources.postgres.markers import Markers
from pumphouse_workers.sources.postgres.pgoutput import Relation
from pumphouse_workers.sources.postgres.publication import Publication, Slot, history_lost, records
from pumphouse_workers.sources.postgres.replication import Replication
from pumphouse_workers.sources.postgres.snapshot import Snapshot

_IDLE_PROGRESS_SECONDS = 2.0
# A reader that is this far behind gains more from full batches than from prompt ones.
_BEHIND_SECONDS = 0.5
_BEHIND_WAIT_SECONDS = 0.005
_PUBLICATION_SKIPPED = "55000"

# A marker needs no standby's word, and we give way to the application's locks.
_SETTINGS = {"synchronous_commit": "local", "lock_timeout": "500ms"}


class PostgresSource:
    _replication: Replication
    _decoder: Decoder

    def __init__(self, spec: SourceSpec, url: str, ownership: Ownership) -> None:
        self._patterns = spec.patterns
        self._url = url
        self._ownership = ownership
        self._name = application_name(ownership.pipeline_id, None)
        self._resources = ExitStack()
        self._connection = self._connect()
        self._resources.callback(self._connection.close)
        self._publication = Publication(self._connection, ownership.pipeline_id)
        self._markers = Markers(ownership.pipeline_id)
        self._copier = Copier(self._connection, self._connect, self._markers)
        self._resources.callback(self._copier.close)
        self._tables: dict[str, tuple[SourceTable, int]] = {}
        self._announced: dict[bytes | None, Catalog] = {}
        self._acknowledged: Position = ""
        self._idle_at = 0.0

    @property
    def lag_seconds(self) -> float:
        return self._decoder.lag_seconds

    @property
    def silent_seconds(self) -> float:
        return self._replication.silent_seconds

    @property
    def ready_to_copy(self) -> bool:
        return self._copier.ready

    @explained("source")
    def start(self, boundary: Position | None) -> Position:
        evict(self._connection, self._name, self._ownership.confirm)
        record = records(self._connection).get(self._ownership.pipeline_id)
        if record is None:
            raise self._lost(f"Publication {self._publication.name} is gone from the source.")
        self._usable_slot()
        self._replication = Replication(self._url, self._name)
        self._resources.callback(self._replication.close)
        if self._replication.identify() != (record.system_id, record.timeline):
            raise self._lost("The source has another history: it was restored or promoted.")

        asked_lsn = positions.offset_of(boundary) if boundary else 0
        self._replication.start(self._publication.name, asked_lsn)
        # Asking for too early a start is no error. Now that the slot is ours, it cannot move.
        confirmed_lsn = self._usable_slot().confirmed_lsn or 0
        self._acknowledged = positions.boundary(record.era, confirmed_lsn)
        start = positions.boundary(record.era, max(asked_lsn, confirmed_lsn))
        self._decoder = Decoder(start, self._markers.prefix, self._shape_in_log)
        return start

    @explained("source")
    def read(self, timeout_seconds: float) -> list[Batch]:
        messages = self._replication.receive(timeout_seconds, MAX_BATCH_BYTES)
        if messages and self.lag_seconds > _BEHIND_SECONDS:
            messages += self._top_up(MAX_BATCH_BYTES - sum(map(len, messages)))
        if _PUBLICATION_SKIPPED in self._replication.warnings:
            raise self._lost(f"Publication {self._publication.name} was missing for a time.")
        decoded = self._decoder.feed(messages)
        if not decoded and time.monotonic() >= self._idle_at:
            decoded = self._decoder.idle_progress()
        if decoded:
            self._idle_at = time.monotonic() + _IDLE_PROGRESS_SECONDS
        return [self._with_what_it_marks(each) for each in decoded]

    def _top_up(self, room_bytes: int) -> list[bytes]:
        if room_bytes <= 0:
            return []
        time.sleep(_BEHIND_WAIT_SECONDS)
        return self._replication.receive(0, room_bytes)

    def _with_what_it_marks(self, decoded: Decoded) -> Batch:
        batch = self._copier.place(decoded.batch, decoded.marker)
        catalog = self._announced.pop(decoded.marker, None)
        return replace(batch, catalog=catalog) if catalog else batch

    @explained("source")
    def keep_alive(self) -> None:
        self._replication.keep_alive()

    @explained("source")
    def acknowledge(self, boundary: Position) -> None:
        if boundary > self._acknowledged:
            self._replication.confirm(positions.offset_of(boundary))
            self._acknowledged = boundary

    @explained("source")
    def check_reached(self, position: Position) -> None:
        end_lsn = one(self._connection, "select (pg_current_wal_insert_lsn() - '0/0')::int8")
        if positions.offset_of(position) > end_lsn:
            raise self._lost("A sink is ahead of the source's log, so the source was restored.")

    @explained("source")
    def retained_bytes(self) -> int | None:
        return self._usable_slot().retained_bytes

    @explained("source")
    def examine(self) -> tuple[Catalog, list[Blocked]] | None:
        self._copier.release_scans()
        visible = Snapshot.parse(one(self._connection, "select pg_current_snapshot()::text"))
        self._decoder.xids[:] = [xid for xid in self._decoder.xids if not visible.sees(xid)]
        return self._read_catalog()

    def _read_catalog(self) -> tuple[Catalog, list[Blocked]] | None:
        reader = CatalogReader(self._connection)
        try:
            tables, problems = self._publication.reconcile(reader, self._patterns)
        except errors.LockNotAvailable:
            return None
        except errors.UndefinedObject:
            raise self._lost(f"Publication {self._publication.name} was dropped.") from None
        members = self._publication.members()
        if any(table.oid not in members for table in tables):
            return None
        self._tables = {table.qualified: (table, members[table.oid]) for table in tables}
        return Catalog(tuple(reader.entry(*each) for each in self._tables.values())), problems

    @explained("source")
    def announce(self, catalog: Catalog) -> bool:
        marker = self._markers.write(self._connection)
        # It is true at the marker only if it is true both before and after.
        after = self._read_catalog()
        if after is None or after[0].digest != catalog.digest:
            return False
        self._announced[marker] = catalog
        return True

    @explained("source")
    def copy(self, table: str, copy: Copy) -> bool:
        source, membership = self._tables[table]
        return self._copier.copy(source, membership, copy, self._decoder.xids)

    def close(self) -> None:
        self._resources.close()

    def _connect(self) -> Connection:
        return connect(self._url, "source", self._name, _SETTINGS)

    def _shape_in_log(self, relation: Relation) -> Table:
        return CatalogReader(self._connection).shape_in_log(relation)

    def _usable_slot(self) -> Slot:
        slot = self._publication.slot()
        if slot is None or slot.lost:
            fate = "has been invalidated" if slot else "is gone from the source"
            raise self._lost(f"Replication slot {self._publication.name} {fate}.")
        return slot

    def _lost(self, cause: str) -> Blocked:
        return history_lost(self._ownership.pipeline, cause)
