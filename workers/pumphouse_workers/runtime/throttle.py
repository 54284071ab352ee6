"""Lets only a few pumps of a process work on a backlog at once, first come first served.

Dozens of busy threads would starve each other of the GIL, and the one that renews leases too.
"""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from pumphouse_workers.runtime.runner_control import RunnerControl

_AT_ONCE = 3
#: A longer turn stops counting, so a pump that hangs on its database holds nobody up.
_TURN_SECONDS = 0.5
_LOOK_SECONDS = 0.1
_IDLE_SHARE = 0.1

_lock = threading.Lock()
_began: dict[threading.Event, float] = {}
#: When the process's use of the CPU was last looked at, and what it was.
_cpu = [0.0, 0.0]
_queue: deque[threading.Event] = deque()


@contextmanager
def turn(control: RunnerControl, needed: bool) -> Iterator[None]:
    """Wait for a turn to work on a backlog, if `needed`. A pump that keeps up needs none."""
    if not needed:
        yield
        return
    mine = threading.Event()
    _queue.append(mine)
    try:
        _admit()
        while not mine.wait(_LOOK_SECONDS):
            control.beat()
            control.touch()
            _admit()
        control.touch()
        yield
    finally:
        with _lock:
            del _began[mine]
        _admit()


def _admit() -> None:
    with _lock:
        now = time.monotonic()
        free = _AT_ONCE - sum(now - began < _TURN_SECONDS for began in _began.values())
        looked_at, used = _cpu
        if now - looked_at >= _LOOK_SECONDS:
            _cpu[:] = now, time.process_time()
            if _cpu[1] - used < _IDLE_SHARE * (now - looked_at):
                # The CPU is idle, so the admitted pumps are only waiting for their databases.
                free = max(free, _AT_ONCE)
        for _ in range(min(free, len(_queue))):
            admitted = _queue.popleft()
            _began[admitted] = now
            admitted.set()
