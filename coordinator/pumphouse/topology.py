"""Which pipeline lives on which group. The home group holds the answer."""

from typing import Any

import redis

from pumphouse import connection
from pumphouse.group import Group
from pumphouse.keys import HOME, KEY_FORMAT, Keys, check_name


class Topology:
    def __init__(self, client: redis.Redis, namespace: str) -> None:
        self._client = client
        self._keys = Keys(check_name("namespace", namespace), HOME)
        self.home = Group(client, self._keys)

    def groups(self) -> dict[str, Group]:
        return {HOME: self.home}

    def locate(
        self, pipeline: str, deadline_seconds: float = connection.DEFAULT_DEADLINE_SECONDS
    ) -> Group:
        """A pipeline's group. A new pipeline belongs to home."""
        name: Any = connection.call(
            lambda: self._client.hget(self._keys.topology, pipeline), deadline_seconds
        )
        return self.groups()[name.decode()] if name else self.home

    def place(self, pipeline: str, group: Group) -> None:
        connection.call(lambda: self._client.set(self._keys.format, KEY_FORMAT, nx=True))
        connection.call(lambda: self._client.hset(self._keys.topology, pipeline, group.name))

    def forget(self, pipeline: str) -> None:
        connection.call(lambda: self._client.hdel(self._keys.topology, pipeline))
