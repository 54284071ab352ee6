"""A delivery's account of its tables: which it follows, and how far each copy is. No I/O."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from operator import indexOf

from pumphouse.changes import DELETE, PATCH, TRUNCATE, Batch, Chunk, Row, key_text
from pumphouse.positions import Position
from pumphouse.progress import (
    BackfillCommand,
    Checkpoint,
    CheckpointDelta,
    Copy,
    ExistingRows,
    KeyText,
    Recopy,
    SinkReport,
    TableState,
)
from pumphouse.tables import Catalog, CatalogEntry, Table

#: Past this, reading a table again costs less than keeping the list.
MAX_KEYS_TO_REREAD = 10_000
#: The id of a copy that only reads rows again whose keys have changed.
MOVED_ROWS = "moved"
_REPORTED_KEYS = 500
_REPORTED_COPIES = 8
_REPORTED_RETIRED = 100


class TableTracker:
    def __init__(self, checkpoint: Checkpoint, backfill: bool = True) -> None:
        self.tables: dict[str, TableState] = {}
        #: Tables whose changes are applied.
        self.followed: set[str] = set()
        self.copying: dict[str, Copy] = {}
        #: What the next commit must store.
        self.unsaved = CheckpointDelta()
        self._backfill = backfill
        self._catalog = ""
        self._sync = 0
        self._estimates: dict[str, int] = {}
        #: How many copies a report asks for.
        self._reported_copies = _REPORTED_COPIES
        for name, state in sorted(checkpoint.tables.items()):
            self._set(name, state)
        self.unsaved.tables.clear()
        self._commands = [each for each in checkpoint.commands if isinstance(each, BackfillCommand)]
        for command in self._commands:
            self._obey(command)
        self._recopies = [each for each in checkpoint.commands if isinstance(each, Recopy)]
        for name in {name for command in self._recopies for name in command.tables}:
            self.require_backfill(name)

    @property
    def can_miss_changes(self) -> bool:
        """False while every table is going to be copied anyway."""
        return bool(self.followed) or not (self._backfill or self.copies_everything)

    @property
    def copies_everything(self) -> bool:
        return bool(self._ordered(None))

    def schema_of(self, name: str) -> Table | None:
        return self.tables[name].table if name in self.tables else None

    def wants_catalog(self, position: Position) -> bool:
        return all(position >= command.since for command in self._commands)

    def take_unsaved(self) -> CheckpointDelta:
        unsaved, self.unsaved = self.unsaved, CheckpointDelta()
        for name, state in unsaved.tables.items():
            masked = any(state.table.columns[at].masked for at in state.table.key)
            if masked and state.copy and (state.copy.cursor or state.copy.keys_to_reread):
                # A cursor is a plain key, which this sink must not see. A successor starts again.
                unsaved.tables[name] = replace(state, status="distrusted", copy=None)
        return unsaved

    def take_catalog(
        self, catalog: Catalog, taken: Sequence[CatalogEntry], position: Position
    ) -> None:
        """Starts a copy of each table that is new, or that changed in a way the log omits."""
        entries = {entry.table.qualified: entry for entry in taken}
        listed = {entry.table.qualified for entry in catalog.entries}
        for name in self.tables.keys() - entries.keys():
            if self.tables[name].table.relayed:
                continue
            if catalog.incomplete and name not in listed:
                # It may only have lost its key for a while, so nobody is told that it is gone.
                self.require_backfill(name)
            else:
                self.update(name, status="retired", copy=None)
        for name, entry in entries.items():
            state = self.tables.get(name) or self._first_state(entry.table)
            continues = state.lineage is None or entry.lineage.continues(state.lineage)
            self._set(name, replace(state, lineage=entry.lineage))
            if state.status != "followed" or not continues:
                self.copy_again(name, position)
        self.unsaved.finished_commands += [command.id for command in self._commands]
        self.unsaved.finished_commands += [command.id for command in self._recopies]
        self._commands, self._recopies = [], []
        self._catalog, self._sync = catalog.digest, catalog.sync
        self._estimates = {name: entry.estimated_rows for name, entry in entries.items()}

    def adopt(self, table: Table) -> None:
        """A sink that takes changes only follows a table from the first change that it sees."""
        if table.qualified in self.tables:
            return
        if table.relayed:
            self._set(table.qualified, TableState(table, "followed", existing_rows="keep"))
        elif not self._backfill:
            self._set(table.qualified, self._first_state(table))

    def expect(self, table: Table) -> None:
        """Notes a table whose changes reach the sink before any catalog has named it.

        The next catalog then copies it or retires it, so that its rows are never left behind.
        """
        name = table.qualified
        if name not in self.tables:
            self._set(name, self._first_state(table))
        elif self.tables[name].status == "retired":
            self.update(name, status="distrusted")
        if name not in self._estimates and not table.relayed:
            # If it is gone already, the catalog is no news, and comes only when asked for.
            self._catalog, self._sync = "", 0

    def copy_again(self, name: str, position: Position) -> None:
        # Named by position, so that sinks that start together share their chunks.
        self.update(name, status="followed", copy=Copy(position))

    def require_backfill(self, name: str) -> None:
        """Stops following a table until the next catalog, which starts its copy again."""
        if name in self.followed and self.tables[name].table.relayed:
            # What would mend it comes through the same stream, so that must go on.
            self.update(name, incomplete=True)
        elif name in self.followed:
            self.update(name, status="distrusted", copy=None)
            self._catalog, self._sync = "", 0

    def update(self, name: str, **changed: object) -> None:
        self._set(name, replace(self.tables[name], **changed))  # type: ignore[arg-type]

    def start_copy(self, name: str) -> ExistingRows | None:
        """Answers the first time that it is called for a copy."""
        state = self.tables[name]
        if state.copy is None or state.copy.started:
            return None
        from_now_on = "keep" if state.existing_rows == "keep" else "sweep"
        self.update(name, copy=replace(state.copy, started=True), existing_rows=from_now_on)
        # With no key, a copy cannot tell the rows that it has brought from the others.
        return "refuse" if from_now_on == "keep" and not state.table.key else state.existing_rows

    def wants(self, chunk: Chunk) -> bool:
        copy = self.copying.get(chunk.table.qualified)
        return copy is not None and (copy.id, copy.cursor) == (chunk.copy_id, chunk.start)

    def ask_for_more_copies(self) -> bool:
        """Report more copies, since those reported may all be waiting. False if none is left."""
        if len(self.copying) <= self._reported_copies:
            return False
        self._reported_copies *= 4
        return True

    def take_chunk(self, chunk: Chunk) -> bool:
        """Moves the cursor. True if that completes the copy."""
        name = chunk.table.qualified
        copy = self.copying[name]
        # Capture takes copies in order, so those before this one are waiting.
        self._reported_copies = indexOf(self.copying, name) + _REPORTED_COPIES
        keys_to_reread = set(copy.keys_to_reread)
        if keys_to_reread:
            keys_to_reread -= {key_text(chunk.table, row) for row in (*chunk.rows, *chunk.removed)}
        rows = len(chunk.rows) + (0 if chunk.restart else copy.rows)
        self.update(
            name,
            copy=replace(copy, cursor=chunk.end, keys_to_reread=_sorted(keys_to_reread), rows=rows),
        )
        return self.finish_copy(name)

    def is_complete(self, name: str) -> bool:
        copy = self.copying.get(name)
        return copy is not None and copy.cursor is None and not copy.keys_to_reread

    def finish_copy(self, name: str) -> bool:
        """Ends a copy that has nothing left to read, and says whether it did."""
        complete = self.is_complete(name)
        if complete:
            self.update(name, copy=None)
        return complete

    def track_keys_to_reread(self, batch: Batch) -> None:
        """Notes rows that may have moved out of the uncopied range without their large values."""
        for number, table in batch.tables.items():
            copy = self.copying.get(table.qualified)
            if copy is None or not table.key:
                continue
            keys_to_reread = set(copy.keys_to_reread)
            for op, changed_table, _, old, new in batch.changes():
                if changed_table == number and (keys_to_reread or op == PATCH):
                    _follow(keys_to_reread, table, op, old, new, scanning=copy.cursor is not None)
            if len(keys_to_reread) > MAX_KEYS_TO_REREAD:
                self.require_backfill(table.qualified)
            else:
                self.update(
                    table.qualified, copy=replace(copy, keys_to_reread=_sorted(keys_to_reread))
                )

    def reread_moved_rows(self, batch: Batch) -> None:
        """Has each row read again whose key changes while the log omits its large values.

        For a sink where the old key's values may be in another partition. Call it after
        `track_keys_to_reread`, which forgets such a row once a change has brought all of it.
        """
        moved: defaultdict[str, set[KeyText]] = defaultdict(set)
        for op, number, _, old, new in batch.changes():
            if op == PATCH and old:
                table = batch.tables[number]
                if (key := key_text(table, new)) != key_text(table, old):
                    moved[table.qualified].add(key)
        for name, keys in moved.items():
            if name in self.followed and not self.tables[name].table.relayed:
                copy = self.copying.get(name) or Copy(MOVED_ROWS, cursor=None, started=True)
                if (
                    len(keys_to_reread := _sorted({*copy.keys_to_reread, *keys}))
                    > MAX_KEYS_TO_REREAD
                ):
                    self.require_backfill(name)
                else:
                    self.update(name, copy=replace(copy, keys_to_reread=keys_to_reread))

    def report(self) -> SinkReport:
        current = sum(state.status != "retired" for state in self.tables.values())
        estimated = sum(self._estimates.values())
        left = sum(
            max(0, self._estimates.get(name, 0) - copy.rows) for name, copy in self.copying.items()
        )
        retired = (n for n, each in self.tables.items() if each.status == "retired" and each.made)
        return SinkReport(
            catalog=self._catalog,
            sync=self._sync,
            copies={
                name: replace(copy, keys_to_reread=copy.keys_to_reread[:_REPORTED_KEYS])
                for name, copy in islice(self.copying.items(), self._reported_copies)
            },
            tables=current,
            tables_pending=current - len(self.followed) + len(self.copying),
            rows_copied=estimated - left,
            rows_estimated=estimated,
            retired=tuple(islice(retired, _REPORTED_RETIRED)),
            incomplete=tuple(
                islice((n for n, each in self.tables.items() if each.incomplete), _REPORTED_COPIES)
            ),
        )

    def _obey(self, command: BackfillCommand) -> None:
        """An order stands until the next catalog, so this may happen more than once."""
        for name in self.tables.keys() & (
            self.tables if command.tables is None else command.tables
        ):
            copy = self.copying.get(name) or Copy(command.id, cursor=None, started=True)
            keys_to_reread = _sorted({*copy.keys_to_reread, *command.keys})
            if self.tables[name].table.relayed:
                self.update(name, incomplete=bool(command.since))
            elif not command.keys or len(keys_to_reread) > MAX_KEYS_TO_REREAD:
                self.require_backfill(name)
                reset = command.reset or self.tables[name].existing_rows == "empty"
                self.update(name, existing_rows="empty" if reset else "sweep")
            elif name in self.followed:
                self.update(name, copy=replace(copy, keys_to_reread=keys_to_reread))

    def _ordered(self, name: str | None) -> list[BackfillCommand]:
        return [
            command
            for command in self._commands
            if not command.keys and (command.tables is None or name in command.tables)
        ]

    def _first_state(self, table: Table) -> TableState:
        if commands := self._ordered(table.qualified):
            reset = any(command.reset for command in commands)
            return TableState(table, "distrusted", existing_rows="empty" if reset else "sweep")
        if self._backfill:
            return TableState(table, "distrusted", existing_rows="refuse")
        return TableState(table, "followed", existing_rows="keep")

    def _set(self, name: str, state: TableState) -> None:
        if state == self.tables.get(name):
            return
        self.tables[name] = self.unsaved.tables[name] = state
        if state.status == "followed":
            self.followed.add(name)
        else:
            self.followed.discard(name)
        if state.copy:
            self.copying[name] = state.copy
        else:
            self.copying.pop(name, None)


def _follow(
    keys_to_reread: set[KeyText], table: Table, op: int, old: Row, new: Row, scanning: bool
) -> None:
    if op == TRUNCATE:
        keys_to_reread.clear()
        return
    before = key_text(table, old or new)
    was_pending = before in keys_to_reread
    keys_to_reread.discard(before)
    if op == DELETE:
        return
    after = key_text(table, new)
    # Once the scan is over, the sink has every row but the strays.
    if op == PATCH and (was_pending or (scanning and after != before)):
        keys_to_reread.add(after)
    elif after != before:
        keys_to_reread.discard(after)


def _sorted(keys_to_reread: Iterable[KeyText]) -> tuple[KeyText, ...]:
    return tuple(sorted(keys_to_reread))
