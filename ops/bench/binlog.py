"""Drain a MariaDB backlog into PostgreSQL, compared with two readers of the same binlog."""

import importlib
import os
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import psycopg

from bench.measuring import SETTINGS, cpu_seconds, cpu_since, print_rates
from pumphouse_ops.local.local_cluster import LocalPostgresCluster
from pumphouse_ops.local.mysql import MariaDb
from pumphouse_ops.operations import pause_resume

_CHANGES = 1_000_000
_TABLE = """
create table orders (id bigint primary key, customer int, status varchar(20), amount decimal(12, 2),
                     note varchar(100), paid boolean, created datetime(6))
"""
_SUMS = "select count(*), sum(id), sum(amount), sum(paid) from bench.orders"


def run(rounds: int) -> None:
    print_rates([_round() for _ in range(rounds)], "changes/s")


def _round() -> dict[str, float]:
    with ExitStack() as stack:
        local = LocalPostgresCluster(stack, SETTINGS)
        server = stack.enter_context(
            MariaDb(Path(shutil.which("mariadbd") or "/usr/sbin/mariadbd"))
        )
        cursor = stack.enter_context(server.connect()).cursor()
        for statement in ("create database bench", "use bench", _TABLE):
            cursor.execute(statement)
        local.start_workers(2)
        local.apply("bench", source_url=server.url("bench"))
        local.wait("bench")
        partitions = local.partitions()
        pause_resume.pause(local.admin, partitions)
        cursor.execute("show master status")
        file, offset, *_ = cursor.fetchone()
        for statement in _backlog():
            cursor.execute(statement)

        seconds = {
            "mariadb-binlog": _time_mariadb_binlog(server, file, offset),
            "mysql-replication": _time_python_driver(server, file, offset),
        }
        before, began = cpu_seconds(local), time.monotonic()
        pause_resume.resume(local.admin, partitions)
        local.wait("bench")
        seconds["pumphouse"] = time.monotonic() - began
        print(f"    {cpu_since(before, local)}", flush=True)
        cursor.execute(_SUMS)
        with psycopg.connect(local.sink.url()) as sink:
            if sink.execute(_SUMS).fetchone() != cursor.fetchone():
                raise SystemExit("The copy differs from the source.")
        return {name: _CHANGES / each for name, each in seconds.items()}


def _backlog() -> list[str]:
    """Return the standard backlog: of ten transactions, six insert, three update, one deletes."""
    row = "seq, seq % 9973, 'new', seq % 100000 / 100, md5(seq), false, now(6)"
    tenth = _CHANGES // 10
    return [
        *(
            f"insert into orders select {row} from seq_{n + 1}_to_{n + 100}"
            for n in range(0, 6 * tenth, 100)
        ),
        *(
            "update orders set status = 'paid', paid = true, amount = amount + 1 "
            f"where id between {n + 1} and {n + 100}"
            for n in range(0, 3 * tenth, 100)
        ),
        *(
            f"delete from orders where id between {n + 1} and {n + 100}"
            for n in range(5 * tenth, 6 * tenth, 100)
        ),
    ]


def _time_mariadb_binlog(server: MariaDb, file: str, offset: int) -> float:
    where = [
        "--read-from-remote-server",
        "--host=127.0.0.1",
        f"--port={server.port}",
        "--user=admin",
    ]
    what = ["--verbose", "--base64-output=decode-rows", f"--start-position={offset}", file]
    began = time.monotonic()
    environment = os.environ | {"MYSQL_PWD": server.password}
    subprocess.run(
        ["mariadb-binlog", "--no-defaults", *where, *what],
        env=environment,
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return time.monotonic() - began


def _time_python_driver(server: MariaDb, file: str, offset: int) -> float:
    login = {"host": "127.0.0.1", "port": server.port, "user": "admin", "password": server.password}
    began = time.monotonic()
    stream = importlib.import_module("pymysqlreplication").BinLogStreamReader(
        login, server_id=7, log_file=file, log_pos=offset, resume_stream=True, enable_logging=False
    )
    if sum(len(getattr(event, "rows", ())) for event in stream) != _CHANGES:
        raise SystemExit("mysql-replication did not read the expected number of rows.")
    return time.monotonic() - began
