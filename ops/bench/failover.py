"""Measure the longest stall of a sink, for each way that a partition changes owner."""

from contextlib import ExitStack
from random import Random

from pumphouse_ops.chaos import faults, runner
from pumphouse_ops.chaos.chaos_cluster import ChaosCluster
from pumphouse_ops.chaos.kinds import KINDS, Kind
from pumphouse_ops.chaos.report import Report
from pumphouse_ops.chaos.workload import Transfers

_FROM_CHAOS = ("handoff", "sigkill", "sigstop", "cut_redis_link", "cut_database_link")


def _sigterm(chaos: ChaosCluster, random: Random) -> faults.Outcome:
    partition, owner = faults.choose_victim(chaos, random)
    chaos.end_worker(owner, gently=True)
    chaos.await_takeover(partition)
    return owner, True


def run(trials: int) -> None:
    kinds = {"sigterm": Kind(_sigterm)} | {name: KINDS[name] for name in _FROM_CHAOS}
    for name in kinds:
        with ExitStack() as stack:
            report = Report.of(
                runner.run(stack, kinds, [name] * trials, seed=0, workload=Transfers)
            )
        stalls = report.stalls[name]
        print(
            f"{name:<18} median {stalls.median_seconds:.2f} s,",
            f"longest {stalls.longest_seconds:.2f} s, {stalls.bit} of {trials} took effect,",
            report.outcome,
            report.violations or "",
        )
