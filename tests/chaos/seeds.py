"""Distributes every fault, source and kind of sink among the seeds of the many-seed test."""

from random import Random

from pumphouse_ops.chaos import sinks, sources
from pumphouse_ops.chaos.kinds import KINDS

SEEDS = range(50)
FAULTS_PER_SEED = 4
#: ClickHouse and the function cost twice what the others do, so they have fewer turns.
_SINKS = (*sinks.KINDS, "webhook", "redis", "kafka", "webhook")


def plan(seed):
    """Return a seed's source, its faults, and the sink that it runs besides PostgreSQL."""
    turn, source = divmod(seed, len(sources.KINDS))
    cycle, start = divmod(turn * FAULTS_PER_SEED, len(KINDS))
    faults = Random(f"{source} {cycle}").sample(list(KINDS), len(KINDS)) * 2
    sink = _SINKS[seed % len(_SINKS)]
    return list(sources.KINDS)[source], faults[start : start + FAULTS_PER_SEED], sink
