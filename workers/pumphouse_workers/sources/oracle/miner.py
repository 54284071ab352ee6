"""Mines a window of SCNs at a time, and passes on the transactions that commit in it.

LogMiner's own filter for committed data loses a transaction that began before the window. So every
change is mined, and the spool holds each until its commit.
"""

from collections.abc import Callable, Iterator
from contextlib import closing

from pumphouse.changes import TRUNCATE
from pumphouse.names import qualified
from pumphouse_workers.sources.oracle import history, logs, redo, spool
from pumphouse_workers.sources.oracle.catalog import Catalog
from pumphouse_workers.sources.oracle.changes import SchemaMismatch, change_of
from pumphouse_workers.sources.oracle.server import RANK_BITS, RESUME, Commit, Server, offset_after
from pumphouse_workers.sources.oracle.spool import End, Mined, Spool
from pumphouse_workers.sources.read_only.assembler import Assembler, HistoryLost
from pumphouse_workers.sources.read_only.offsets import Point
from pumphouse_workers.sources.read_only.polling import PolledLog
from pumphouse_workers.sources.read_only.selection import Selection, unreadable

_SCN_SPAN, _SAME_SCN_BITS = 2**31, 16
_MOST_NAMES = 1000
_CONTENTS = """
select scn, rs_id, ssn, thread#, operation_code, rawtohex(xid), seg_owner, table_name, row_id,
  "ROLLBACK", case when status = 2 and info is not null then 1 else 0 end,
  to_char(timestamp, 'YYYY-MM-DD HH24:MI:SS'), sql_redo, csf
from v$logmnr_contents
where scn > :since and scn <= :through and (operation_code = 34 or {container} and (
  operation_code in (7, 36) or (operation_code = 5 or operation_code in (1, 2, 3, 255) and {names})
  and seg_owner not in ({own})))
"""


