import secrets
from contextlib import contextmanager

from pymysql.constants import CLIENT

from pumphouse_ops.local.mysql import MariaDb
from tests.support.rig import eventually


class Origin:
    options = {}

    def __init__(self, server):
        self.server, self.name = server, f"db_{secrets.token_hex(4)}"
        self.is_mariadb = isinstance(server, MariaDb)
        self.url = server.url(self.name)
        self.connection = server.connect(client_flag=CLIENT.MULTI_STATEMENTS)
        self.run(f"create database {self.name} character set utf8mb4; use {self.name}")
        self.run(
            "create table items (id int primary key, n int, secret text); create table other "
            "(id serial)"
        )

    def run(self, statements, *parameters):
        with self.connection.cursor() as cursor:
            cursor.execute(statements, parameters or None)
            rows = cursor.fetchall()
            while cursor.nextset():
                pass
            return list(rows)

    def write(self, changes):
        steps = [
            f"delete from items where id = {key}"
            if n is None
            else f"insert into items (id, n) values ({key}, {n}) on duplicate key update n = {n}"
            for key, n in changes.items()
        ]
        self.run("; ".join(["begin", *steps, "commit"]))

    def fill(self, ids, size):
        rows = ", ".join(f"({key}, 0, repeat('x', {size}))" for key in ids)
        self.run(f"insert into items values {rows}")

    def rows(self):
        return dict(self.run("select id, n from items"))

    def copied(self, sink):
        return dict(sink.run(f"select id, n from {self.name}.items"))

    def stir(self):
        self.run("insert into other values ()")

    def follow(self, primary):
        """Makes its server a replica, with no transactions of its own."""
        if self.is_mariadb:
            self.run("reset master")
            follow = (
                "change master to master_host = '127.0.0.1', master_port = %s, master_user = "
                "'admin', master_password = %s, master_use_gtid = slave_pos"
            )
        else:
            self.run("reset binary logs and gtids")
            follow = (
                "change replication source to source_host = '127.0.0.1', source_port = %s, "
                "source_user = 'admin', source_password = %s, source_auto_position = 1, "
                "get_source_public_key = 1"
            )
        self.run(f"{follow}; start replica", primary.port, primary.password)

    def catch_up(self, other):
        end = f"select @@global.{'gtid_binlog_pos' if self.is_mariadb else 'gtid_executed'}"
        eventually(lambda: self.run(end) == other.run(end))

    def lose_log(self, read_on):
        def purged():
            self.run("insert into other values (); flush binary logs")
            read_on()
            self.run(f"purge binary logs to '{self.run('show binary logs')[-1][0]}'")
            return self.run("show binary logs")[0][0] > needed

        needed = self.run("show binary logs")[-1][0]
        eventually(purged)

    @contextmanager
    def unready(self):
        user = f"{self.name}@'127.0.0.1'"
        self.run(f"create user {user} identified by 'p'; grant insert on {self.name}.* to {user}")
        self.run("set global binlog_row_metadata = 'MINIMAL'")
        try:
            yield f"mysql://{self.name}:p@127.0.0.1:{self.server.port}/{self.name}", self.run
        finally:
            self.run("set global binlog_row_metadata = 'FULL'")
