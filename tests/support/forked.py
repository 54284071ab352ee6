"""Real processes, forked from one that has the product imported already.

The tests start thousands, and would otherwise spend half of their time on imports.
"""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import wait

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pumphouse_ops.cli",
        *(f"pumphouse_workers.sources.{each}" for each in ("postgres", "mysql", "mongodb")),
        *(f"pumphouse_workers.sinks.{each}" for each in ("postgres", "clickhouse", "webhook")),
    ]
)
# A start also polls the other processes, and only one thread can read an exit status.
_POLLING = threading.Lock()


def _die_with_parent():
    """Kill this process once the pytest that started it has gone."""
    # Signals are for the threads of the program under test.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    multiprocessing.parent_process().join()
    os.kill(os.getpid(), signal.SIGKILL)


def _run(module, arguments, environment, paths):
    threading.Thread(target=_die_with_parent, daemon=True).start()
    for number, (path, mode) in enumerate(zip(paths, ("r", "a", "a"), strict=True)):
        with path.open(mode) as file:
            os.dup2(file.fileno(), number)
    sys.stdin = os.fdopen(0, closefd=False)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


class Forked:
    """Runs `python -m MODULE` with an interface like `Popen`'s, and files for its streams."""

    def __init__(self, module, arguments, environment, stdin, stdout, stderr):
        what = (module, list(map(str, arguments)), environment, (stdin, stdout, stderr))
        self._process = _CONTEXT.Process(target=_run, args=what)
        with _POLLING:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _POLLING:
            return self._process.exitcode

    def wait(self, timeout=None):
        assert wait([self._process.sentinel], timeout), "it has not ended"
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
