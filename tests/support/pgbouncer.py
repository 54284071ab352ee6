"""A real PgBouncer in transaction mode, in front of one of the tests' PostgreSQL servers."""

import os
import shutil
import socket

from pumphouse_ops.local.servers import Server
from tests.support.programs import program

_NOBODY = 65534


class PgBouncer(Server):
    """Pools every database of `server`. `users` has the passwords of any roles but postgres."""

    _CLEAN_STOP = Server._CRASH

    def __init__(self, server, users=None, **settings):
        super().__init__()
        self._program = program("pgbouncer", "apt-get install pgbouncer")
        self._server = server
        self._users = {"postgres": server.password} | (users or {})
        self._settings = {"pool_mode": "transaction", "default_pool_size": 3} | settings

    def pooled(self, url):
        """Return the URL that reaches the same database through the pool."""
        return url.replace(f":{self._server.port}/", f":{self.port}/")

    def _create(self):
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": "users.txt",
        } | self._settings
        lines = ["[databases]", f"* = host=127.0.0.1 port={self._server.port}", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.folder / "pgbouncer.ini").write_text("\n".join([*lines, ""]))
        users = "".join(f'"{name}" "{password}"\n' for name, password in self._users.items())
        (self.folder / "users.txt").write_text(users)
        # It refuses to run as root.
        if os.geteuid() == 0:
            self._as_user = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
            shutil.chown(self.folder, _NOBODY, _NOBODY)

    def _command(self):
        return [self._program, "pgbouncer.ini"]

    def _answers(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
