"""One Redis primary: where a pipeline's leases and outbox live."""

from dataclasses import asdict, dataclass
from typing import Any

import redis
from pydantic import TypeAdapter

from pumphouse import connection
from pumphouse.errors import BadInput, Blocked, UnknownFormat
from pumphouse.keys import KEY_FORMAT, Keys, Partition
from pumphouse.presence import Presence
from pumphouse.scripts import Scripts
from pumphouse.session import Session
from pumphouse.status import WorkerStatus


@dataclass(frozen=True)
class Holding:
    """A partition as the balancer sees it."""

    epoch: int
    owner: str | None = None
    paused: bool = False
    unconfirmed: bool = False


_HOLDINGS = TypeAdapter(dict[str, Holding])
_WORKERS = TypeAdapter(dict[str, WorkerStatus])


class Group:
    """Borrows its client, and never closes it."""

    def __init__(self, client: redis.Redis, keys: Keys) -> None:
        self.name = keys.group
        self.scripts = Scripts(client, keys)

    def __repr__(self) -> str:
        return f"<Group {self.name}>"

    def open(
        self, partition: str, deadline_seconds: float = connection.DEFAULT_DEADLINE_SECONDS
    ) -> Session:
        """A session on this group, whatever the topology says."""
        return Session(self.scripts, Partition.parse(partition), deadline_seconds)

    def presence(self) -> Presence:
        return Presence(self.scripts)

    def check(self) -> None:
        """Raises unless this Redis can hold a cluster of this release."""
        client = self.scripts.client
        info: Any = connection.call(client.info, deadline_seconds=0)
        if int(str(info["redis_version"]).split(".")[0]) < 7:
            raise Blocked(
                "redis_too_old",
                f"This is Redis {info['redis_version']}.",
                "Use Redis 7 or later, or Valkey.",
            )
        if info.get("cluster_enabled"):
            raise Blocked(
                "redis_cluster_mode", "This Redis runs in cluster mode.", "Use a plain primary."
            )
        if info["maxmemory_policy"] != "noeviction":
            raise Blocked(
                "redis_evicts",
                f"Redis has maxmemory-policy {info['maxmemory_policy']}, so it may drop leases.",
                "Set it to noeviction: redis-cli CONFIG SET maxmemory-policy noeviction",
            )
        stored: Any = connection.call(lambda: client.get(self.scripts.keys.format))
        if stored is not None and stored != b"%d" % KEY_FORMAT:
            raise UnknownFormat("The cluster in Redis", stored.decode(), KEY_FORMAT)

    def heartbeat(
        self, worker: WorkerStatus, presence: Presence, lease_seconds: float
    ) -> dict[str, WorkerStatus]:
        """Says that a worker lives, and returns all that do."""
        arguments = {
            "worker": asdict(worker) | {"channel": presence.channel},
            "lease_ms": int(lease_seconds * 1000),
        }
        reply = self.scripts.run("heartbeat", arguments, deadline_seconds=0)
        if reply.get("taken"):
            raise BadInput(
                "worker_id_taken",
                f"A worker named {worker.id} is already running.",
                "Give this one another --id.",
            )
        return _WORKERS.validate_python(reply["workers"])

    def workers(self) -> dict[str, WorkerStatus]:
        return _WORKERS.validate_python(self.scripts.run("heartbeat", {})["workers"])

    def survey(self) -> dict[str, Holding]:
        """Every partition that a worker could claim, by id."""
        reply = self.scripts.run("survey", {}, deadline_seconds=0)
        return _HOLDINGS.validate_python(reply["partitions"])
