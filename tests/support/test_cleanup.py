"""A test run that is killed leaves no server, worker or folder behind."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.rig import ROOT, eventually

TEST_RUN = """
import json, signal, sys
from pathlib import Path
from pumphouse_ops.local.servers import Postgres, Redis
from tests.support.rig import Rig

with Redis() as redis, Postgres() as postgres:
    rig = Rig(Path(sys.argv[1]), redis, postgres, postgres)
    rig.start_workers()
    redis.restart()
    postgres.send(signal.SIGSTOP)
    print(json.dumps([str(redis.folder), str(postgres.folder)]), flush=True)
    sys.stdin.read()
"""


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_servers_and_workers_end_when_their_test_run_is_killed(tmp_path):
    command = [sys.executable, "-c", TEST_RUN, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, **pipes) as run:
        folders = [Path(folder) for folder in json.loads(run.stdout.readline())]
        descendants = psutil.Process(run.pid).children(recursive=True)
        assert descendants and all(folder.exists() for folder in folders)
        os.kill(run.pid, signal.SIGKILL)

    eventually(lambda: not any(map(is_alive, descendants)))
    assert not any(folder.exists() for folder in folders)
