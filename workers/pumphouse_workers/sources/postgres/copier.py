"""Reads tables in chunks while the stream runs, and places each chunk at a marker in the log."""

import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from psycopg import errors, sql

from pumphouse.changes import Batch, Change, Chunk, Row
from pumphouse.progress import Copy
from pumphouse.tables import Table
from pumphouse_workers.postgres.connection import Connection, one, query, quoted
from pumphouse_workers.racing import absorb
from pumphouse_workers.sources.postgres.catalog import CatalogReader, SourceTable
from pumphouse_workers.sources.postgres.copy_out import CopyOut
from pumphouse_workers.sources.postgres.markers import Markers
from pumphouse_workers.sources.postgres.snapshot import Snapshot

CHUNK_BYTES = 1024 * 1024
_FIRST_CHUNK_ROWS = 500
_MAX_CHUNK_ROWS = 50_000
#: A chunk that this much has raced is read again, which keeps memory bounded.
_MAX_RACING_BYTES = 16 * CHUNK_BYTES
_SCAN_IDLE_SECONDS = 60


@dataclass
class _Placing:
    """A chunk whose marker has been written and not yet read."""

    marker: bytes
    chunk: Chunk
    #: None where the sink itself applies all that the chunk's snapshot did not see.
    snapshot: Snapshot | None
    racing: list[Change]
    racing_bytes: int = 0


@dataclass
class _Scan:
    """One pass over a table with no key, under one snapshot."""

    connection: Connection
    table: Table
    rows: CopyOut
    used_at: float


