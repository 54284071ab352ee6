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
    """A script's digest and text, with the shared functions put in after its first line."""
    folder = files(__package__) / "lua"
    shebang, _, body = (folder / f"{name}.lua").read_text("utf-8").partition("\n")
    text = "\n".join((shebang, (folder / "_shared.lua").read_text("utf-8"), body))
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest(), text


def refusal(reply: Reply) -> Refused | None:
    if "moved" in reply:
        return Moved(reply["moved"])
    if "frozen" in reply:
        return Frozen(reply["frozen"])
    return None


class Scripts:
    """The scripts, bound for life to one group's Redis."""

    def __init__(self, keys: Keys, connect: Callable[[], redis.Redis]) -> None:
        self.keys = keys
        self._connect = connect

    @cached_property
    def client(self) -> redis.Redis:
        """Made at first use, so that one group's missing secret does not concern the others."""
        return self._connect()

    def resolve_again(self) -> None:
        """For when the password in the group's URL may have been rotated."""
        vars(self).pop("client", None)

    def run(
        self,
        name: str,
        arguments: dict[str, Any],
        payload: bytes = b"",
        deadline_seconds: float = connection.DEFAULT_DEADLINE_SECONDS,
    ) -> Reply:
        reply: Reply = json.loads(self.run_raw(name, arguments, payload, deadline_seconds))
        return reply

    def run_raw(
        self,
        name: str,
        arguments: dict[str, Any],
        payload: bytes = b"",
        deadline_seconds: float = connection.DEFAULT_DEADLINE_SECONDS,
    ) -> Any:
        """For a script that does not answer in JSON."""
        digest, text = _load(name)
        command = self._command(arguments)

        def attempt() -> Any:
            try:
                return self.client.evalsha(digest, *command, payload)
            except NoScriptError:
                return self.client.eval(text, *command, payload)

        return connection.call(attempt, deadline_seconds)

    def run_each(self, name: str, calls: Sequence[dict[str, Any]]) -> list[Reply]:
        """Many calls of one script in one round trip, with no retry."""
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
