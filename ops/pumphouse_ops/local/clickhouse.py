"""A local ClickHouse server, made of the embedded engine and a small HTTP front end."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from pumphouse.errors import Transient
from pumphouse_ops.local.servers import Server
from pumphouse_workers.sinks.clickhouse import server


class ClickHouse(Server):
    """Runs `clickhouse_front` as a child process."""

    def url(self, database: str = "") -> str:
        return f"clickhouse://default:{self.password}@127.0.0.1:{self.port}/{database}"

    def connect(self) -> server.Server:
        return server.Server(server.Address.parse(self.url()))

    def rows(self, select: str) -> list[Sequence[Any]]:
        with closing(self.connect()) as connection:
            return connection.rows(select)

    def run(self, statement: str) -> None:
        with closing(self.connect()) as connection:
            connection.run(statement)

    def _create(self) -> None:
        (self.folder / "password").write_text(self.password)

    def _command(self) -> Sequence[str | Path]:
        return [sys.executable, "-m", "pumphouse_ops.local.clickhouse_front", str(self.port)]

    def _answers(self) -> bool:
        try:
            return bool(self.rows("select 1"))
        except Transient:
            return False