class Copier:
    def __init__(
        self, connection: Connection, connect: Callable[[], Connection], markers: Markers
    ) -> None:
        self._connection = connection
        self._connect = connect
        self._markers = markers
        self._placing: _Placing | None = None
        #: By the cursor that continues them.
        self._scans: dict[str, _Scan] = {}
        self._writers: dict[tuple[int, int], set[str]] = {}
        self._chunk_rows: dict[int, int] = {}

    @property
    def ready(self) -> bool:
        return self._placing is None

    def copy(self, source: SourceTable, membership: int, copy: Copy, streamed: list[int]) -> bool:
        """`streamed` has the xids that the stream has passed, which a chunk must see."""
        if not self._writers_gone(source, membership):
            return False
        try:
            if source.key:
                self._placing = self._read_keyed(source, copy, streamed)
            elif copy.cursor in self._scans:
                self._placing = self._continue_scan(copy)
            else:
                self._placing = self._start_scan(source, copy, streamed)
        except (errors.LockNotAvailable, errors.UndefinedTable, errors.InvalidSchemaName):
            return False
        return self._placing is not None

    def place(self, batch: Batch, marker: bytes | None) -> Batch:
        """Called with every batch. Gives the chunk to the one that ends with its marker."""
        placing = self._placing
        if placing is None:
            return batch
        if placing.snapshot:
            self._collect_racing(placing, placing.snapshot, batch)
        if placing.racing_bytes > _MAX_RACING_BYTES:
            self._placing = None
            self._end_scan(placing.chunk.end)
        elif marker == placing.marker:
            self._placing = None
            chunk = absorb(placing.chunk, placing.racing) if placing.racing else placing.chunk
            return replace(batch, chunk=chunk)
        return batch

    def release_scans(self) -> None:
        """Ends scans that no sink follows, or whose lock the application is waiting for."""
        for cursor, scan in list(self._scans.items()):
            if time.monotonic() - scan.used_at > _SCAN_IDLE_SECONDS or one(
                self._connection,
                "select exists (select from pg_locks where not granted"
                " and $1 = any(pg_blocking_pids(pid)))",
                scan.connection.info.backend_pid,
            ):
                self._end_scan(cursor)

    def close(self) -> None:
        for cursor in list(self._scans):
            self._end_scan(cursor)

    def _writers_gone(self, source: SourceTable, membership: int) -> bool:
        """Waits out, once, the writers whose changes this claim's stream may not carry.

        They wrote before the table was published, or their commit was logged before this claim
        began to read and is not visible yet.
        """
        key = (source.oid, membership)
        if self._writers.get(key) != set():
            oids = [part.oid for part in (source, *source.leaves)]
            now = {
                row[0] for row in self._connection.execute(query(__package__, "writers"), [oids])
            }
            self._writers[key] = self._writers.get(key, now) & now
        return not self._writers[key]

    @staticmethod
    def _take_snapshot(
        connection: Connection, source: SourceTable, streamed: list[int]
    ) -> tuple[Snapshot, Table] | None:
        """The lock comes first, and keeps DDL and TRUNCATE out until the marker is written."""
        connection.execute("set transaction isolation level repeatable read")
        connection.execute(f"lock table {source.only} in access share mode")
        snapshot = Snapshot.parse(one(connection, "select pg_current_snapshot()::text"))
        # A commit is in the log before it is visible.
        streamed[:] = [xid for xid in streamed if not snapshot.sees(xid)]
        reader = CatalogReader(connection)
        current = reader.describe([source.oid]).get(source.oid)
        if streamed or current is None or _layout(current) != _layout(source):
            return None
        return snapshot, reader.shape(current)

    def _read_keyed(self, source: SourceTable, copy: Copy, streamed: list[int]) -> _Placing | None:
        with self._connection.transaction():
            taken = self._take_snapshot(self._connection, source, streamed)
            if taken is None:
                return None
            snapshot, table = taken
            path = ", ".join(["pg_catalog", *source.operator_schemas])
            self._connection.execute("select set_config('search_path', $1, true)", [path])
            if copy.cursor is None:
                rows, end = self._read_strays(source, table, copy), None
            else:
                rows, end = self._read_range(source, table, copy.cursor)
            chunk = Chunk(table, copy.id, copy.cursor, end, rows)
            return _Placing(self._markers.write(self._connection), chunk, snapshot, [])

    def _read_range(
        self, source: SourceTable, table: Table, cursor: str
    ) -> tuple[list[Row], str | None]:
        key = ", ".join(map(quoted, table.key_names))
        after = f"where ({key}) > {self._literal(json.loads(cursor))}" if cursor else ""
        limit = self._chunk_rows.get(source.oid, _FIRST_CHUNK_ROWS)
        out = CopyOut(self._connection, f"{_select(source)} {after} order by {key} limit {limit}")
        rows = out.read(2 * CHUNK_BYTES)
        finished = out.finished and len(rows) < limit
        fitting = len(rows) * CHUNK_BYTES // max(out.bytes_read, 1)
        self._chunk_rows[source.oid] = max(1, min(fitting, limit * 8, _MAX_CHUNK_ROWS))
        out.discard_rest()
        if finished:
            return rows, None
        return rows, json.dumps([(rows[-1][index] or b"").decode() for index in table.key])

    def _read_strays(self, source: SourceTable, table: Table, copy: Copy) -> list[Row]:
        key = ", ".join(map(quoted, table.key_names))
        wanted = ", ".join(self._literal(list(stray)) for stray in copy.strays)
        out = CopyOut(self._connection, f"{_select(source)} where ({key}) in ({wanted})")
        rows = out.read(8 * CHUNK_BYTES)
        out.discard_rest()
        return rows

    def _literal(self, values: list[str]) -> str:
        return f"({', '.join(sql.Literal(value).as_string(self._connection) for value in values)})"

    def _start_scan(self, source: SourceTable, copy: Copy, streamed: list[int]) -> _Placing | None:
        """The first chunk empties the target, and carries only what raced the snapshot."""
        connection, cursor = self._connect(), secrets.token_hex(8)
        try:
            connection.execute("begin")
            taken = self._take_snapshot(connection, source, streamed)
            if taken is None:
                return None
            snapshot, table = taken
            rows = CopyOut(connection, _select(source))
            self._scans[cursor] = _Scan(connection, table, rows, time.monotonic())
        finally:
            if cursor not in self._scans:
                connection.close()
        chunk = Chunk(table, copy.id, copy.cursor, cursor, [], restart=True)
        return _Placing(self._markers.write(self._connection), chunk, snapshot, [])

    def _continue_scan(self, copy: Copy) -> _Placing:
        scan = self._scans.pop(copy.cursor or "")
        cursor = secrets.token_hex(8)
        self._scans[cursor], scan.used_at = scan, time.monotonic()
        rows = scan.rows.read(CHUNK_BYTES)
        marker = self._markers.write(self._connection)
        if not scan.rows.finished:
            return _Placing(marker, Chunk(scan.table, copy.id, copy.cursor, cursor, rows), None, [])
        # If this succeeds, the lock was held up to the last marker.
        scan.connection.execute("commit")
        self._end_scan(cursor)
        return _Placing(marker, Chunk(scan.table, copy.id, copy.cursor, None, rows), None, [])

    def _end_scan(self, cursor: str | None) -> None:
        if scan := self._scans.pop(cursor or "", None):
            scan.connection.close()

    @staticmethod
    def _collect_racing(placing: _Placing, snapshot: Snapshot, batch: Batch) -> None:
        name = placing.chunk.table.qualified
        numbers = {number for number, table in batch.tables.items() if table.qualified == name}
        for _, xid, _, changes in batch.transactions if numbers else ():
            if not snapshot.sees(xid):
                racing = [change for change in changes if change[1] in numbers]
                placing.racing += racing
                placing.racing_bytes += sum(
                    32 + len(value or b"") for *_, old, new in racing for value in (*old, *new)
                )


def _select(source: SourceTable) -> str:
    return f"select {', '.join(quoted(each.name) for each in source.stored)} from {source.only}"


def _layout(source: SourceTable) -> object:
    return source.qualified, source.key, [(each.name, each.type) for each in source.attributes]
