"""Cleans up a temporary server if this process is killed before it can do so itself."""

import signal
import subprocess
from pathlib import Path

# `read` returns when the pipe closes, which the kernel does however this process ends. The server
# may have been suspended, hence SIGCONT, and it needs a moment to stop writing to its folder.
_SCRIPT = """
read -r line
kill -s "$1" -- "-$2"
kill -s CONT -- "-$2"
sleep 2
rm -rf -- "$3"
"""


class Watchdog:
    """Signals a server's process group and deletes its folder when this process ends.

    It runs beside the server and not as its parent, so that faults can signal the server itself.
    It is a shell because the tests start hundreds, and Python is much slower to start.
    """

    def __init__(self, group_id: int, stop_signal: signal.Signals, folder: Path) -> None:
        arguments = [stop_signal.name.removeprefix("SIG"), str(group_id), str(folder)]
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "pumphouse-watchdog", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            # A signal to this process's whole group must not end the watchdog too.
            start_new_session=True,
        )

    def cancel(self) -> None:
        """End the watchdog, and leave the server and its folder alone."""
        # Leaving the block closes its pipe and waits for it.
        with self._process:
            self._process.kill()
