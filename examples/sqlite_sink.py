"""A table sink that keeps a copy of each table in a SQLite file, exactly once."""

import sqlite3
from collections.abc import Iterable, Sequence

from pumphouse.specs import Spec
from pumphouse.tables import Column
from pumphouse_workers.tables import database as db
from pumphouse_workers.tables.connector import TableConnector
from pumphouse_workers.tables.database import Target, TargetDatabase, Values


def quoted(*names: str) -> str:
    return ", ".join('"' + name.replace('"', '""') + '"' for name in names)


def from_table(target: Target, by_key: bool) -> str:
    condition = " and ".join(f"{quoted(name)} = ?" for name in target.key)
    return f"from {quoted(target.name)}" + (f" where {condition}" if by_key else "")


class SqliteDatabase(TargetDatabase):
    def __init__(self, path: str, timeout_seconds: float) -> None:
        # The driver begins a transaction at the first upsert, and later DDL joins it.
        self.connection = sqlite3.connect(path, timeout=timeout_seconds)

    def type_of(self, column: Column) -> str:
        return "integer" if column.type in ("smallint", "integer", "bigint") else "text"

    def describe(self, name: str) -> Target | None:
        select = "select name, type, pk from pragma_table_info(?)"
        rows = self.connection.execute(select, [name]).fetchall()
        key = tuple(column for column, _, in_key in rows if in_key)
        return Target(name, {column: kind for column, kind, _ in rows}, key) if rows else None

    def alter(self, target: Target, step: db.Step) -> None:
        table, execute = quoted(target.name), self.connection.execute
        match step:
            case db.CreateTable():
                columns = ", ".join(f"{quoted(n)} {kind}" for n, kind in target.columns.items())
                execute(f"create table {table} ({columns}, primary key ({quoted(*target.key)}))")
            case db.DropTable():
                execute(f"drop table {table}")
            case db.AddColumn(name, kind, value):
                execute(f"alter table {table} add column {quoted(name)} {kind}")
                if value is not None:
                    execute(f"update {table} set {quoted(name)} = ?", [value])
            case db.RenameColumn(name, new_name):
                execute(f"alter table {table} rename column {quoted(name)} to {quoted(new_name)}")
            case db.DropColumn(name):
                execute(f"alter table {table} drop column {quoted(name)}")

    def scan(self, target: Target) -> Iterable[Values]:
        select = f"select {quoted(*target.columns)} {from_table(target, by_key=False)}"
        return self.connection.execute(select)

    def lookup(self, target: Target, keys: Sequence[Values]) -> Iterable[Values | None]:
        select = f"select {quoted(*target.columns)} {from_table(target, by_key=True)}"
        return [self.connection.execute(select, key).fetchone() for key in keys]

    def upsert(self, target: Target, rows: Sequence[Values]) -> None:
        columns, marks = quoted(*target.columns), ", ".join("?" for _ in target.columns)
        updates = ", ".join(f"{name} = excluded.{name}" for name in map(quoted, target.columns))
        self.connection.executemany(
            f"insert into {quoted(target.name)} ({columns}) values ({marks})"
            f" on conflict ({quoted(*target.key)}) do update set {updates}",
            rows,
        )

    def delete(self, target: Target, keys: Sequence[Values]) -> None:
        self.connection.executemany(f"delete {from_table(target, by_key=True)}", keys)

    def commit(self) -> None:
        self.connection.commit()

    def close(self) -> None:
        self.connection.close()


class SqliteOptions(Spec):
    #: How long to wait for another writer's lock.
    timeout_seconds: float = 5


class SqliteConnector(TableConnector):
    Options = SqliteOptions
    transient_errors = (sqlite3.OperationalError,)

    def connect(self) -> SqliteDatabase:
        return SqliteDatabase(self.url.removeprefix("sqlite://"), self.options.timeout_seconds)
