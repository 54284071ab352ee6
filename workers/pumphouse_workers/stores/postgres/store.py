"""A sink's `store` key: a PostgreSQL database for a sink that cannot keep state itself."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager

from pumphouse.decisions import Decisions
from pumphouse.errors import Blocked
from pumphouse.positions import Position
from pumphouse.progress import Checkpoint, CheckpointDelta
from pumphouse_workers.dead_letters.store import DeadLetterStore
from pumphouse_workers.drivers.postgres.connection import Connection, connect, parse_url
from pumphouse_workers.drivers.postgres.errors import explained
from pumphouse_workers.drivers.postgres.eviction import application_name, evict
from pumphouse_workers.protocols import CheckpointStore, ConnectorContext, SinkCheck, SinkRecords
from pumphouse_workers.stores.postgres import decision_table, server
from pumphouse_workers.stores.postgres.checkpoints import CheckpointRow
from pumphouse_workers.stores.postgres.records import PostgresDeadLetterStore, open_records


class Store:
    """Keeps an event sink's checkpoint, dead letters and decisions in PostgreSQL."""

    def __init__(self, url: str) -> None:
        self._url = url
        try:
            parse_url(url)
        except Blocked as error:
            raise Blocked("bad_option", f"store: {error.cause}", error.remedy) from None

    @explained("sink")
    def check(self, pipeline: str, sink: str) -> SinkCheck:
        with server.open_connection(self._url) as connection:
            return server.check(connection, pipeline, sink, set())

    def probe(self) -> None:
        connect(self._url, "sink").close()

    def read_decisions(self, pipeline: str, sink: str) -> list[Decisions]:
        return decision_table.read(self._url, pipeline, sink)

    def write_decisions(self, decided: Decisions, sink: str) -> bool:
        return decision_table.write(self._url, decided, sink)

    def records(self, pipeline_id: str, sink: str) -> AbstractContextManager[SinkRecords]:
        return open_records(self._url, pipeline_id, sink)

    @contextmanager
    def checkpoint_store(
        self, context: ConnectorContext
    ) -> Iterator[tuple[CheckpointStore, DeadLetterStore]]:
        """Open the checkpoint store and the dead letter store, on one connection."""
        key = context.pipeline_id, context.sink
        with closing(server.open_connection(self._url, application_name(*key))) as connection:
            yield _CheckpointStore(connection, context), PostgresDeadLetterStore(connection, *key)


class _CheckpointStore:
    """A `CheckpointRow` that commits by itself, since the data goes elsewhere."""

    def __init__(self, connection: Connection, context: ConnectorContext) -> None:
        self._connection = connection
        self._context = context
        self._name = name = application_name(context.pipeline_id, context.sink)
        # The store has no targets, so each table is listed under a name unique to this sink.
        self._row = CheckpointRow(connection, context, lambda table: f"{name} {table.qualified}")

    @explained("sink")
    def fence(self) -> Checkpoint:
        evict(self._connection, self._name, self._context.confirm)
        return self._row.fence()

    @explained("sink")
    def advance(self, position: Position, delta: CheckpointDelta) -> None:
        with self._connection.transaction():
            self._row.advance(position, delta)
