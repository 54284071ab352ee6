"""A pipeline's publication and slot: all that it keeps at the source."""

from collections.abc import Sequence
from dataclasses import dataclass

from psycopg import errors, sql
from pydantic import BaseModel, ValidationError

from pumphouse.errors import Blocked, UnknownFormat
from pumphouse.names import TablePattern
from pumphouse_workers.postgres.connection import Connection, one, quoted
from pumphouse_workers.sources.postgres import preflight
from pumphouse_workers.sources.postgres.catalog import CatalogReader, SourceTable

RECORD_FORMAT = 1
_PREFIX = "pumphouse_"


class Record(BaseModel):
    """The publication's comment. It lets `apply` find a pipeline again after a loss of Redis."""

    format: int = RECORD_FORMAT
    pipeline: str
    sinks: list[str]
    #: Set once the slot exists. Ready without a slot means that changes are lost.
    ready: bool = False
    era: int = 1
    system_id: str = ""
    timeline: int = 0


class _Versioned(BaseModel):
    format: int


@dataclass(frozen=True)
class Slot:
    confirmed_lsn: int | None
    retained_bytes: int | None
    lost: bool


def records(connection: Connection) -> dict[str, Record]:
    """Of every pipeline in this database, by id."""
    found = {}
    for name, comment in connection.execute(
        "select pubname, obj_description(oid, 'pg_publication') from pg_publication"
        " where starts_with(pubname, $1)",
        [_PREFIX],
    ):
        try:
            version = _Versioned.model_validate_json(comment or "").format
        except ValidationError:
            continue
        if version != RECORD_FORMAT:
            raise UnknownFormat(f"Publication {name}", version, RECORD_FORMAT)
        found[name.removeprefix(_PREFIX)] = Record.model_validate_json(comment)
    return found


class Publication:
    def __init__(self, connection: Connection, pipeline_id: str) -> None:
        self._connection = connection
        #: The slot has the same name.
        self.name = _PREFIX + pipeline_id

    def create(self, record: Record) -> None:
        with self._connection.transaction():
            self._connection.execute(
                f"create publication {quoted(self.name)} with (publish_via_partition_root = true)"
            )
            self.write_record(record)

    def write_record(self, record: Record) -> None:
        self._connection.execute(
            sql.SQL("comment on publication {} is {}").format(
                sql.Identifier(self.name), record.model_dump_json()
            )
        )

    def members(self) -> dict[int, int]:
        """From each published table's oid to the oid of its membership."""
        return dict(
            self._connection.execute(
                "select r.prrelid, r.oid from pg_publication_rel r"
                " join pg_publication p on p.oid = r.prpubid where p.pubname = $1",
                [self.name],
            ).fetchall()
        )

    def sort_out(
        self, reader: CatalogReader, patterns: Sequence[TablePattern]
    ) -> tuple[list[SourceTable], list[SourceTable], list[Blocked]]:
        """The matching tables, those that are safe to publish, and what is wrong with the rest."""
        server = preflight.Server.read(self._connection)
        members = self.members()
        tables, names = reader.matching(patterns)
        problems = list(preflight.missing_tables(patterns, names))
        fit = []
        for table in tables:
            found = [
                *preflight.identity_problems(table, server),
                *preflight.access_problems(table, server, published=table.oid in members),
            ]
            problems += found
            if not found:
                fit.append(table)
        return tables, fit, problems

    def reconcile(
        self, reader: CatalogReader, patterns: Sequence[TablePattern]
    ) -> tuple[list[SourceTable], list[Blocked]]:
        """Publishes exactly the safe ones, by name: FOR ALL TABLES would include the rest."""
        _, fit, problems = self.sort_out(reader, patterns)
        members = self.members()
        for table in reader.describe(members.keys() - {each.oid for each in fit}).values():
            self._alter("drop", table)
        for table in fit:
            if table.oid not in members:
                self._alter("add", table)
        return fit, problems

    def _alter(self, verb: str, table: SourceTable) -> None:
        try:
            self._connection.execute(
                f"alter publication {quoted(self.name)} {verb} table only {table.quoted}"
            )
        except (errors.DuplicateObject, errors.UniqueViolation, errors.UndefinedTable):
            # `apply` and capture may both be at it, or the table has just been dropped.
            return

    def slot(self) -> Slot | None:
        row = self._connection.execute(
            "select (confirmed_flush_lsn - '0/0')::int8,"
            " (pg_current_wal_lsn() - restart_lsn)::int8,"
            " wal_status is not distinct from 'lost' from pg_replication_slots"
            " where slot_name = $1 and database = current_database()",
            [self.name],
        ).fetchone()
        return Slot(*row) if row else None

    def create_slot(self) -> None:
        one(
            self._connection, "select pg_create_logical_replication_slot($1, 'pgoutput')", self.name
        )

    def drop(self) -> None:
        """The slot goes first, since it is what holds the log."""
        if self.slot():
            one(self._connection, "select pg_drop_replication_slot($1)", self.name)
        self._connection.execute(f"drop publication if exists {quoted(self.name)}")


def history_lost(pipeline: str, cause: str) -> Blocked:
    return Blocked(
        "gap",
        f"{cause} Changes that the sinks need may be lost.",
        f"To copy every table again in place, run `pumphouse remove {pipeline}` "
        "and apply its file.",
    )
