"""Faults in which one sink stays down or slow until it is detached, with other faults meanwhile."""

from collections.abc import Callable
from random import Random

from pumphouse.coordination.keys import HOME
from pumphouse_ops.chaos import faults
from pumphouse_ops.chaos.chaos_cluster import FAR, SINKS, ChaosCluster
from pumphouse_ops.chaos.faults import Outcome, await_status
from pumphouse_ops.local.proxy import Proxy

#: At one outbox for each slow commit, this backlog would take longer than `HELD_UP_SECONDS`.
_BACKLOG_MIB = 12
_SLOW_COMMIT_SECONDS = 4


def sink_down(chaos: ChaosCluster, random: Random) -> Outcome:
    """Make one sink unreachable for every worker, and later let it catch up."""
    sink = random.choice(
        [*SINKS, *(name for name, other in chaos.other_sinks.items() if other.port)]
    )
    how, break_link = random.choice([("refuses", Proxy.refuse), ("is silent", Proxy.cut)])
    # Slow commits make the catch-up last long enough for a fault to fall into it.
    with chaos.slow_sinks([sink] if sink in SINKS else [], _SLOW_COMMIT_SECONDS):
        with chaos.unreachable(sink, break_link):
            was_detached = _fall_behind(chaos, sink)
            while_down = _inject_another(chaos, sink, random)
        while_catching_up = _disturb_catch_up(chaos, sink, random)
    chaos.record_leftovers("sink_down")
    return f"{sink} {how}; while down, {while_down}; {while_catching_up}", was_detached


def sink_slow(chaos: ChaosCluster, random: Random) -> Outcome:
    """Make each commit of one PostgreSQL sink slow, so that it needs a capture of its own."""
    sink = random.choice(SINKS)
    with chaos.slow_sinks([sink], _SLOW_COMMIT_SECONDS):
        was_detached = _fall_behind(chaos, sink)
        while_catching_up = _disturb_catch_up(chaos, sink, random)
    chaos.record_leftovers("sink_slow")
    return f"{sink}; {while_catching_up}", was_detached


def _fall_behind(chaos: ChaosCluster, sink: str) -> bool:
    """Write far more than the outbox holds, and return whether the sink was detached."""
    with chaos.outage(sink):
        chaos.workload.write_backlog(_BACKLOG_MIB)
    return any(each.detached for each in chaos.partitions() if each.sink == sink)


def _disturb_catch_up(chaos: ChaosCluster, sink: str, random: Random) -> str:
    await_status(chaos, lambda sample: sink in sample.catching_up or sink not in sample.detached)
    is_catching_up = sink in chaos.status.samples[-1].catching_up
    moment = "while it catches up" if is_catching_up else "afterwards"
    return f"{moment}, {_inject_another(chaos, sink, random)}"


def _inject_another(chaos: ChaosCluster, sink: str, random: Random) -> str:
    """Inject one of `_OTHER_FAULTS`, and give the healthy sinks time to go on. Return its name."""
    inject, group = random.choice(_OTHER_FAULTS)
    if group and group != chaos.group:
        chaos.move_to(group)
    inject(chaos, random)
    chaos.replace_dead_workers()
    with chaos.outage(sink):
        chaos.workload.write_backlog(2)
    return inject.__name__


def kill_every_capture(chaos: ChaosCluster, _: Random) -> Outcome:
    """Kill the owners of the main capture and of each detached sink's own."""
    partitions = chaos.partitions()
    owners = {each.owner for each in partitions if not each.sink}
    owners |= {each.detached.worker for each in partitions if each.detached}
    names = sorted(chaos.links.keys() & owners)
    for name in names:
        chaos.end_worker(name)
    return " and ".join(names), bool(names)


#: Each with the Redis group that the pipeline must be on, if that matters.
_OTHER_FAULTS: list[tuple[Callable[[ChaosCluster, Random], Outcome], str | None]] = [
    (kill_every_capture, None),
    (faults.sigkill, None),
    (faults.sigstop, None),
    (faults.flushall, None),
    (faults.redis_rollback, HOME),
    (faults.sentinel_failover, FAR),
    (faults.source_restart, None),
]
