"""The cluster's queues of calls: declares them, finds them and opens their stores."""

from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import entry_points

from pumphouse.coordination.group import Group
from pumphouse.coordination.keys import Partition, shown
from pumphouse.errors import BadInput, Transient, suggest
from pumphouse.formats import JsonCodec
from pumphouse.formats.stored import QUEUE
from pumphouse.functions.calls import SHARDS, CallStore, Queue
from pumphouse.functions.redis_store import RedisCallStore
from pumphouse.polling import attempts
from pumphouse.secrets import Secrets

_QUEUE = JsonCodec[Queue](Queue, QUEUE)


def parse_queue(settings: str) -> Queue:
    return _QUEUE.validate_json(settings)


class Queues:
    """Declares and finds queues of calls in the home group's Redis, and opens their stores."""

    def __init__(self, home: Group, secrets: Secrets) -> None:
        self._home = home
        self._secrets = secrets

    def of_function(self, name: str, store: str | None) -> Queue:
        return Queue(name, name, f"{self._home.scripts.keys.namespace} {name}", store)

    def declare(self, queue: Queue, replace: bool = False) -> Queue:
        """Store a queue if it is new or `replace` is set, and return the one now in force."""
        settings = _QUEUE.dump_text(queue)
        stored = self._home.declare_service(
            queue.name, settings, SHARDS, queue.function, queue.id, replace
        )
        return parse_queue(stored)

    def find(self, name: str, patience_seconds: float = 0) -> Queue:
        for _ in attempts(patience_seconds, 0.1):
            for service in self._home.describe([name]):
                if service.kind == "function":
                    return parse_queue(service.service)
        names = [each.name for each in self._home.services() if each.needs == each.name]
        hint = f"{suggest(name, names)} " if names else ""
        cause = f"No function named {shown(name)} is registered."
        raise BadInput("unknown_function", cause, f"{hint}Start a worker with --import MODULE.")

    def store_of(self, queue: Queue) -> CallStore:
        if queue.store is None:
            return RedisCallStore(self._home, queue)
        factory = entry_points(group="pumphouse.stores")["postgres"].load()
        store: CallStore = factory(queue, self._secrets, lambda shards: self._wake(queue, shards))
        return store

    def is_served(self, queue: Queue) -> bool:
        """Return whether a live worker has the queue's function."""
        return any(queue.function in each.functions for each in self._home.workers().values())

    def error_of(self, queue: Queue) -> str | None:
        """Return the error of any of the queue's shards, or None."""
        partitions = [one for each in self._home.describe([queue.name]) for one in each.partitions]
        return next((each.error for each in partitions if each.error), None)

    def _wake(self, queue: Queue, shards: Iterable[int]) -> None:
        """Wake the shards' owners. This is only for speed, since they also poll."""
        with suppress(Transient):
            for shard in shards:
                self._home.wake(Partition(queue.name, shard=shard), deadline_seconds=0)
