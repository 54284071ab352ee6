"""The PostgreSQL `Sink`: data, fence and checkpoint commit in one transaction."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import psycopg
from psycopg.pq import TransactionStatus

from pumphouse.changes import Batch, Change, Chunk
from pumphouse.errors import Transient
from pumphouse.positions import Position
from pumphouse.progress import Checkpoint, TableState
from pumphouse.tables import Table
from pumphouse_workers.postgres.connection import connect
from pumphouse_workers.postgres.errors import explain, explained
from pumphouse_workers.postgres.eviction import application_name, evict
from pumphouse_workers.protocols import Ownership
from pumphouse_workers.sinks.postgres import targets
from pumphouse_workers.sinks.postgres.checkpoints import CheckpointRow
from pumphouse_workers.sinks.postgres.statements import HELD_TO_THE_INDEX
from pumphouse_workers.sinks.postgres.table_writer import TableWriter

# Stronger settings, such as remote_apply, are kept.
_DURABLE = """
select set_config('synchronous_commit', 'on', false)
where current_setting('synchronous_commit') in ('off', 'local', 'remote_write')
"""


class PostgresSink:
    def __init__(self, url: str, ownership: Ownership) -> None:
        self._ownership = ownership
        self._name = application_name(ownership.pipeline_id, ownership.sink)
        self._connection = connect(url, "sink", self._name, HELD_TO_THE_INDEX)
        self._row = CheckpointRow(self._connection, ownership)
        self._writers: dict[str, TableWriter] = {}
        self._writing = ""

    @explained("sink")
    def start(self) -> Checkpoint:
        self._connection.execute(_DURABLE)
        # As in PostgreSQL's own replication, triggers and foreign keys have run at the source.
        with suppress(psycopg.errors.InsufficientPrivilege):
            self._connection.execute("set session_replication_role = replica")
        evict(self._connection, self._name, self._ownership.confirm)
        return self._row.fence()

    @explained("sink")
    def missing(self, tables: Collection[Table]) -> list[Table]:
        by_name = {targets.name_of(table): table for table in tables}
        rows = self._connection.execute(
            "select name from unnest($1::text[]) as name where to_regclass(name) is null",
            [list(by_name)],
        )
        return [by_name[name] for (name,) in rows]

    def prepare(self, table: Table, former: Table) -> None:
        with self._in_transaction(table.qualified):
            target = targets.prepare(self._connection, table, former)
            self._writers[table.qualified] = TableWriter(self._connection, table, target)

    def write(self, batches: Sequence[Batch], copying: Collection[str]) -> set[str]:
        with self._in_transaction():
            return self._write(batches, copying)

    def _write(self, batches: Sequence[Batch], copying: Collection[str]) -> set[str]:
        by_table: dict[str, list[Change]] = defaultdict(list)
        for batch in batches:
            lists = {number: by_table[table.qualified] for number, table in batch.tables.items()}
            for change in batch.changes():
                lists[change[1]].append(change)
        try:
            return self._apply(by_table, copying, careful=False)
        except psycopg.IntegrityError:
            in_order = [
                (batch.tables[change[1]].qualified, change)
                for batch in batches
                for change in batch.changes()
            ]
            return self._write_in_halves(in_order, copying)

    def _write_in_halves(
        self, changes: Sequence[tuple[str, Change]], copying: Collection[str]
    ) -> set[str]:
        """A user's own constraints can refuse merged changes that they take in source order."""
        by_table: dict[str, list[Change]] = defaultdict(list)
        for name, change in changes:
            by_table[name].append(change)
        try:
            return self._apply(by_table, copying, careful=True)
        except psycopg.IntegrityError:
            if len(changes) == 1:
                raise
        middle = len(changes) // 2
        first = self._write_in_halves(changes[:middle], copying)
        return first | self._write_in_halves(changes[middle:], copying)

    def _apply(
        self, by_table: Mapping[str, list[Change]], copying: Collection[str], careful: bool
    ) -> set[str]:
        diverged = set()
        with self._connection.transaction():
            for name, changes in by_table.items():
                self._writing = name
                if not self._writers[name].apply(changes, name in copying, careful):
                    diverged.add(name)
        return diverged

    def begin_copy(self, table: Table) -> None:
        with self._in_transaction(table.qualified):
            self._writers[table.qualified].begin_copy()

    def write_chunk(self, chunk: Chunk) -> None:
        with self._in_transaction(chunk.table.qualified):
            self._writers[chunk.table.qualified].write_chunk(chunk)

    def end_copy(self, table: Table) -> None:
        with self._in_transaction(table.qualified):
            self._writers[table.qualified].end_copy()

    def commit(self, position: Position, tables: Mapping[str, TableState | None]) -> None:
        with self._in_transaction():
            self._row.advance(position, tables)
            self._connection.commit()

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _in_transaction(self, table: str = "") -> Iterator[None]:
        self._writing = table
        try:
            if self._connection.info.transaction_status == TransactionStatus.IDLE:
                self._connection.execute("begin")
            yield
        except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn) as error:
            # Somebody has changed the target. A new start looks at it again.
            cause = explain(error, "sink", self._writing).cause
            raise Transient("target_changed", cause) from None
        except psycopg.Error as error:
            raise explain(error, "sink", self._writing) from None