class Miner(PolledLog):
    """Oracle's `Log`."""

    def __init__(self, server: Server, catalog: Catalog, out: Assembler) -> None:
        super().__init__(out)
        self._server = server
        self._catalog = catalog
        self._resume = RESUME.validate_json(out.point.resume)
        history.check_incarnation(server, self._resume)
        #: Each window is mined with the one before, whose end may have cut a change in pieces.
        self._since = self._after = self._resume.restart
        self._query, self._binds = _query_for(catalog.selection, server)
        self._spool = Spool()

    def watermark(self) -> Callable[[], bool]:
        offset = offset_after(self._server.scn())
        return lambda: self.out.point.offset >= offset

    def close(self) -> None:
        self._spool.close()

    def catch_up(self) -> Iterator[None]:
        written = None
        while self._after != written:
            threads = self._server.threads()
            if (written := logs.written_through(threads)) <= self._after:
                return
            files = self._server.files(self._since)
            through = logs.window_end(self._after, written, files)
            yield from self._mine(logs.covering(self._since, through, threads, files), through)
            yield from self._emit_ended()
            self._note_commit(self._spool.last_commit())
            self._move_restart()
            self.out.advance(Point(offset_after(through), RESUME.dump_text(self._resume)))
            self._since, self._after = self._after, through

    def _note_commit(self, commit: Commit | None) -> None:
        """Keep the later commit in the resume token, since a window may be mined again."""
        last = self._resume.last_commit
        if commit and (last is None or commit.scn > last.scn):
            self._resume.last_commit = commit

    def _move_restart(self) -> None:
        oldest = self._spool.oldest()
        self._resume.restart = self._after if oldest is None else min(self._after, oldest - 1)

    def _mine(self, files: list[logs.LogFile], through: int) -> Iterator[None]:
        root, selection = self._server.enter(), self._catalog.selection
        self._server.start_mining(files, self._since, through)
        self._spool.rewind(self._since)
        found = root.stream(self._query, since=self._since, through=through, **self._binds)
        with closing(found):
            for row in spool.joined((Mined._make(each[:-1]), each[-1]) for each in found):
                if row.operation == spool.MISSING:
                    raise HistoryLost(f"LogMiner found no redo for SCN {row.scn}.")
                if row.operation in spool.ENDING or selection.takes(*row.table):
                    self._spool.add(row)
                yield
        self._server.end_mining()

    def _emit_ended(self) -> Iterator[None]:
        """Give the assembler each spooled transaction that has committed."""
        self._move_restart()
        zone = self._server.zone()
        for end in self._spool.ends():
            offset = end.scn << RANK_BITS | end.rank
            if end.is_commit and offset > self.out.point.offset:
                self.begin(offset, int(end.xid[:16], 16), end.at, zone)
                yield from self._transaction(end)
                self._note_commit(end.last_commit)
                self.out.commit(RESUME.dump_text(self._resume))
            self._spool.forget(end.xid)
            yield

    def _transaction(self, end: End) -> Iterator[None]:
        doubtful, ordinal = self._spool.undo(end.xid), 0
        self.out.mark_unlogged(qualified(*each) for each in doubtful)
        for row in self._spool.changes(end.xid):
            # From its own SCN, so that it is the same whichever other tables are read.
            ordinal = max(ordinal + 1, (_SCN_SPAN - end.scn + row.scn) << _SAME_SCN_BITS)
            if row.operation == spool.DDL:
                self._apply_ddl(row.table, redo.ddl_of(row.text), ordinal)
            elif row.table not in doubtful:
                self._change(row.table, row, ordinal)
            yield

    def _change(self, name: tuple[str, str], row: Mined, ordinal: int) -> None:
        layout = self._catalog.layout(name)
        if layout is None or (row.is_stale and row.operation != spool.UNSUPPORTED):
            self._mark_unlogged(name)
            return
        try:
            if row.operation == spool.UNSUPPORTED:
                raise redo.Malformed("an operation that LogMiner does not support")
            change = change_of(redo.parse(row.text), layout)
        except redo.Malformed as what:
            raise unreadable(
                f"a change of {layout.table.qualified} at SCN {row.scn} with {what}"
            ) from None
        except SchemaMismatch:
            self._mark_unlogged(name)
            return
        if change:
            op, old, new = change
            self.out.add(
                [(op, self.out.number_of(layout.table), ordinal, old, new)],
                len(old) + len(new) + 64,
            )

    def _apply_ddl(self, name: tuple[str, str], ddl: redo.Ddl, ordinal: int) -> None:
        selection = self._catalog.selection
        self._catalog.layouts.pop(name, None)
        if ddl.table_rename:
            selection.check_table_rename(*((name[0], each) for each in ddl.table_rename))
        for other in list(self._catalog.layouts):
            if other[1] in ddl.exchanged:
                self._mark_unlogged(other)
        if ddl.effect == "none" or not selection.takes(*name):
            return
        if ddl.column_rename:
            selection.check_rename(selection.table_schema(*name), *ddl.column_rename)
        if ddl.effect == "truncates" and (layout := self._catalog.layout(name)):
            self.out.add([(TRUNCATE, self.out.number_of(layout.table), ordinal, b"", b"")], 64)
        else:
            self._mark_unlogged(name)

    def _mark_unlogged(self, name: tuple[str, str]) -> None:
        self.out.mark_unlogged([qualified(*name)])


def _query_for(selection: Selection, server: Server) -> tuple[str, dict[str, str]]:
    """Return the LogMiner query and its bind values.

    It filters by the patterns, since the catalog lacks a table that has just been created. It has
    no join and no sort, since the rows must come in the order of the log.
    """
    exact = [each.exact for each in selection.patterns]
    names = {f"name{at}": each[1] for at, each in enumerate(exact) if each}
    if len(names) < len(exact) or len(names) > _MOST_NAMES:
        names = {}
    among = f"upper(table_name) in ({', '.join(f'upper(:{each})' for each in names)})"
    own = {f"own{at}": each for at, each in enumerate(server.own_schemas())}
    container = {"container": server.container} if server.container else {}
    query = _CONTENTS.format(
        container="src_con_name = :container" if container else "1 = 1",
        names=among if names else "1 = 1",
        own=", ".join(f":{each}" for each in own),
    )
    return query, names | own | container
