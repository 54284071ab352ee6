"""The child process that imports users' modules, and takes turns from its own rq queue.

Its arguments: the descriptor for its replies, the descriptor where it notes the calls that are
running, its queue, and the modules. With no queue, it only describes the functions.
"""

import gc
import importlib
import json
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from pumphouse.cluster import Cluster
from pumphouse.coordination import jobs
from pumphouse.errors import PumphouseError
from pumphouse.functions.calls import Call
from pumphouse.functions.definition import REGISTERED
from pumphouse_workers.functions.turn import Turn, TurnRunner
from pumphouse_workers.runtime import parent

JOB = "turn"
TURN = TypeAdapter(Turn)


def _main(replies: int, running: int, queue: str, modules: Sequence[str]) -> None:
    def reply(**fields: Any) -> None:
        os.write(replies, json.dumps(fields).encode() + b"\n")

    def note_running(calls: Sequence[Call]) -> None:
        os.pwrite(running, json.dumps([call.key for call in calls]).encode() + b"\n", 0)

    def take_turn(argument: Any) -> None:
        reply(began=True)
        turn = TURN.validate_python(argument)
        try:
            TurnRunner(
                turn, REGISTERED[turn.queue.function], store_of(turn.queue), note_running
            ).run()
        except PumphouseError as error:
            reply(error=[error.code, error.cause, error.remedy])
        except Exception as error:
            reply(error=["unexpected_error", f"An unexpected {type(error).__name__} ended a turn."])
        else:
            reply(done=True)

    parent.when_gone(lambda: os.killpg(0, signal.SIGKILL))
    # Pumps come first on a busy machine.
    os.nice(2)
    cluster = Cluster.from_environment() if queue else None
    if cluster:
        # Before a user's module can import rq, which reads its key prefix once.
        jobs.load_rq(cluster.topology.home)
    try:
        for module in modules:
            importlib.import_module(module)
        for each in REGISTERED.values():
            _ = each.arguments, each.results
    except Exception as error:
        if not isinstance(error, PumphouseError | ModuleNotFoundError):
            traceback.print_exc()
        reply(error=["bad_import", f"{', '.join(modules)} cannot be imported: {error}"])
        return
    reply(functions={name: each.settings.model_dump() for name, each in REGISTERED.items()})
    if cluster:
        # What is imported lives for good, so the collector need not scan it after each batch.
        gc.freeze()
        store_of = cache(cluster.queues.store_of)
        jobs.work(cluster.topology.home, queue, {JOB: take_turn}, queue=queue)


if __name__ == "__main__":
    try:
        _main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4:])
    except PumphouseError as failure:
        sys.exit(f"A function's process has stopped. {failure}")
