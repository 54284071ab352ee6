"""Runs workers as child processes, and restarts any that dies."""

import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from pumphouse.errors import BadInput

log = logging.getLogger(__name__)

_RESTART_SECONDS = 1.0
_STOP_SECONDS = 15
# More than one, since a dead worker may keep its name for a lease period.
_MAX_FAILED_STARTS = 4


def start_worker(
    worker_id: str,
    environment: Mapping[str, str],
    options: Sequence[str] = (),
    output: int | None = None,
    pass_fds: Sequence[int] = (),
) -> "subprocess.Popen[bytes]":
    """Start a worker process. Pass secrets in `environment`, where `ps` does not show them.

    The worker exits when its standard input closes, so it cannot outlive this process.
    """
    command = [sys.executable, "-m", "pumphouse_ops", "worker", "--id", worker_id, "--supervised"]
    return subprocess.Popen(
        [*command, *options],
        env=os.environ | environment,
        stdin=subprocess.PIPE,
        stdout=output,
        stderr=output,
        start_new_session=True,
        pass_fds=pass_fds,
    )


def stop_workers(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    """Ask each worker to stop, and kill any that does not stop in time."""
    for process in processes:
        process.terminate()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_SECONDS)
        # Leaving the block closes its pipe and waits for it.
        with process:
            process.kill()


def supervise(
    worker_ids: Sequence[str],
    environment: Mapping[str, str],
    options: Sequence[str],
    stop: threading.Event,
    pass_fds: Sequence[int] = (),
) -> None:
    """Keep the workers running until `stop` is set. Raise if one repeatedly fails to start."""
    start = partial(start_worker, environment=environment, options=options, pass_fds=pass_fds)
    workers = {name: start(name) for name in worker_ids}
    failed_starts = dict.fromkeys(worker_ids, 0)
    try:
        while not stop.is_set():
            time.sleep(0.1)
            for name, process in workers.items():
                if process.poll() is None or stop.wait(_RESTART_SECONDS):
                    continue
                stop_workers([process])
                failed_starts[name] = failed_starts[name] + 1 if process.returncode == 2 else 0
                if failed_starts[name] == _MAX_FAILED_STARTS:
                    raise BadInput("worker_failed", f"Worker {name} cannot start: see above.")
                log.warning(
                    "Worker %s exited with status %s, and is being restarted",
                    name,
                    process.returncode,
                )
                workers[name] = start(name)
    finally:
        stop_workers(list(workers.values()))
