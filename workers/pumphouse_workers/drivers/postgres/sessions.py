"""The two kinds of connection: one that owns its server session, and one that shares a pool's."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import psycopg
from psycopg import sql
from psycopg.pq import TransactionStatus

# Nobody evicts a pooled connection's short transactions, so the server ends one that is abandoned.
_ABANDONED_AFTER = {"idle_in_transaction_session_timeout": "10s"}


def set_statement(settings: Mapping[str, str], local: bool) -> str:
    """Return a SELECT that applies the settings which the server has. It ends in a WHERE clause."""
    pairs = ", ".join(f"({sql.quote(name)}, {sql.quote(each)})" for name, each in settings.items())
    return (
        f"select pg_catalog.set_config(name, value, {local})"
        f" from (values {pairs}) as s (name, value)"
        " where pg_catalog.current_setting(name, true) is not null"
    )


def eviction_lock(application_name: str) -> str:
    """Return the key of the advisory lock that keeps a pooled commit and an eviction apart."""
    return f"{int.from_bytes(b'pump')}, pg_catalog.hashtext({sql.quote(application_name)})"


class Connection(psycopg.Connection[tuple[Any, ...]]):
    """A connection in autocommit mode, whose server session is its own."""

    pooled = False
    #: What `pin` has set.
    pinned: Mapping[str, str] = {}

    @classmethod
    def open(cls, parameters: dict[str, Any]) -> Self:
        return cls.connect(autocommit=True, cursor_factory=psycopg.RawCursor, **parameters)

    def pin(self, settings: Mapping[str, str]) -> None:
        """Apply settings to every later statement. Call it outside a transaction."""
        self.execute(set_statement(settings, local=False))
        self.pinned = {**self.pinned, **settings}

    def begin(self, then: str) -> None:
        """Open a transaction that may stay open for long, and run `then` in that round trip.

        End it with `end`, or by closing the connection.
        """
        self.execute(f"begin; {then}")

    def end(self, first: str = "") -> None:
        """Run `first` and commit unless it fails, in one round trip."""
        if first:
            self.execute(f"{first}; commit")
        else:
            self.commit()


class PooledConnection(Connection):
    """A connection through a pooler, which may run each transaction in another server session.

    The application shares those sessions, so it prepares no statement, and each of its
    transactions makes its settings anew, for itself alone.
    """

    pooled = True

    def __init__(self, pgconn: psycopg.pq.abc.PGconn) -> None:
        super().__init__(pgconn)
        self.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        #: Held for a whole statement, so that threads never share its transaction.
        self.statement_lock = threading.RLock()
        self._name = ""

    @classmethod
    def open(cls, parameters: dict[str, Any]) -> Self:
        return cls.connect(
            autocommit=True, cursor_factory=_PooledCursor, prepare_threshold=None, **parameters
        )

    @property
    def idle(self) -> bool:
        return self.info.transaction_status == TransactionStatus.IDLE

    def pin(self, settings: Mapping[str, str]) -> None:
        # Tried first, so that a setting that the user may not make raises here.
        self.execute(set_statement(settings, local=True))
        pinned = {**self.pinned, **settings}
        self._name = pinned.pop("application_name", self._name)
        self.pinned = pinned

    def begin(self, then: str) -> None:
        """Open a transaction that alone carries the name by which a successor evicts it."""
        settings = set_statement({**self.pinned, "application_name": self._name}, local=True)
        psycopg.RawCursor(self).execute(f"begin isolation level read committed; {settings}; {then}")

    def end(self, first: str = "") -> None:
        """Commit, giving up the name before the session is reused, and never during an eviction.

        An eviction that has seen the name therefore never ends the session's next user.
        """
        wait = f"select pg_advisory_xact_lock_shared({eviction_lock(self._name)})"
        super().end(f"{first}; {wait}; set local application_name = ''")

    @contextmanager
    def transaction(
        self, savepoint_name: str | None = None, force_rollback: bool = False
    ) -> Iterator[psycopg.Transaction]:
        outermost = self.idle
        with super().transaction(savepoint_name, force_rollback) as transaction:
            if outermost:
                self.execute(set_statement({**self.pinned, **_ABANDONED_AFTER}, local=True))
            yield transaction


class _PooledCursor(psycopg.RawCursor[tuple[Any, ...]]):
    """Gives a statement that is outside any transaction one of its own, for the settings."""

    connection: PooledConnection

    def execute(self, *arguments: Any, **options: Any) -> Self:
        with self.connection.statement_lock:
            if not self.connection.idle:
                return super().execute(*arguments, **options)
            with self.connection.transaction():
                return super().execute(*arguments, **options)

    @contextmanager
    def copy(self, *arguments: Any, **options: Any) -> Iterator[psycopg.Copy]:
        if not self.connection.idle:
            with super().copy(*arguments, **options) as copy:
                yield copy
            return
        with self.connection.transaction():
            # The server may have sent the last row long before its reader is done.
            self.execute("set local idle_in_transaction_session_timeout = 0")
            with super().copy(*arguments, **options) as copy:
                yield copy
