"""The pump of one shard: it has a child process take a turn whenever a call may run."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from pumphouse.errors import Transient
from pumphouse.functions.calls import Call, CallStore, Queue, time_mark
from pumphouse.monitoring.status import OwnerStatus
from pumphouse.session import Session
from pumphouse_workers.functions import policy
from pumphouse_workers.functions.pool import ChildDied, Pool
from pumphouse_workers.functions.turn import Turn, ready_calls
from pumphouse_workers.runtime.runner_control import RunnerControl, log_of

#: A submission wakes it sooner.
_LOOK_SECONDS = 2.0


class _Stopped(Exception):
    pass


class ShardPump:
    """Runs one shard's calls, on its `PartitionRunner`'s thread.

    It fences the `CallStore`, watches it for calls that may run, and has the `Pool` run them. The
    child process records outcomes itself. This records only a crash or a timeout.
    """

    def __init__(
        self, session: Session, queue: Queue, store: CallStore, pool: Pool, control: RunnerControl
    ) -> None:
        self._session = session
        self._turn = Turn(queue, session.partition.shard or 0, session.token)
        self._store = store
        self._pool = pool
        self._control = control
        if queue.function not in pool.functions:
            raise Transient("function_missing", f"This worker lacks {queue.function}.")
        self._settings = pool.functions[queue.function]
        self._dead_letters = 0
        self._release_at = 0.0

    def run(self) -> None:
        """Pump until told to stop, and until the call that is running has ended."""
        woken, control = threading.Event(), self._control
        control.interrupt, control.grace_seconds = woken.set, self._settings.timeout_seconds
        self._store.fence(self._turn.shard, self._turn.token)
        while not control.stopping:
            woken.clear()
            ready, pending = ready_calls(self._store, self._turn.shard, limit=1)
            self._release_expired()
            self._report(pending)
            if ready:
                with suppress(_Stopped):
                    self._take_turn()
                continue
            now = time.time()
            due = [each.not_before - now for each in pending if each.not_before > now]
            with control.waiting_for_work():
                woken.wait(min([_LOOK_SECONDS, *due]))

    def _take_turn(self) -> None:
        # An owner that has been replaced would run calls whose results it cannot record.
        self._session.renew()
        try:
            self._pool.run(self._turn, self._beat_or_stop, self._beat)
        except ChildDied as death:
            name = self._turn.queue.function
            if not death.keys:
                cause = f"The process for {name} ended, or did not get its job."
                raise Transient("runner_lost", cause) from None
            cause = f"{name} crashed its process ({death.how})."
            if death.timed_out:
                cause = (
                    f"{name} was stopped at its timeout of {self._settings.timeout_seconds:g} s."
                )
            log_of(self._session).warning("%s", cause)
            if group := [each for each in self._store.look(death.keys) if each]:
                outcomes = policy.failed(
                    group, cause, "", self._turn.queue, self._settings, time.time()
                )
                self._store.record(self._turn.shard, self._turn.token, outcomes)

    def _beat(self) -> None:
        self._session.check_open()
        self._control.beat()

    def _beat_or_stop(self) -> None:
        self._beat()
        if self._control.stopping:
            raise _Stopped

    def _release_expired(self) -> None:
        """Delete expired results and count dead letters. The first shard does this for all.

        A function sink does it for its own calls.
        """
        turn = self._turn
        if (
            turn.shard == 0
            and not turn.queue.belongs_to_sink
            and time.monotonic() >= self._release_at
        ):
            self._release_at = time.monotonic() + _LOOK_SECONDS / 2
            self._store.release(time_mark(time.time()))
            self._dead_letters = self._store.counts().failed

    def _report(self, pending: Sequence[Call]) -> None:
        head = pending[0] if pending else None
        error = head.error if head and head.error else None
        status = OwnerStatus(
            "retrying" if error else "running",
            error,
            error and "call_failed",
            lag_seconds=max(0, time.time() - head.submitted_at) if head else 0,
            dead_letters=self._dead_letters,
        )
        self._control.report(self._session, status)
