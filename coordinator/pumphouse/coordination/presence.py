"""A process's presence: a subscription that Redis drops the moment the process dies."""

import secrets
from typing import Any

from pumphouse.coordination import connection
from pumphouse.coordination.scripts import Scripts

# So that a flood of them cannot hold a renewal up.
_MAX_MESSAGES = 1000
DEFAULT_LEASE_SECONDS = 3.0


class Presence:
    """The same connection carries wake-up calls, so call `wait` regularly."""

    def __init__(self, scripts: Scripts) -> None:
        self.channel = scripts.keys.presence_channel(secrets.token_hex(8))
        self._scripts = scripts
        self._subscription: Any = None

    def __repr__(self) -> str:
        return "<Presence>"

    def __enter__(self) -> "Presence":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def subscribe(self) -> None:
        """Always on a new connection, since Redis may no longer see the old one."""
        self.close()
        self._subscription = self._scripts.client.pubsub()

        def attempt() -> None:
            self._subscription.subscribe(self.channel, self._scripts.keys.wake_channel)
            self._subscription.get_message(timeout=connection.DEFAULT_DEADLINE_SECONDS)

        connection.call(attempt, deadline_seconds=0)

    def wait(self, timeout_seconds: float) -> set[str]:
        """Waits for news: the names of pipelines, and "" if ownership may have changed."""

        def drain() -> set[str]:
            news, timeout = set(), timeout_seconds
            for _ in range(_MAX_MESSAGES):
                if not (message := self._subscription.get_message(timeout=timeout)):
                    break
                timeout = 0
                if message["type"] == "message":
                    news.add(message["data"].decode())
            return news

        return connection.call(drain, deadline_seconds=0)

    def close(self) -> None:
        if self._subscription is not None:
            self._subscription.close()
