"""A Redis primary, a replica and a sentinel, which can fail over and lose writes."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from pumphouse_ops.local.local_cluster import until
from pumphouse_ops.local.servers import Redis

_SERVICE = "group"
#: The short timeout is set only in a failover. On a busy machine it would cause unwanted ones.
_NEVER_DOWN_MS, _QUICKLY_DOWN_MS = 600_000, 1000


class _Sentinel(Redis):
    _MODE = ("--sentinel",)


class SentinelGroup:
    """Starts the three servers, which end with `stack`. `url` connects through the sentinel."""

    def __init__(self, stack: ExitStack) -> None:
        self.primary, self._replica = Redis(), Redis()
        password = self._replica.password = self.primary.password
        for server in (self.primary, self._replica):
            server.settings += [f"masterauth {password}", "repl-diskless-sync-delay 0"]
            stack.enter_context(server)
        self._follow()
        self._sentinel = stack.enter_context(
            _Sentinel(
                f"sentinel monitor {_SERVICE} 127.0.0.1 {self.primary.port} 1",
                f"sentinel auth-pass {_SERVICE} {password}",
                f"sentinel down-after-milliseconds {_SERVICE} {_NEVER_DOWN_MS}",
                f"sentinel failover-timeout {_SERVICE} 2000",
            )
        )
        self.url = (
            f"redis+sentinel://:{password}@127.0.0.1:{self._sentinel.port}/{_SERVICE}"
            f"?sentinel_password={self._sentinel.password}"
        )

    def fail_over(self, meanwhile: Callable[[], object]) -> bool:
        """Cut off the replica, call `meanwhile`, kill the primary, and wait for the promotion.

        Returns whether the primary took any writes that never reached the replica.
        """
        until(self._replica_is_ready)
        self._replica.send(signal.SIGSTOP)
        try:
            self.primary.command("CLIENT", "KILL", "TYPE", "replica")
            cut_at = self._offset(self.primary)
            meanwhile()
            lost = self._offset(self.primary) > cut_at
            self.primary.stop(crash=True)
        finally:
            self._replica.send(signal.SIGCONT)
        self.primary, self._replica = self._replica, self.primary
        self._sentinel_command("SET", "down-after-milliseconds", _QUICKLY_DOWN_MS)
        until(
            lambda: int(self._sentinel_command("GET-MASTER-ADDR-BY-NAME")[1]) == self.primary.port
        )
        self._sentinel_command("SET", "down-after-milliseconds", _NEVER_DOWN_MS)
        self._replica.start()
        self._follow()
        return lost

    def _follow(self) -> None:
        self._replica.command("REPLICAOF", "127.0.0.1", self.primary.port)
        until(lambda: self._replica.command("INFO").get("master_link_status") == "up")

    def _replica_is_ready(self) -> bool:
        """Return whether the sentinel sees a healthy replica, since it promotes no other."""
        for flat in self._sentinel_command("REPLICAS"):
            replica = dict(zip(flat[::2], flat[1::2], strict=True))
            if replica[b"flags"] == b"slave" and replica[b"master-link-status"] == b"ok":
                return True
        return False

    def _sentinel_command(self, subcommand: str, *more: str | int) -> Any:
        return self._sentinel.command("SENTINEL", subcommand, _SERVICE, *more)

    @staticmethod
    def _offset(server: Redis) -> int:
        return int(server.command("INFO")["master_repl_offset"])
