"""Submits calls to one function, and waits for their results."""

import hashlib
import json
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Generic, NoReturn, TypeVar

from pumphouse.coordination.keys import shown
from pumphouse.errors import BadInput, PumphouseError, Transient
from pumphouse.functions.calls import MAX_DEAD_CALLS, MAX_VALUE_BYTES, Call, Queue, State
from pumphouse.functions.queues import Queues
from pumphouse.polling import attempts

R = TypeVar("R")
MAX_KEY_LENGTH = 500
_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.1


class CallFailed(PumphouseError):
    """The call is a dead letter."""


class Caller:
    """Submits calls to one queue and reads their results, with arguments and results as JSON."""

    def __init__(self, queues: Queues, queue: Queue) -> None:
        self._queues = queues
        self.queue = queue
        self._store = queues.store_of(queue)

    def submit(
        self,
        argument: str,
        key: str | None,
        entity: str | None,
        timeout_seconds: float | None,
        stated: str | None = None,
    ) -> str:
        """Store a call and return its key, waiting while the queue is full.

        `stated` is what must be the same when the key is used again, if not all of the argument.
        """
        key = _checked("key", secrets.token_hex(16) if key is None else key)
        entity = key if entity is None else _checked("entity", entity)
        if len(argument) > MAX_VALUE_BYTES:
            raise BadInput(
                "bad_argument", "The argument is larger than 4 MiB.", "Pass a reference to it."
            )
        digest = _digest(stated or argument, entity)
        call = Call(key, entity, argument, digest, submitted_at=time.time())
        _poll(
            lambda: self._try_submit(call),
            timeout_seconds,
            f"{self.queue.name} is full of pending calls, results or dead letters",
        )
        stored = self.look(key)
        if stored and stored.digest != call.digest:
            raise BadInput(
                "key_reused",
                f"The key {shown(key)} was used for a call with other arguments or another entity.",
                "Use a new key for a new call.",
            )
        return key

    def look(self, key: str) -> Call | None:
        return self._store.look([key])[0]

    def result(self, key: str, timeout_seconds: float | None) -> str:
        def ended() -> Call | None:
            call = self.look(key)
            if call is None:
                cause = (
                    f"There is no call {shown(key)}: it expired, was discarded, or Redis lost it."
                )
                raise PumphouseError("unknown_call", cause, "Submit it again.")
            return call if call.state in ("completed", "dead") else None

        try:
            call = _poll(ended, timeout_seconds, f"Call {shown(key)} has not ended")
        except PumphouseError as error:
            if error.code == "timeout":
                self._raise_timeout(key, error)
            raise
        if call.state == "dead":
            raise CallFailed(
                "call_failed",
                f"Call {shown(key)} is a dead letter. {call.error}\n{call.detail}".strip(),
                f"\nTo run it again: pumphouse dead-letters retry {self.queue.name}",
            )
        return call.result

    def _raise_timeout(self, key: str, error: PumphouseError) -> NoReturn:
        """Raise the timeout again, with the reason that the call has not ended."""
        why = ""
        with suppress(Transient):
            call = self.look(key)
            why = call.error if call else ""
            if not self._queues.is_served(self.queue):
                why = f"No worker has {self.queue.function}. Start one with --import."
        raise PumphouseError("timeout", error.cause, f"It stays submitted. {why}".strip()) from None

    def _try_submit(self, call: Call) -> bool:
        # Redis may have lost the queue, or the workers may have been given another store.
        with suppress(Transient):
            if (current := self._queues.declare(self.queue)) != self.queue:
                self.queue, self._store = current, self._queues.store_of(current)
        stored = self._store.submit([call])
        if stored is None and self._store.counts().failed >= MAX_DEAD_CALLS:
            raise PumphouseError(
                "too_many_dead_letters",
                f"{self.queue.name} has {MAX_DEAD_CALLS:,} dead letters, and takes no more calls.",
                f"Retry or discard them: pumphouse dead-letters list {self.queue.name}",
            )
        return stored is not None


@dataclass(frozen=True)
class Submitted(Generic[R]):
    """A call that is stored, and that runs whether or not anybody waits for it."""

    key: str
    _caller: Caller = field(repr=False)
    _parse: Callable[[str], R] = field(repr=False)

    @property
    def state(self) -> State | None:
        """None once it has expired."""
        call = self._caller.look(self.key)
        return call.state if call else None

    def result(self, timeout_seconds: float | None = None) -> R:
        """Wait for the result and return it. Raises `CallFailed` for a dead letter."""
        return self._parse(self._caller.result(self.key, timeout_seconds))


def _poll(condition: Callable[[], R | None], timeout_seconds: float | None, what: str) -> R:
    for _ in attempts(timeout_seconds, _FIRST_POLL_SECONDS, _MAX_POLL_SECONDS):
        why = ""
        try:
            if value := condition():
                return value
        except Transient as error:
            why = str(error)
    raise PumphouseError("timeout", f"{what} after {timeout_seconds:g} s. {why}".strip())


def _checked(what: str, text: str) -> str:
    if not (isinstance(text, str) and 0 < len(text) <= MAX_KEY_LENGTH and text.isprintable()):
        cause = f"A call's {what} is a string of 1 to {MAX_KEY_LENGTH} printable characters."
        raise BadInput("bad_name", cause, "Use another.")
    return text


def _digest(argument: str, entity: str) -> str:
    """Return a digest that ignores white space and the order of keys. Raises for bad JSON."""

    def refuse(name: str) -> NoReturn:
        raise ValueError(f"{name} is not JSON")

    try:
        argument.encode()
        value = json.loads(argument, parse_float=Decimal, parse_constant=refuse)
        normal = json.dumps([entity, value], sort_keys=True, default=lambda each: {"\0": str(each)})
    except (ValueError, ArithmeticError, RecursionError) as error:
        cause = f"The argument is not valid JSON: {error}."
        raise BadInput("bad_argument", cause, """Write it as in '{"cents": 21}'.""") from None
    return hashlib.sha256(normal.encode()).hexdigest()[:32]
