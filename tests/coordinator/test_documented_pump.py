import os
import re
import subprocess
import sys

from pumphouse_ops.local.servers import Redis
from tests.support.rig import ROOT


def test_the_pump_in_the_docs_is_short_and_is_taken_over():
    program, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S)
    assert len(program.splitlines()) <= 20
    with Redis() as redis:

        def start():
            environment = os.environ | {"PUMPHOUSE_REDIS_URL": redis.url}
            command = [sys.executable, "-c", program]
            return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)

        with start() as first:
            said = [first.stdout.readline()]
            with start() as second:
                first.kill()
                said.append(second.stdout.readline())
                second.kill()
    assert said == ["tick at epoch 1\n", "tick at epoch 2\n"]
