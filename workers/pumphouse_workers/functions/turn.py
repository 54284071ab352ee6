"""One turn at a shard: runs its calls for a short while, and records each outcome."""

import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pumphouse.fencing import Token
from pumphouse.functions import encoding
from pumphouse.functions.calls import MAX_PENDING_CALLS, MAX_VALUE_BYTES, Call, CallStore, Queue
from pumphouse.functions.definition import (
    CURRENT,
    CurrentCall,
    Function,
    describe_invalid,
    resolve_result,
)
from pumphouse_workers.functions import policy

_TURN_SECONDS = 0.25
_LOOK_AHEAD = 200
_MAX_DETAIL_LENGTH = 4000


@dataclass(frozen=True)
class Turn:
    """The job that a child process is given: a shard, and the token to record outcomes with."""

    queue: Queue
    shard: int
    token: Token


def ready_calls(
    store: CallStore, shard: int, limit: int = _LOOK_AHEAD
) -> tuple[list[Call], list[Call]]:
    """Return the calls that may run now, and all the pending calls that were read."""
    pending = store.pending(shard, limit)
    ready = policy.runnable(pending, time.time())
    if not ready and len(pending) == limit:
        pending = store.pending(shard, MAX_PENDING_CALLS)
        ready = policy.runnable(pending, time.time())
    return ready, pending


class TurnRunner:
    """Runs one turn in a child process, and records each outcome in the `CallStore`."""

    def __init__(
        self,
        turn: Turn,
        function: Function[Any, Any],
        store: CallStore,
        note_running: Callable[[Sequence[Call]], None],
    ) -> None:
        self._turn = turn
        self._function = function
        self._settings = function.settings
        self._store = store
        self._note_running = note_running

    def run(self) -> None:
        ends_at = time.monotonic() + _TURN_SECONDS
        limit = max(2 * (self._settings.batch_size or 1), _LOOK_AHEAD)
        ready: list[Call] = []
        while ready := ready or ready_calls(self._store, self._turn.shard, limit)[0]:
            group = policy.next_group(ready, self._settings, bool(self._function.callback))
            outcomes = (
                self._run_callback(group[0])
                if group[0].state == "stored"
                else self._run_function(group)
            )
            self._store.record(self._turn.shard, self._turn.token, outcomes)
            # Any that is still queued stays ahead of those that came after it.
            left = [each for each in outcomes if each.state not in ("completed", "dead")]
            ready = ready[len(group) :] if len(outcomes) == len(group) else []
            if left and ready:
                ready = policy.runnable(left + ready, time.time())
            if time.monotonic() > ends_at:
                return

    def _run_function(self, group: Sequence[Call]) -> list[Call]:
        function, arguments = self._function, []
        try:
            with self._running(group):
                for call in group:
                    try:
                        arguments.append(function.arguments.validate_json(call.argument))
                    except ValueError as error:
                        # No retry could fix it.
                        cause = f"{function.name} does not take this argument."
                        refused = call._replace(error=cause, detail=describe_invalid(error))
                        if not arguments:
                            return [policy.given_up(refused, self._turn.queue, time.time())]
                        break
                group = group[: len(arguments)]
                values = function.run(arguments)
                if values:
                    results = list(map(self._encoded, values))
                else:
                    results = [self._encoded(None)] * len(group)
        except BaseException as error:
            return self._failed(group, function.name, error)
        if function.callback:
            return list(map(policy.stored, group, results))
        now = time.time()
        return [
            policy.completed(call, results[at], self._settings, now)
            for at, call in enumerate(group)
        ]

    def _run_callback(self, call: Call) -> list[Call]:
        function = self._function
        try:
            with self._running([call]):
                if function.callback:
                    argument = function.arguments.validate_json(call.argument)
                    resolve_result(
                        function.callback(argument, function.results.validate_json(call.result))
                    )
        except BaseException as error:
            return self._failed([call], f"The callback of {function.name}", error)
        return [policy.completed(call, call.result, self._settings, time.time())]

    def _encoded(self, result: Any) -> str:
        adapter = self._function.results
        text = encoding.as_json(adapter, adapter.validate_python(result))
        if len(text) > MAX_VALUE_BYTES:
            raise ValueError("the result is larger than 4 MiB")
        return text

    def _failed(self, group: Sequence[Call], who: str, error: BaseException) -> list[Call]:
        last = traceback.extract_tb(error.__traceback__)[-1]
        cause = f"{who} raised {type(error).__name__} at {Path(last.filename).name}:{last.lineno}."
        # Without this module's own frame.
        frames = error.__traceback__ and error.__traceback__.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames))
        detail = trace[-_MAX_DETAIL_LENGTH:].encode(errors="replace").decode()
        return policy.failed(group, cause, detail, self._turn.queue, self._settings, time.time())

    @contextmanager
    def _running(self, group: Sequence[Call]) -> Iterator[None]:
        """Note the running calls, and set an alarm for the timeout.

        The kernel then ends this process, whatever the function is stuck in.
        """
        CURRENT.set(CurrentCall(group[0].key, group[0].entity, group[0].failures + 1))
        self._note_running(group)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, self._settings.timeout_seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            self._note_running(())
