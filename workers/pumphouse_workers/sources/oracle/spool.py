"""Holds mined changes until their transactions end, in a temporary file that has no name.

Their SQL has the values of excluded and masked columns. So it is encrypted, with a key that only
this process's memory holds.
"""

import sqlite3
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import count, groupby
from typing import NamedTuple

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from pumphouse_workers.sources.oracle.server import Commit
from pumphouse_workers.sources.read_only.selection import unreadable

INSERT, DELETE, UPDATE, DDL, COMMIT, MISSING, ROLLBACK, UNSUPPORTED = 1, 2, 3, 5, 7, 34, 36, 255
ENDING = (DDL, COMMIT, ROLLBACK)
_UNDONE_BY = {DELETE: INSERT, INSERT: DELETE, UPDATE: UPDATE}
#: In place of a transaction's sequence number, when it began before the mined logs.
_UNKNOWN_SEQUENCE = "FFFFFFFF"
_NONCE_BYTES = 12

_SCHEMA = """
pragma journal_mode = off;
create table changes
  (scn, rs_id, ssn, thread, operation, xid, owner, name, row_id, is_undo, is_stale, at, sql);
create index in_order on changes (xid, scn, rs_id, ssn);
create index by_row on changes (xid, row_id, scn, rs_id, ssn);
create index by_scn on changes (scn);
create index undoing on changes (xid, scn, rs_id, ssn) where is_undo;
create table ends (scn, rs_id, ssn, thread, operation, xid, at);
create index ended on ends (xid);
"""
_UNDO = """
delete from changes where operation = :undone and rowid = (
  select rowid from changes where xid = :xid and row_id = :row_id and not is_undo
    and (scn, rs_id, ssn) <= (:scn, :rs_id, :ssn) and owner = :owner and name = :name
  order by scn desc, rs_id desc, ssn desc, rowid desc limit 1)
"""
#: A change of a row with large values may have no ROWID, and its undo would then take another.
_NAMELESS = "select owner, name from changes where xid = ? and row_id glob '*AAAAAAAAAAAA'"
_IN_ORDER = "order by scn, rs_id, ssn, rowid"


class Mined(NamedTuple):
    """A row of v$logmnr_contents."""

    scn: int
    rs_id: str
    ssn: int
    thread: int
    operation: int
    xid: str
    owner: str | None
    name: str | None
    row_id: str | None
    is_undo: int
    #: Its table has been altered since, so LogMiner could not decode it.
    is_stale: int
    at: str
    sql: bytes | None

    @property
    def table(self) -> tuple[str, str]:
        return self.owner or "", self.name or ""

    @property
    def text(self) -> str:
        return (self.sql or b"").decode(errors="surrogateescape")


class End(NamedTuple):
    """The end of a transaction: its commit or its rollback."""

    scn: int
    #: Its index among all the transactions that end at that SCN.
    rank: int
    xid: str
    is_commit: bool
    at: datetime
    #: The last COMMIT in its window so far, which is itself unless it is DDL or a rollback.
    last_commit: Commit | None


def joined(pieces: Iterable[tuple[Mined, int]]) -> Iterator[Mined]:
    """Join the pieces of SQL over 4000 bytes, each of which says whether another follows."""
    parts: list[Mined] = []
    for piece, continues in pieces:
        if parts and piece[:3] != parts[0][:3]:
            break
        parts.append(piece)
        if not continues:
            yield parts[0]._replace(sql=b"".join(each.sql or b"" for each in parts))
            parts = []
    if parts:
        raise unreadable(f"a change of {parts[0].owner}.{parts[0].name} whose SQL breaks off")


