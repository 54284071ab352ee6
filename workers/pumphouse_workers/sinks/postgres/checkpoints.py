"""The fence and the checkpoint, in the sink's own schema `pumphouse`."""

import hashlib
from collections.abc import Mapping

from pydantic import TypeAdapter

from pumphouse.errors import Blocked, Transient, UnknownFormat
from pumphouse.fencing import Outbid, Token
from pumphouse.positions import Position
from pumphouse.progress import Checkpoint, TableState
from pumphouse_workers.postgres.connection import Connection, one, query, quoted
from pumphouse_workers.protocols import Ownership

CHECKPOINT_FORMAT = 1

_STATE = TypeAdapter(TableState)
_DDL_LOCK = int.from_bytes(b"pumpsink")
_MINE = "pipeline_id = $1 and sink = $2"


def installed(connection: Connection) -> bool:
    return bool(one(connection, "select to_regclass('pumphouse.tables') is not null"))


def lock_for_ddl(connection: Connection) -> None:
    """IF NOT EXISTS still fails when two transactions race."""
    connection.execute("select pg_advisory_xact_lock($1)", [_DDL_LOCK])


def notes_table(target: str) -> str:
    """Where a copy in progress notes the rows to keep, or in a table with no key, to remove."""
    return f"pumphouse.copy_{hashlib.sha256(target.encode()).hexdigest()[:24]}"


def owners(connection: Connection) -> dict[str, tuple[str, str]]:
    """The pipeline's and the sink's name for each target."""
    rows = connection.execute(
        "select target, pipeline, sink from pumphouse.tables"
        " join pumphouse.checkpoints using (pipeline_id, sink)"
    )
    return {target: (pipeline, sink) for target, pipeline, sink in rows}


def target_taken(target: str, pipeline: str, sink: str) -> Blocked:
    return Blocked(
        "target_taken",
        f"Table {target} at the sink is already written by sink {sink} of pipeline {pipeline}.",
        "Remove that one, or use another database.",
    )


def forget(connection: Connection, pipeline_id: str, sink: str) -> None:
    with connection.transaction():
        for (target,) in connection.execute(
            f"select target from pumphouse.tables where {_MINE}", [pipeline_id, sink]
        ).fetchall():
            connection.execute(f"drop table if exists {notes_table(target)}")
        connection.execute(f"delete from pumphouse.checkpoints where {_MINE}", [pipeline_id, sink])


class CheckpointRow:
    def __init__(self, connection: Connection, ownership: Ownership) -> None:
        self._connection = connection
        self._ownership = ownership
        self._key = [ownership.pipeline_id, ownership.sink]
        token = ownership.token
        self._token = [token.placement, token.epoch, token.nonce]
        self._position: Position | None = None

    def fence(self) -> Checkpoint:
        """Writes our token, after which no earlier owner can commit, and reads the checkpoint."""
        self._install()
        execute = self._connection.execute
        with self._connection.transaction():
            execute(
                "insert into pumphouse.checkpoints"
                " (pipeline_id, sink, placement, epoch, nonce, pipeline, format)"
                " values ($1, $2, $3, $4, $5, $6, $7) on conflict do nothing",
                [*self._key, *self._token, self._ownership.pipeline, CHECKPOINT_FORMAT],
            )
            version, self._position, *stored = execute(
                "select format, position, placement, epoch, nonce from pumphouse.checkpoints"
                f" where {_MINE} for update",
                self._key,
            ).fetchall()[0]
            if version != CHECKPOINT_FORMAT:
                raise UnknownFormat("The sink's checkpoint", version, CHECKPOINT_FORMAT)
            if not self._ownership.token.may_replace(Token(*stored)):
                raise Outbid(Token(*stored))
            # A removed sink's last owner must not put its row back.
            self._ownership.confirm()
            execute(
                "update pumphouse.checkpoints set placement = $3, epoch = $4, nonce = $5"
                f" where {_MINE}",
                [*self._key, *self._token],
            )
            states = execute(f"select target, state from pumphouse.tables where {_MINE}", self._key)
            tables = {target: _STATE.validate_json(state) for target, state in states}
        return Checkpoint(self._position, tables)

    def advance(self, position: Position, tables: Mapping[str, TableState | None]) -> None:
        """Compare-and-set, inside the transaction that holds the data."""
        moved = self._connection.execute(
            f"update pumphouse.checkpoints set position = $7 where {_MINE}"
            " and (placement, epoch, nonce) = ($3, $4, $5) and position is not distinct from $6",
            [*self._key, *self._token, self._position, position],
        )
        if moved.rowcount != 1:
            raise Transient("fenced", "The sink has another owner, or another checkpoint.")
        self._position = position
        for target, state in tables.items():
            self._store(target, state)

    def _store(self, target: str, state: TableState | None) -> None:
        execute = self._connection.execute
        if state is None:
            execute(
                f"delete from pumphouse.tables where {_MINE} and target = $3", [*self._key, target]
            )
            execute(f"drop table if exists {notes_table(target)}")
        elif not execute(
            "insert into pumphouse.tables as t (pipeline_id, sink, target, state)"
            " values ($1, $2, $3, $4) on conflict (target) do update set state = $4"
            " where (t.pipeline_id, t.sink) = ($1, $2)",
            [*self._key, target, _STATE.dump_json(state).decode()],
        ).rowcount:
            raise target_taken(target, *owners(self._connection)[target])

    def _install(self) -> None:
        if installed(self._connection):
            return
        with self._connection.transaction():
            lock_for_ddl(self._connection)
            ensure_schema(self._connection, "pumphouse")
            self._connection.execute(query(__package__, "create_bookkeeping"))


def ensure_schema(connection: Connection, name: str) -> None:
    """Looks first, since even CREATE SCHEMA IF NOT EXISTS needs the privilege to create."""
    if not one(connection, "select exists (select from pg_namespace where nspname = $1)", name):
        lock_for_ddl(connection)
        connection.execute(f"create schema if not exists {quoted(name)}")
