"""Real MariaDB and MySQL servers, with a row binlog."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pymysql

from pumphouse_ops.local.servers import Database


class MySql(Database):
    """A MySQL server. `settings` are extra command-line options."""

    _VENDOR_OPTIONS: Sequence[str] = (
        "--gtid-mode=ON",
        "--enforce-gtid-consistency",
        "--mysqlx=OFF",
        "--performance-schema=OFF",
        "--innodb-redo-log-capacity=32M",
    )

    def __init__(self, program: Path, *settings: str) -> None:
        super().__init__()
        self.program = program
        self.settings = list(settings)

    def url(self, database: str) -> str:
        return f"mysql://admin:{self.password}@127.0.0.1:{self.port}/{database}"

    def connect(self, **options: Any) -> Any:
        login: dict[str, Any] = {"user": "admin", "password": self.password, "ssl_disabled": True}
        return pymysql.connect(host="127.0.0.1", port=self.port, autocommit=True, **login | options)

    def _common_options(self) -> list[str]:
        as_root = ["--user=root"] if os.geteuid() == 0 else []
        return [
            "--no-defaults",
            f"--datadir={self.folder}/data",
            f"--tmpdir={self.folder}",
            "--innodb-use-native-aio=0",
            "--innodb-doublewrite=0",
            *as_root,
        ]

    def _initialise_command(self) -> Sequence[str | Path]:
        return [
            self.program,
            *self._common_options(),
            "--initialize-insecure",
            "--innodb-redo-log-capacity=32M",
        ]

    def _create(self) -> None:
        (self.folder / "start.sql").write_text(
            "set sql_log_bin = 0;\n"
            f"create user if not exists admin@'127.0.0.1' identified by '{self.password}';\n"
            "grant all on *.* to admin@'127.0.0.1' with grant option;\n"
            f"alter user root@localhost identified by '{self.password}';\n"
            "drop user if exists root@'127.0.0.1';\n"
        )
        if self._spawn(self._initialise_command()).wait():
            raise self._failure()

    def _command(self) -> Sequence[str | Path]:
        listen = [
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self.folder}/socket",
            "--skip-name-resolve",
        ]
        log = [
            "--log-bin=bin",
            f"--server-id={self.port}",
            "--binlog-format=ROW",
            "--binlog-row-metadata=FULL",
        ]
        quick = [
            "--sync-binlog=0",
            "--innodb-flush-log-at-trx-commit=2",
            "--max-allowed-packet=256M",
        ]
        return [
            self.program,
            *self._common_options(),
            *listen,
            *log,
            *quick,
            f"--init-file={self.folder}/start.sql",
            *self._VENDOR_OPTIONS,
            *self.settings,
        ]

    def _answers(self) -> bool:
        try:
            self.connect().close()
        except pymysql.Error:
            return False
        return True


class MariaDb(MySql):
    """A MariaDB server, which differs in some options and in how its data folder is created."""

    _VENDOR_OPTIONS = ("--log-slave-updates", "--gtid-strict-mode", "--innodb-log-file-size=32M")

    def _initialise_command(self) -> Sequence[str | Path]:
        return [
            "mariadb-install-db",
            *self._common_options(),
            "--auth-root-authentication-method=normal",
            "--skip-test-db",
            "--innodb-log-file-size=32M",
        ]
