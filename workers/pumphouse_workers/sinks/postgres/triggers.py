"""Refuses targets whose triggers, foreign keys or rules would repeat what the source's have done.

They stay off if the user may set `session_replication_role`, and nothing here then has any work.
"""

from collections.abc import Collection

from psycopg import sql

from pumphouse.errors import Blocked
from pumphouse_workers.drivers.postgres.connection import Connection, login_of, one, query, quoted

#: What `guard` raises. The class is one that the standard leaves to applications.
GUARD_SQLSTATE = "PH001"


def are_off(connection: Connection) -> bool:
    """True if they are off for every later statement, in whichever session of a pool it runs."""
    return connection.pinned.get("session_replication_role") == "replica"


def check(connection: Connection, tables: Collection[str]) -> None:
    """Raise `Blocked` if writing to these quoted names would fire a trigger, key or rule."""
    if are_off(connection) or not tables:
        return
    found = [name for (name,) in connection.execute(_select(tables))]
    if not found:
        return
    version = int(one(connection, "show server_version_num"))
    more = f", and so would {len(found) - 1} more" if len(found) > 1 else ""
    raise Blocked(
        "target_triggers",
        f"At the sink, {found[0]} would act on rows that the source has already processed{more}.",
        "To keep a trigger or a rule firing, set it to ENABLE ALWAYS. To switch the others off "
        "for Pumphouse, give it a user that no application shares, and run as a superuser:",
        sql=statement_to_switch_off(version, *login_of(connection)),
        recheck=True,
    )


def guard(connection: Connection, tables: Collection[str]) -> str:
    """Return a statement that fails where `check` would, to run before a commit. May be empty.

    A written table stays locked against new triggers, so one that has fired is still there.
    """
    if are_off(connection) or not tables:
        return ""
    fail = f"raise 'a trigger or foreign key is active' using errcode = '{GUARD_SQLSTATE}'"
    return "do " + sql.quote(f"begin if exists ({_select(tables)}) then {fail}; end if; end")


def statement_to_switch_off(server_version: int, user: str, database: str) -> str:
    """Return the SQL that lets the user turn triggers off. Before version 15 it is no GRANT."""
    if server_version >= 150000:
        return f"GRANT SET ON PARAMETER session_replication_role TO {quoted(user)};"
    return (
        f"ALTER ROLE {quoted(user)} IN DATABASE {quoted(database)}"
        " SET session_replication_role = replica;"
    )


def _select(tables: Collection[str]) -> str:
    return query(__package__, "active_triggers").format(tables=sql.quote(sorted(tables)))
