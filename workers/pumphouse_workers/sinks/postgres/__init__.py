"""The PostgreSQL sink: exactly once, in whole source transactions."""

import hashlib
from collections.abc import Iterator, Sequence

from pumphouse.errors import Blocked
from pumphouse.secrets import Secrets
from pumphouse.specs import SinkSpec
from pumphouse.tables import Table
from pumphouse_workers.postgres.connection import (
    Connection,
    connect,
    one,
    parse_url,
    place_of,
    quoted,
)
from pumphouse_workers.postgres.errors import explained
from pumphouse_workers.postgres.eviction import application_name, evict
from pumphouse_workers.protocols import Ownership, Sink, SinkCheck
from pumphouse_workers.sinks.postgres import checkpoints, targets
from pumphouse_workers.sinks.postgres.sink import PostgresSink


class PostgresSinkConnector:
    def __init__(self, spec: SinkSpec, secrets: Secrets) -> None:
        self._url = secrets.resolve(spec.url)
        parse_url(self._url)

    @explained("sink")
    def check(self, pipeline: str, sink: str, tables: Sequence[Table]) -> SinkCheck:
        with connect(self._url, "sink") as connection:
            held, owners = None, {}
            if checkpoints.installed(connection):
                owners = checkpoints.owners(connection)
                held = connection.execute(
                    "select pipeline_id, placement from pumphouse.checkpoints"
                    " where pipeline = $1 and sink = $2 order by position desc nulls last",
                    [pipeline, sink],
                ).fetchone()

            problems, occupied, schemas = [], [], {"pumphouse"}
            for table in tables:
                owner = owners.get(table.qualified)
                try:
                    if owner and owner != (pipeline, sink):
                        raise checkpoints.target_taken(table.qualified, *owner)
                    target = targets.describe(connection, table)
                    if target is None:
                        schemas.add(table.schema)
                    elif not owner and _check_target(connection, table, target):
                        occupied.append(table.qualified)
                except Blocked as problem:
                    problems.append(problem)
            problems += _server_problems(connection, schemas)
            pipeline_id, placement = held or (None, 1)
            fingerprints = _fingerprints(connection)
            return SinkCheck(
                problems, place_of(connection), fingerprints, pipeline_id, placement, occupied
            )

    def probe(self) -> None:
        connect(self._url, "sink").close()

    @explained("sink")
    def forget(self, pipeline_id: str, sink: str) -> None:
        with connect(self._url, "sink") as connection:
            if checkpoints.installed(connection):
                evict(connection, application_name(pipeline_id, sink), lambda: None)
                checkpoints.forget(connection, pipeline_id, sink)

    def open(self, ownership: Ownership) -> Sink:
        return PostgresSink(self._url, ownership)


def _check_target(connection: Connection, table: Table, target: targets.Target) -> bool:
    """For a table that we did not make. Returns whether it has rows."""
    name, user = targets.name_of(table), quoted(connection.info.user)
    if not target.writable:
        raise Blocked(
            "sink_denied",
            f"{table.qualified} at the sink is not a table that this user may write to.",
            "Grant it:",
            sql=f"GRANT SELECT, INSERT, UPDATE, DELETE ON {name} TO {user};",
        )
    targets.adapt(table, table, target)
    return bool(one(connection, f"select exists (select from {name})"))


def _server_problems(connection: Connection, schemas: set[str]) -> Iterator[Blocked]:
    if one(connection, "select current_setting('transaction_read_only')::bool"):
        yield Blocked("sink_read_only", "The sink is read-only.", "Name a writable primary.")
    user = quoted(connection.info.user)
    for schema, exists in connection.execute(
        "select name, n.oid is not null from unnest($1::text[]) as name"
        " left join pg_namespace n on n.nspname = name where not"
        " coalesce(has_schema_privilege(n.oid, 'create'),"
        " has_database_privilege(current_database(), 'create'))",
        [sorted(schemas)],
    ):
        place = (
            f"SCHEMA {quoted(schema)}" if exists else f"DATABASE {quoted(connection.info.dbname)}"
        )
        yield Blocked(
            "sink_denied",
            f"User {connection.info.user} may not create tables in schema {schema} at the sink.",
            "Grant it:",
            sql=f"GRANT {'USAGE, ' * exists}CREATE ON {place} TO {user};",
        )


def _fingerprints(connection: Connection) -> tuple[str, ...]:
    """A physical clone has the same system id, so the address counts too.

    Ours survives a failover, and the server's own survives a proxy.
    """
    system_id, *own_address = connection.execute(
        "select system_identifier, host(inet_server_addr()), inet_server_port()"
        " from pg_control_system()"
    ).fetchall()[0]
    info = connection.info
    return tuple(
        hashlib.sha256(repr((system_id, info.dbname, address)).encode()).hexdigest()[:16]
        for address in ([info.host, info.port], own_address)
    )
