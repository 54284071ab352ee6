"""Limits acknowledgements, so that they never stand in for a synchronous standby's.

Under `synchronous_standby_names = '*'` the server takes every replication connection for a
synchronous standby. An acknowledgement then ends the wait of each commit up to its LSN, though no
standby has that commit. So there we acknowledge an LSN only once every transaction that was in
progress when it had been logged is over. The slot keeps the log of those transactions anyway.
"""

from pumphouse_workers.drivers.postgres.connection import Connection, query


class AcknowledgementLimit:
    """Tracks the highest LSN that can be acknowledged without releasing a waiting commit."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._safe_lsn = 0
        #: `_next_lsn` becomes safe once the `_awaited` transactions have ended.
        self._next_lsn = 0
        self._awaited: set[str] = set()

    def up_to(self, lsn: int) -> int:
        """Return this LSN if it is safe to acknowledge, or else the highest that is known to be."""
        if lsn > self._safe_lsn:
            self._refresh(lsn)
        return min(lsn, self._safe_lsn)

    def _refresh(self, lsn: int) -> None:
        rows = self._connection.execute(query(__package__, "unfinished_commits"))
        end_lsn, running = rows.fetchall()[0]
        if not running:
            self._safe_lsn = end_lsn
        elif self._awaited.isdisjoint(running):
            self._safe_lsn = max(self._safe_lsn, self._next_lsn)
            self._next_lsn, self._awaited = lsn, set(running)
