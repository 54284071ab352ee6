"""A real worker with the fault that TROUBLE names. The product has no such switch."""

import ctypes
import os
import subprocess
from pathlib import Path

from pumphouse_ops.cli import main
from pumphouse_workers.sinks.postgres.sink import PostgresSink

FLAG = Path(os.environ.get("TROUBLE_FLAG", ""))


def before(owner, name, action):
    original = getattr(owner, name)

    def wrapped(*arguments, **keywords):
        action()
        return original(*arguments, **keywords)

    setattr(owner, name, wrapped)


def hold_the_interpreter():
    """Hold the GIL so that no other thread runs, as copying one huge row does."""
    if FLAG.exists():
        ctypes.PyDLL(None).usleep(1_500_000)


def fail_once():
    if FLAG.exists():
        FLAG.unlink()
        raise BlockingIOError


if __name__ == "__main__":
    before(
        *{
            "slow write": (PostgresSink, "write", hold_the_interpreter),
            "failing write": (PostgresSink, "write", fail_once),
            "failing fork": (subprocess, "Popen", fail_once),
        }[os.environ["TROUBLE"]]
    )
    main()
