"""Runs the Lua scripts in lua/. Each takes one JSON object and returns one."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

import redis
from redis.exceptions import NoScriptError

from pumphouse.coordination import connection
from pumphouse.coordination.keys import Keys
from pumphouse.errors import Frozen, Moved, Refused

Reply = dict[str, Any]


@cache
def _load(name: str) -> tuple[str, str]:
    """Return a script's digest and text, with _shared.lua inserted after its first line."""
    folder = files(__package__) / "lua"
    shebang, _, body = (folder / f"{name}.lua").read_text("utf-8").partition("\n")
    text = "\n".join((shebang, (folder / "_shared.lua").read_text("utf-8"), body))
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest(), text


def refusal(reply: Reply) -> Refused | None:
    """Return the error for a reply that refuses a session, or None for any other reply."""
    if "moved" in reply:
        return Moved(reply["moved"])
    if "frozen" in reply:
        return Frozen(reply["frozen"])
    return None


class Scripts:
    """Runs the Lua scripts on one group's Redis. Any thread may call it."""

    def __init__(self, keys: Keys, connect: Callable[[], redis.Redis]) -> None:
        self.keys = keys
        self._connect = connect

    @cached_property
    def client(self) -> redis.Redis:
        """The client, made at first use so that one group's missing secret stops no other."""
        return self._connect()

    def resolve_again(self) -> None:
        """Drop the client, so that the next call picks up a rotated password."""
        vars(self).pop("client", None)

    def run(
        self,
        name: str,
        arguments: dict[str, Any],
        payload: bytes = b"",
        deadline_seconds: float = connection.DEFAULT_DEADLINE_SECONDS,
    ) -> Reply:
        """Run a script and return its JSON reply, retrying until the deadline if Redis is away."""
        reply: Reply = json.loads(self.run_raw(name, arguments, payload, deadline_seconds))
        return reply

    def run_raw(
        self,
        name: str,
        arguments: dict[str, Any],
        payload: bytes = b"",
        deadline_seconds: float = connection.DEFAULT_DEADLINE_SECONDS,
    ) -> Any:
        """Run a script, and return its reply undecoded."""
        digest, text = _load(name)
        command = self._command(arguments)

        def attempt() -> Any:
            try:
                return self.client.evalsha(digest, *command, payload)
            except NoScriptError:
                return self.client.eval(text, *command, payload)

        return connection.call(attempt, deadline_seconds)

    def run_each(self, name: str, calls: Sequence[dict[str, Any]]) -> list[Reply]:
        """Run one script many times in one round trip, with no retry."""
        digest, text = _load(name)
        with self.client.pipeline(transaction=False) as pipeline:
            pipeline.script_load(text)
            for arguments in calls:
                pipeline.evalsha(digest, *self._command(arguments))
            replies = connection.call(pipeline.execute, deadline_seconds=0)
        return [json.loads(reply) for reply in replies[1:]]

    def _command(self, arguments: dict[str, Any]) -> tuple[int, str, str, str]:
        given = {name: value for name, value in arguments.items() if value is not None}
        base = self.keys.pipeline(given["pipeline"]) if "pipeline" in given else self.keys.prefix
        return 1, base, self.keys.prefix, json.dumps(given)
