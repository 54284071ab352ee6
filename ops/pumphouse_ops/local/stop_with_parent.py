"""Runs the command in its arguments, and ends it once nobody holds our standard input open.

A server started through this cannot outlive a parent that is killed.
"""

import subprocess
import sys

from pumphouse_workers.runtime import parent

if __name__ == "__main__":
    # The server inherits what we did, such as the lock on its files.
    server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, close_fds=False)
    parent.when_gone(server.terminate)
    sys.exit(server.wait())
