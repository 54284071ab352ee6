"""Connects to the PostgreSQL server of a sink or a store, and checks that it can be written to."""

from collections.abc import Iterator
from contextlib import suppress

import psycopg

from pumphouse.errors import Blocked
from pumphouse_workers.drivers.postgres.connection import (
    Connection,
    connect,
    database_id_of,
    login_of,
    one,
    quoted,
)
from pumphouse_workers.drivers.postgres.errors import explained
from pumphouse_workers.protocols import SinkCheck
from pumphouse_workers.stores.fencing import fingerprint
from pumphouse_workers.stores.postgres import checkpoints

#: With no statistics for a batch, the planner would often scan the whole target.
FORCE_INDEX_SCANS = {"enable_seqscan": "off", "enable_hashjoin": "off", "enable_mergejoin": "off"}


def open_connection(url: str, name: str = "pumphouse") -> Connection:
    """Connect for durable writes, with triggers and foreign keys off if the user may do that."""
    connection = connect(url, "sink", name, FORCE_INDEX_SCANS)
    with explained("sink"):
        # Only remote_apply is stronger than "on".
        if one(connection, "show synchronous_commit") != "remote_apply":
            connection.pin({"synchronous_commit": "on"})
        # As in PostgreSQL's own replication, triggers and foreign keys have run at the source.
        with suppress(psycopg.errors.InsufficientPrivilege):
            connection.pin({"session_replication_role": "replica"})
    return connection


def check(connection: Connection, pipeline: str, sink: str, schemas: set[str]) -> SinkCheck:
    """Find the stored checkpoint, and whatever would stop tables being created in `schemas`."""
    stored = None
    if checkpoints.installed(connection):
        stored = connection.execute(
            "select pipeline_id, placement, position, resume from pumphouse.checkpoints"
            " where pipeline = $1 and sink = $2 order by position desc nulls last",
            [pipeline, sink],
        ).fetchone()
    pipeline_id, placement, position, resume = stored or (None, 1, None, "")
    problems = list(_server_problems(connection, {"pumphouse", *schemas}))
    database_id, fingerprints = database_id_of(connection), _fingerprints(connection)
    return SinkCheck(
        problems, database_id, fingerprints, pipeline_id, placement, position, resume=resume
    )


def _server_problems(connection: Connection, schemas: set[str]) -> Iterator[Blocked]:
    if one(connection, "select current_setting('transaction_read_only')::bool"):
        yield Blocked("sink_read_only", "The sink is read-only.", "Name a writable primary.")
    user, database = login_of(connection)
    for schema, exists in connection.execute(
        "select name, n.oid is not null from unnest($1::text[]) as name"
        " left join pg_namespace n on n.nspname = name where not"
        " coalesce(has_schema_privilege(n.oid, 'create'),"
        " has_database_privilege(current_database(), 'create'))",
        [sorted(schemas)],
    ):
        if exists:
            grant = f"USAGE, CREATE ON SCHEMA {quoted(schema)}"
        else:
            grant = f"CREATE ON DATABASE {quoted(database)}"
        yield Blocked(
            "sink_denied",
            f"User {user} may not create tables in schema {schema} at the sink.",
            "Grant it:",
            sql=f"GRANT {grant} TO {quoted(user)};",
        )


def _fingerprints(connection: Connection) -> tuple[str, ...]:
    """Return the database's fingerprints.

    A physical clone has the same system id, so each includes an address. The address that we
    connected to survives a failover, and the one that the server reports survives a new proxy.
    """
    system_id, *own_address = connection.execute(
        "select system_identifier, host(inet_server_addr()), inet_server_port()"
        " from pg_control_system()"
    ).fetchall()[0]
    info = connection.info
    ours = fingerprint(system_id, info.dbname, [info.host, info.port])
    return ours + fingerprint(system_id, info.dbname, own_address)
