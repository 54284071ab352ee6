"""The SQL Server source: the change tables of its change data capture."""

from collections.abc import Sequence

from pumphouse.secrets import Secrets
from pumphouse.specs import SourceSpec
from pumphouse_workers.protocols import SourceCapabilities
from pumphouse_workers.sources.read_only.connector import (
    PolicyOptions,
    ReadOnlyConnector,
    not_yet_run,
)
from pumphouse_workers.sources.read_only.database import Database
from pumphouse_workers.sources.sqlserver.connection import Address, Connection
from pumphouse_workers.sources.sqlserver.database import SqlServerDatabase


class SqlServerConnector(ReadOnlyConnector):
    """Captures SQL Server, by polling the change tables that its capture job fills."""

    Options = PolicyOptions
    capabilities = SourceCapabilities(caveat=not_yet_run("SQL Server"))

    def __init__(self, spec: SourceSpec, secrets: Secrets) -> None:
        self._spec = spec
        self._options = PolicyOptions(**spec.options)
        self._address = Address(secrets.resolve(spec.url))

    def connect(self, column_rules: Sequence[str] = ()) -> Database:
        connection = Connection(self._address)
        return SqlServerDatabase(connection, self._spec, column_rules, self._options)
