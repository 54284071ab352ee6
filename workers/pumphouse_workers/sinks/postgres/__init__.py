"""The PostgreSQL sink: exactly once, in whole source transactions."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pumphouse.errors import Blocked
from pumphouse.progress import Order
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
from pumphouse_workers.postgres.digests import PostgresDigests
from pumphouse_workers.postgres.errors import explained
from pumphouse_workers.postgres.eviction import application_name, evict
from pumphouse_workers.protocols import Digests, LoggedChange, Ownership, Sink, SinkCheck
from pumphouse_workers.sinks.postgres import checkpoints, ddl, targets
from pumphouse_workers.sinks.postgres.sink import PostgresSink, open_connection, retarget


class PostgresSinkConnector:
    def __init__(self, spec: SinkSpec, secrets: Secrets) -> None:
        self._spec = spec
        self._url = secrets.resolve(spec.url)
        parse_url(self._url)

    @explained("sink")
    def check(self, pipeline: str, sink: str, tables: Sequence[Table]) -> SinkCheck:
        with open_connection(self._url) as connection:
            held, owners = None, {}
            if checkpoints.installed(connection):
                owners = checkpoints.owners(connection)
                held = connection.execute(
                    "select pipeline_id, placement, position from pumphouse.checkpoints"
                    " where pipeline = $1 and sink = $2 order by position desc nulls last",
                    [pipeline, sink],
                ).fetchone()

            problems, occupied, schemas = [], [], {"pumphouse"}
            for table in tables:
                try:
                    here = retarget(self._spec, pipeline, table)
                    owner = owners.get(here.qualified)
                    ours = owner is not None and owner[:3] == (pipeline, sink, table.qualified)
                    if owner and not ours and not owner[3]:
                        raise checkpoints.target_taken(here.qualified, *owner[:3])
                    target = targets.describe(connection, here)
                    if target is None:
                        schemas.add(here.schema)
                    elif not ours and _check_target(connection, here, target):
                        occupied.append(table.qualified)
                except Blocked as problem:
                    problems.append(problem)
            problems += _server_problems(connection, schemas)
            pipeline_id, placement, position = held or (None, 1, None)
            place, fingerprints = place_of(connection), _fingerprints(connection)
            return SinkCheck(
                problems, place, fingerprints, pipeline_id, placement, position, occupied
            )

    def probe(self) -> None:
        connect(self._url, "sink").close()

    @explained("sink")
    def place_orders(self, pipeline_id: str, sink: str, orders: Sequence[Order]) -> None:
        with open_connection(self._url) as connection:
            checkpoints.place_orders(connection, pipeline_id, sink, orders)

    @explained("sink")
    def schema_log(self, pipeline_id: str, sink: str) -> list[LoggedChange]:
        with connect(self._url, "sink") as connection:
            installed = checkpoints.installed(connection)
            return checkpoints.schema_log(connection, pipeline_id, sink) if installed else []

    @contextmanager
    def digests(self, pipeline: str, table: Table) -> Iterator[Digests]:
        name = targets.name_of(retarget(self._spec, pipeline, table))
        with connect(self._url, "sink") as connection:
            yield PostgresDigests(connection, "sink", name, table)

    @explained("sink")
    def forget(self, pipeline_id: str, sink: str) -> None:
        with connect(self._url, "sink") as connection:
            if checkpoints.installed(connection):
                evict(connection, application_name(pipeline_id, sink), lambda: None)
                checkpoints.forget(connection, pipeline_id, sink)

    def open(self, ownership: Ownership) -> Sink:
        return PostgresSink(self._spec, self._url, ownership)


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
    targets.check_no_cascade(connection, table, target)
    ddl.adapt(table, None, target)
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
