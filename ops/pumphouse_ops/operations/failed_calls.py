"""The dead letters of a durable function: its failed calls, each identified by the call's key."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from pumphouse.errors import PumphouseError
from pumphouse.functions.calls import QUEUED, Call, CallStore, as_pending
from pumphouse.polling import attempts
from pumphouse_workers.dead_letters.store import DeadLetter


@dataclass(frozen=True)
class FailedCalls:
    """A selection of one function's failed calls, with the interface of `SinkDeadLetters`."""

    name: str
    store: CallStore
    calls: list[Call]
    sink = None

    @property
    def label(self) -> str:
        return f"function {self.name}"

    @property
    def letters(self) -> list[DeadLetter]:
        return [self._letter(call) for call in self.calls]

    def changes(self) -> Iterator[tuple[DeadLetter, str]]:
        """Yield each dead letter with its call's entity and argument as JSON."""
        for call in self.calls:
            argument = call.argument.replace("\n", " ")
            yield (
                self._letter(call),
                f'{{"entity":{json.dumps(call.entity)},"argument":{argument}}}',
            )

    def discard(self) -> None:
        self.store.forget([call.key for call in self.calls])

    def retry(self, timeout_seconds: float) -> list[DeadLetter]:
        """Queue each call again, behind its entity's other calls. Return those that fail again."""
        self.store.revive(list(map(as_pending, self.calls)))
        for _ in attempts(timeout_seconds, 0.1):
            calls = self._current_calls()
            if not any(call.state in QUEUED for call in calls):
                return [self._letter(call) for call in calls if call.state == "dead"]
        cause = f"The calls of {self.name} were submitted again, and have not finished yet."
        raise PumphouseError("timeout", cause, "See `pumphouse status`.")

    def _current_calls(self) -> Sequence[Call]:
        return [call for call in self.store.look([each.key for each in self.calls]) if call]

    def _letter(self, call: Call) -> DeadLetter:
        at = datetime.fromtimestamp(call.not_before, UTC)
        return DeadLetter(call.key, "", "call", "", call.error, at, (), (), detail=call.detail)
