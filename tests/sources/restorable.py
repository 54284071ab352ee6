"""Origins with a server of their own, whose files can be backed up and put back."""

import shutil
import sqlite3
import time
from contextlib import closing, contextmanager

from tests.sources import test_mongodb, vendors
from tests.sources.mysql_origin import Origin
from tests.sources.test_mysql import new_server
from tests.support.mongodb import MongoDb
from tests.support.programs import program
from tests.support.rig import eventually


class _DataFolder:
    def back_up(self):
        with self.stopped():
            shutil.copytree(self.server.folder / "data", self.server.folder / "backup")

    def restore(self):
        with self.stopped():
            shutil.rmtree(self.server.folder / "data")
            shutil.copytree(self.server.folder / "backup", self.server.folder / "data")


class _MySql(_DataFolder, Origin):
    @contextmanager
    def stopped(self):
        self.connection.close()
        self.server.stop()
        stopped_at = int(time.time())
        yield
        # MariaDB's log has whole seconds, and this server can be restored within one.
        eventually(lambda: int(time.time()) > stopped_at)
        self.server.start()
        self.connection.connect()
        self.run(f"use {self.name}")

    def purge_log(self, rig):
        """Leaves only a file with no transaction."""
        rig.stop_workers()

        def is_purged():
            self.run("flush binary logs")
            self.run(f"purge binary logs to '{self.run('show binary logs')[-1][0]}'")
            return len(self.run("show binary logs")) == 1

        eventually(is_purged)


class _MongoDb(_DataFolder, test_mongodb.Origin):
    def purge_log(self, rig):
        """Takes the database's last event, while the pipeline keeps up."""
        self.lose_log(lambda: None)
        rig.wait()
        rig.stop_workers()

    @contextmanager
    def stopped(self):
        self.server.stop()
        yield
        self.server.start()


class _MongoDbWithLogins(MongoDb):
    """It admits the test, which connects from this machine, only with a login."""

    login = {}

    def client(self, **options):
        return super().client(**self.login | options)

    def start(self):
        super().start()
        if not self.login:
            with self.client() as client:
                client.admin.command("createUser", "root", pwd=self.password, roles=["root"])
            self.login = {"username": "root", "password": self.password}

    def _create(self):
        super()._create()
        (self.folder / "key").write_text(self.password)
        (self.folder / "key").chmod(0o600)

    def _command(self):
        return [*super()._command(), "--keyFile=key"]


class _StandIn:
    """Its files are SQLite's, and are put back under the open connections."""

    def back_up(self):
        self._copy("{}", "{}.backup")

    def restore(self):
        self._copy("{}.backup", "{}")

    def _copy(self, source, target):
        with self.background:
            for name in self.files:
                paths = (self.folder / each.format(name) for each in (source, target))
                one, other = (sqlite3.connect(each, timeout=60) for each in paths)
                with closing(one), closing(other):
                    one.backup(other)


class _SqlServer(_StandIn, vendors.SqlServer):
    variable = ""

    @property
    def files(self):
        return [self.url.rpartition("/")[2]]

    def purge_log(self, rig):
        rig.stop_workers()
        ((last,),) = self.run("select max(start_lsn) from cdc.lsn_time_mapping")
        for table in ("items", "other"):
            self.run(
                f"exec sys.sp_cdc_cleanup_change_table @capture_instance = N'dbo_{table}', "
                f"@low_water_mark = 0x{last.hex()}"
            )


class _Oracle(_StandIn, vendors.Oracle):
    variable, files = "", ("system", "data")

    def purge_log(self, rig):
        """Takes the log that has the last commit."""
        self.switch_log()
        for _ in range(3):
            rig.wait()
        rig.stop_workers()
        self.connection.delete_archives()

    def restore(self):
        """Recovery begins a new log. Its SCN is past the old one before anything looks."""
        ((lost,),) = self.run("select current_scn from v$database")
        super().restore()
        self.switch_log()
        eventually(
            lambda: self.stir() or self.run("select current_scn from v$database")[0][0] > lost
        )


@contextmanager
def restorable(kind, rig, monkeypatch):
    if kind in ("mariadb", "mysql"):
        with new_server(kind) as server:
            origin = _MySql(server)
            with closing(origin.connection):
                yield origin
    elif kind.startswith("mongodb"):
        make = MongoDb if kind == "mongodb" else _MongoDbWithLogins
        with (
            make(program("mongod", ".ci/install-servers")) as server,
            server.client(datetime_conversion="DATETIME_MS") as client,
        ):
            origin = _MongoDb(server, client)
            origin.server = server
            if kind != "mongodb":
                origin.database.command("createUser", "app", pwd="p", roles=["read"])
                origin.url = origin.url.replace("//", "//app:p@")
            yield origin
    else:
        with {"sqlserver": _SqlServer, "oracle": _Oracle}[kind](rig, monkeypatch) as origin:
            origin.folder = rig.folder
            yield origin
