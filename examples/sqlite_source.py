"""A source for SQLite, fed by triggers that write each change to the table `pumphouse_log`."""

import json
import secrets
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pumphouse.changes import DELETE, INSERT, NULL, UPDATE, Row, row_of
from pumphouse.errors import Blocked, Transient
from pumphouse.progress import KeyText
from pumphouse.tables import CatalogEntry, Column, Lineage, Table
from pumphouse_workers.sources.read_only.assembler import Assembler, HistoryLost
from pumphouse_workers.sources.read_only.connector import ReadOnlyConnector
from pumphouse_workers.sources.read_only.database import RESTORED
from pumphouse_workers.sources.read_only.offsets import Point
from pumphouse_workers.sources.read_only.polling import PolledDatabase
from pumphouse_workers.sources.read_only.selection import Selection, unfit

TYPES = {"INTEGER": "bigint", "TEXT": "text"}
# SQLite has one writer at a time, so ids are in commit order. A restored file uses its lost ids
# again, but with other nonces. The first entry gives an empty log an end.
CREATE_LOG = """create table if not exists pumphouse_log (
  id integer primary key autoincrement, nonce text default (hex(randomblob(8))),
  at real default ((julianday() - 2440587.5) * 86400), name text, old text, new text);
insert into pumphouse_log (name) values ('');
"""


class SqliteConnector(ReadOnlyConnector):
    def connect(self, column_rules: Sequence[str] = ()) -> "SqliteDatabase":
        selection = Selection(self.spec, column_rules, "sqlite", default_schema="main")
        return SqliteDatabase(Path(self.url.removeprefix("sqlite://")), selection)


class SqliteDatabase(PolledDatabase):
    def __init__(self, path: Path, selection: Selection) -> None:
        try:
            self.connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
        except sqlite3.OperationalError:
            raise Transient("source_unreachable", f"Cannot open {path}.") from None
        self.selection = selection

    def tables(self, only: Table | None = None) -> tuple[list[CatalogEntry], list[Blocked]]:
        names = [
            name for (name,) in self.query("select name from sqlite_schema where type = 'table'")
        ]
        entries, problems = [], list(self.selection.missing([("main", name) for name in names]))
        for name in names:
            is_internal = name.startswith(("sqlite_", "pumphouse_"))
            if (
                is_internal
                or not self.selection.takes("main", name)
                or (only and name != only.name)
            ):
                continue
            try:
                entries.append(self.describe(name))
            except Blocked as problem:
                problems.append(problem)
        return entries, problems

    def end(self) -> Point:
        return Point(*self.query("select id, nonce from pumphouse_log order by id desc limit 1")[0])

    def rows(self, table: Table, after: KeyText | None, limit: int) -> Iterator[Row]:
        key = quoted(table.key_names[0])
        where = f"where {key} > {int(after[0])}" if after else ""
        select = f"select {as_json(table, 't')} from {quoted(table.name)} t {where} order by {key}"
        for (values,) in self.query(f"{select} limit {limit}"):
            yield as_row(json.loads(values))

    def read_log(self, out: Assembler) -> Iterator[None]:
        while True:
            # The last entry is read again, to show that none after it was deleted or replaced.
            select = "select * from pumphouse_log where id >= ? order by id limit 1000"
            page = self.query(select, out.point.offset)
            if not page or page[0][:2] != out.point:
                raise HistoryLost("pumphouse_log no longer has the last entry that was read.")
            if len(page) == 1:
                return
            tables = {entry.table.name: entry.table for entry in self.tables()[0]}
            for offset, nonce, at, name, old_json, new_json in page[1:]:
                old, new = json.loads(old_json or "{}"), json.loads(new_json or "{}")
                out.begin(offset, offset, round(at * 10**6), age_seconds=time.time() - at)
                table = tables.get(name)
                if table and list(old or new) == list(table.column_types):
                    op = UPDATE if old and new else INSERT if new else DELETE
                    change = (op, out.number_of(table), 1, as_row(old), as_row(new))
                    out.add([change], len(change[3]) + len(change[4]))
                elif name and self.selection.takes("main", name):
                    # The table has changed since, so the sinks must backfill it.
                    out.mark_unlogged([self.selection.table_schema("main", name).qualified])
                out.commit(resume=nonce)
                yield

    def check_checkpoint(self, point: Point) -> None:
        select = "select 1 from pumphouse_log where id = ? and nonce <> ?"
        if self.query(select, point.offset, point.resume):
            raise HistoryLost(RESTORED)

    def close(self) -> None:
        self.connection.close()

    def describe(self, name: str) -> CatalogEntry:
        """Return a table's catalog entry. Raises `Blocked` if it cannot be captured."""
        found = self.query("select name, upper(type), pk from pragma_table_xinfo(?)", name)
        columns = [Column(column, TYPES.get(kind, "")) for column, kind, _ in found]
        key = [index for index, (_, _, in_key) in enumerate(found) if in_key]
        table = self.selection.table_schema("main", name, columns, key)
        if [columns[index].type for index in key] != [
            "bigint"
        ] or "" in table.column_types.values():
            why = "must have an INTEGER PRIMARY KEY, and only INTEGER and TEXT columns"
            raise unfit(table, "unsupported_table", why, "Take it out of `tables`.")
        if problem := self.selection.missing_rule_column(table):
            raise problem
        select = (
            "select name, sql from sqlite_schema where tbl_name = ? and name glob 'pumphouse_*'"
        )
        triggers = dict(self.query(f"{select} order by name", name))
        if (
            sum(as_json(table, row) in sql for sql in triggers.values() for row in ("old", "new"))
            != 4
        ):
            fix = "".join(f"drop trigger {quoted(trigger)};\n" for trigger in triggers)
            fix = f"begin;\n{fix}{CREATE_LOG}{create_triggers(table)}commit;"
            raise unfit(table, "triggers_missing", "has no up-to-date triggers", "Run:", fix)
        # New triggers have new names, so the writes that no trigger saw cause a backfill.
        return CatalogEntry(table, Lineage((" ".join(triggers),)))

    def query(self, statement: str, *parameters: object) -> list[tuple[Any, ...]]:
        try:
            return self.connection.execute(statement, parameters).fetchall()
        except sqlite3.OperationalError as error:
            raise Transient("source_busy", f"SQLite said: {error}.") from None


def create_triggers(table: Table) -> str:
    old, new = as_json(table, "old"), as_json(table, "new")
    return "".join(
        f"create trigger pumphouse_{secrets.token_hex(8)} after {event} on {quoted(table.name)}\n"
        "begin insert into pumphouse_log (name, old, new)"
        f" values ({literal(table.name)}, {rows}); end;\n"
        for event, rows in (
            ("insert", f"null, {new}"),
            ("update", f"{old}, {new}"),
            ("delete", f"{old}, null"),
        )
    )


def as_json(table: Table, row: str) -> str:
    """Return SQL for a row's values as text, which the triggers and the backfill share."""
    pairs = (f"{literal(name)}, cast({row}.{quoted(name)} as text)" for name in table.column_types)
    return f"json_object({', '.join(pairs)})"


def as_row(values: dict[str, str | None]) -> Row:
    texts = [NULL if text is None else text.encode() for text in values.values()]
    return row_of(texts) if texts else b""


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