class Spool:
    """The changes of open transactions, in a temporary SQLite database."""

    def __init__(self) -> None:
        self._file = sqlite3.connect("", check_same_thread=False)
        self._file.executescript(_SCHEMA)
        self._cipher, self._nonces = AESGCM(AESGCM.generate_key(256)), count()

    def rewind(self, scn: int) -> None:
        """Forget what is after this SCN, since it will be mined again."""
        self._file.execute("delete from changes where scn > ?", [scn])
        self._file.execute("delete from ends")

    def add(self, row: Mined) -> None:
        if row.operation == DDL:
            # It takes effect at once, whatever its own transaction does.
            row = row._replace(xid=f"{row.xid} {row.scn} {row.rs_id} {row.ssn}")
        elif row.xid.endswith(_UNKNOWN_SEQUENCE):
            row = row._replace(xid=self._open_in(row.xid[:8]) or row.xid)
        if row.operation in ENDING:
            self._file.execute("insert into ends values (?, ?, ?, ?, ?, ?, ?)", (*row[:6], row.at))
        if row.operation not in (COMMIT, ROLLBACK) and not row.xid.endswith(_UNKNOWN_SEQUENCE):
            nonce = next(self._nonces).to_bytes(_NONCE_BYTES)
            stored = (*row[:-1], nonce + self._cipher.encrypt(nonce, row.sql or b"", None))
            self._file.execute(f"insert into changes values (?{', ?' * (len(row) - 1)})", stored)

    def oldest(self) -> int | None:
        scn: int | None = self._file.execute("select min(scn) from changes").fetchone()[0]
        return scn

    def ends(self) -> Iterator[End]:
        """Yield the ends of the transactions that have changes here, in commit order."""
        rows = self._file.execute(
            "select scn, rs_id, xid, operation, at,"
            " exists (select 1 from changes c where c.xid = e.xid)"
            " from ends e order by scn, thread, rs_id, ssn, xid"
        )
        last = None
        for scn, alike in groupby(rows, lambda each: each[0]):
            for rank, (_, rs_id, xid, operation, at, has_changes) in enumerate(alike):
                last = (scn, rs_id, at) if operation == COMMIT else last
                if has_changes:
                    time = datetime.fromisoformat(at)
                    yield End(
                        scn, rank, xid, operation != ROLLBACK, time, last and Commit.of(*last)
                    )

    def last_commit(self) -> Commit | None:
        """Return the window's last commit, whether or not it has changes here."""
        found = self._file.execute(
            "select scn, rs_id, at from ends where operation = ? order by scn desc limit 1",
            [COMMIT],
        ).fetchone()
        return Commit.of(*found) if found else None

    def undo(self, xid: str) -> set[tuple[str, str]]:
        """Remove what was rolled back to a savepoint, and return the tables left in doubt."""
        touched, doubtful = set(), set()
        for row in self._select("xid = ? and is_undo", xid):
            touched.add(row.table)
            undone = {"undone": _UNDONE_BY.get(row.operation)}
            if self._file.execute(_UNDO, row._asdict() | undone).rowcount != 1:
                doubtful.add(row.table)
        if touched:
            doubtful |= touched.intersection(self._file.execute(_NAMELESS, [xid]))
        return doubtful

    def changes(self, xid: str) -> Iterator[Mined]:
        return self._select("xid = ? and not is_undo", xid)

    def forget(self, xid: str) -> None:
        self._file.execute("delete from changes where xid = ?", [xid])

    def close(self) -> None:
        self._file.close()

    def _select(self, where: str, xid: str) -> Iterator[Mined]:
        rows = self._file.execute(f"select * from changes where {where} {_IN_ORDER}", [xid])
        for *rest, sealed in rows:
            sql = self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
            yield Mined._make([*rest, sql])

    def _open_in(self, slot: str) -> str | None:
        """Return the open transaction in an undo segment's slot, which holds one at a time."""
        newest = self._file.execute(
            "select xid from changes where xid between ? and ? and operation <> ?"
            " and xid not in (select xid from ends) order by scn desc limit 1",
            (slot, slot + _UNKNOWN_SEQUENCE, DDL),
        ).fetchone()
        return newest[0] if newest else None
