"""SQL Server, as a `Database`."""

from collections.abc import Callable, Iterator, Sequence

from pumphouse.changes import Row
from pumphouse.errors import Blocked
from pumphouse.specs import SourceSpec
from pumphouse.tables import CatalogEntry, Table
from pumphouse_workers.sources.read_only.assembler import Assembler, HistoryLost
from pumphouse_workers.sources.read_only.connector import PolicyOptions
from pumphouse_workers.sources.read_only.database import RESTORED, Log, Window
from pumphouse_workers.sources.read_only.offsets import Point
from pumphouse_workers.sources.read_only.queries import KeyedQueries, after_key, row_from, selected
from pumphouse_workers.sources.read_only.selection import Selection
from pumphouse_workers.sources.sqlserver.catalog import Catalog
from pumphouse_workers.sources.sqlserver.change_tables import ChangeTables
from pumphouse_workers.sources.sqlserver.connection import Connection, quoted
from pumphouse_workers.sources.sqlserver.progress import RESUME, Resume
from pumphouse_workers.sources.sqlserver.server import Server


class SqlServerDatabase(KeyedQueries):
    """One connection, which both backfills and the polls of change tables use."""

    chunks_at_once = 24

    def __init__(
        self,
        connection: Connection,
        spec: SourceSpec,
        column_rules: Sequence[str],
        options: PolicyOptions,
    ) -> None:
        self._connection, url = connection, connection.url
        self._server = Server(connection)
        ((schema,),) = connection.rows("select coalesce(schema_name(), 'dbo')")
        selection = Selection(spec, column_rules, "sqlserver", schema)
        self._catalog = Catalog(connection, self._server, selection, options)
        self.database_id = f"sqlserver {url.host} {url.port} {url.database}"

    def problems(self) -> list[Blocked]:
        return [*self._server.problems(), *self._catalog.unseen_policies()]

    def tables(self, only: Table | None = None) -> tuple[list[CatalogEntry], list[Blocked]]:
        return self._catalog.tables(only)

    def end(self) -> Point:
        if not self._server.is_enabled():
            raise next(self._server.problems())
        last = self._server.last()
        return Point(
            last.lsn,
            RESUME.dump_text(Resume().at(last, self._server.instances())),
        )

    def window(self) -> Window:
        return self._server.window()

    def open_log(self, out: Assembler) -> Log:
        return ChangeTables(self._connection, self._server, self._catalog, out)

    def check_checkpoint(self, point: Point) -> None:
        if not self._server.is_enabled():
            raise HistoryLost("Change data capture was disabled, as a restore does by default.")
        commit, first = self._server.commit(point.offset), self._server.commits(0, 1)
        is_cleaned_up = not point.offset or bool(first and first[0].lsn > point.offset)
        stored = RESUME.validate_json(point.resume).committed_at
        if not is_cleaned_up and (commit is None or commit.at != stored):
            raise HistoryLost(RESTORED)

    def close(self) -> None:
        self._connection.close()

    def key_columns(self, table: Table) -> list[tuple[str, Callable[[str], str] | None]]:
        fields = self._catalog.newest[table.qualified].fields
        return [(quoted(table.columns[at].name), fields[at].literal) for at in table.key]

    def after(self, names: Sequence[str], values: Sequence[str]) -> str:
        """Omit the bound on the first column, since SQL Server would seek by that alone."""
        return after_key(names, values)

    def select(self, table: Table, clauses: str, limit: int) -> Iterator[Row]:
        instance = self._catalog.newest[table.qualified]
        listed = ", ".join(selected(table, instance.fields, quoted))
        query = f"select top ({limit}) {listed} from {quoted(table.schema, table.name)} {clauses}"
        for found in self._connection.stream(query, singly=bool(instance.large)):
            yield row_from(table, instance.fields, found)
