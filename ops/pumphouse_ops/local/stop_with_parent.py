"""Runs the command in its arguments, and stops it once no process holds our standard input open.

The embedded Redis is started through this, so that it cannot outlive a `run` that is killed and
that run's workers. Temporary servers use `watchdog` instead.
"""

import subprocess
import sys

from pumphouse_workers.runtime import parent

if __name__ == "__main__":
    # The server inherits our file descriptors, including the lock on its files.
    server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, close_fds=False)
    parent.when_gone(server.terminate)
    sys.exit(server.wait())
