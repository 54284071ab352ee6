"""A delivery's account of its tables: which it holds, and how far each copy is."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice

from pumphouse.changes import DELETE, PATCH, TRUNCATE, Batch, Chunk, Row
from pumphouse.positions import Position
from pumphouse.progress import Copy, KeyText, SinkReport, TableState
from pumphouse.tables import Catalog, Table

#: Past this, reading a table again costs less than keeping the list.
MAX_STRAYS = 10_000
_REPORTED_STRAYS = 500
_REPORTED_COPIES = 8


class Ledger:
    def __init__(self, tables: dict[str, TableState]) -> None:
        self.tables: dict[str, TableState] = {}
        #: Tables whose changes are applied. Those of the others wait for a copy.
        self.followed: set[str] = set()
        self.copying: dict[str, Copy] = {}
        self._changed: dict[str, TableState | None] = {}
        self._catalog = ""
        self._sync = 0
        self._estimates: dict[str, int] = {}
        for name, state in sorted(tables.items()):
            self._set(name, state)
        self._changed.clear()

    def take_changed(self) -> dict[str, TableState | None]:
        changed, self._changed = self._changed, {}
        return changed

    def take_catalog(self, catalog: Catalog, position: Position) -> None:
        """Starts a copy of each table that is new, or that changed in a way the log omits."""
        entries = {entry.table.qualified: entry for entry in catalog.entries}
        for name in self.tables.keys() - entries.keys():
            self._set(name, None)
        for name, entry in entries.items():
            state = self.tables.get(name) or TableState(entry.table, marks=(), copy=None)
            # Named by position, so that sinks that start together share their chunks.
            copy = state.copy if set(state.marks) & set(entry.marks) else Copy(position)
            self._set(name, TableState(state.table, entry.marks, copy))
        self._catalog, self._sync = catalog.digest, catalog.sync
        self._estimates = {name: entry.estimated_rows for name, entry in entries.items()}

    def distrust(self, name: str) -> None:
        """Stops following a table until the next catalog, which starts its copy again."""
        self._set(name, replace(self.tables[name], marks=(), copy=None))
        self._catalog, self._sync = "", 0

    def reshape(self, table: Table) -> None:
        self._set(table.qualified, replace(self.tables[table.qualified], table=table))

    def start_copy(self, name: str) -> bool:
        """True the first time that it is called for a copy."""
        copy = self.copying.get(name)
        if copy is None or copy.started:
            return False
        self._set_copy(name, replace(copy, started=True))
        return True

    def wants(self, chunk: Chunk) -> bool:
        copy = self.copying.get(chunk.table.qualified)
        return copy is not None and (copy.id, copy.cursor) == (chunk.copy_id, chunk.start)

    def take_chunk(self, chunk: Chunk) -> bool:
        """Moves the cursor. True if that completes the copy."""
        name = chunk.table.qualified
        copy = self.copying[name]
        strays = set(copy.strays)
        if strays:
            strays -= {_key_text(chunk.table, row) for row in chunk.rows}
        rows = len(chunk.rows) + (0 if chunk.restart else copy.rows)
        self._set_copy(name, replace(copy, cursor=chunk.end, strays=_sorted(strays), rows=rows))
        return self.finish_copy(name)

    def finish_copy(self, name: str) -> bool:
        """Ends a copy that has nothing left to read, and says whether it did."""
        copy = self.copying[name]
        if copy.cursor is not None or copy.strays:
            return False
        self._set_copy(name, None)
        return True

    def follow_strays(self, batch: Batch) -> None:
        """Notes rows that may have moved out of the uncopied range without their large values."""
        for number, table in batch.tables.items():
            copy = self.copying.get(table.qualified)
            if copy is None or not table.key:
                continue
            strays = set(copy.strays)
            for op, changed_table, _, old, new in batch.changes():
                if changed_table == number and (strays or op == PATCH):
                    _follow(strays, table, op, old, new, scanning=copy.cursor is not None)
            if len(strays) > MAX_STRAYS:
                self.distrust(table.qualified)
            else:
                self._set_copy(table.qualified, replace(copy, strays=_sorted(strays)))

    def report(self) -> SinkReport:
        unfinished = len(self.tables) - len(self.followed) + len(self.copying)
        estimated = sum(self._estimates.values())
        left = sum(
            max(0, self._estimates.get(name, 0) - copy.rows) for name, copy in self.copying.items()
        )
        return SinkReport(
            catalog=self._catalog,
            sync=self._sync,
            copies={
                name: replace(copy, strays=copy.strays[:_REPORTED_STRAYS])
                for name, copy in islice(self.copying.items(), _REPORTED_COPIES)
            },
            tables=len(self.tables),
            tables_pending=unfinished,
            rows_copied=estimated - left,
            rows_estimated=estimated,
        )

    def _set_copy(self, name: str, copy: Copy | None) -> None:
        self._set(name, replace(self.tables[name], copy=copy))

    def _set(self, name: str, state: TableState | None) -> None:
        if state == self.tables.get(name):
            return
        self._changed[name] = state
        if state is None:
            del self.tables[name]
        else:
            self.tables[name] = state
        if state and state.marks:
            self.followed.add(name)
        else:
            self.followed.discard(name)
        if state and state.copy:
            self.copying[name] = state.copy
        else:
            self.copying.pop(name, None)


def _follow(
    strays: set[KeyText], table: Table, op: int, old: Row, new: Row, scanning: bool
) -> None:
    if op == TRUNCATE:
        strays.clear()
        return
    before = _key_text(table, old or new)
    was_stray = before in strays
    strays.discard(before)
    if op == DELETE:
        return
    after = _key_text(table, new)
    # Once the scan is over, the sink has every row but the strays.
    if op == PATCH and (was_stray or (scanning and after != before)):
        strays.add(after)
    elif after != before:
        strays.discard(after)


def _key_text(table: Table, row: Row) -> KeyText:
    return tuple((row[index] or b"").decode() for index in table.key)


def _sorted(strays: Iterable[KeyText]) -> tuple[KeyText, ...]:
    return tuple(sorted(strays))
