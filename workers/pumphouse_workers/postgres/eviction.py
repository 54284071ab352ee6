"""Ends the connections that a partition's former owner still holds."""

import time
from collections.abc import Callable

from pumphouse.errors import Transient
from pumphouse_workers.postgres.connection import Connection

_PATIENCE_SECONDS = 5

_LIST = """
select pid || ' ' || backend_start from pg_stat_activity
where application_name = $1 and datname = current_database() and pid <> pg_backend_pid()
  and backend_start is not null
"""
_END = """
select pg_terminate_backend(pid) from pg_stat_activity where pid || ' ' || backend_start = any($1)
"""


def application_name(pipeline_id: str, sink: str | None) -> str:
    return f"pumphouse:{pipeline_id}:{f'to-{sink}' if sink else 'capture'}"


def evict(connection: Connection, name: str, confirm: Callable[[], None]) -> None:
    """Lists before it confirms, so that a stale owner can never end its successor."""
    backends = [row[0] for row in connection.execute(_LIST, [name])]
    confirm()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while backends and connection.execute(_END, [backends]).rowcount:
        if time.monotonic() > deadline:
            raise Transient("eviction", "The former owner's connection has not ended yet.")
        time.sleep(0.005)
