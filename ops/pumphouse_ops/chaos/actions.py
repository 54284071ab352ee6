"""Faults that are an operator's own actions, each done while a sink has a backlog."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from random import Random

from pumphouse.errors import PumphouseError, Transient
from pumphouse.specs import PipelineSpec
from pumphouse_ops.chaos.chaos_cluster import PIPELINE, RECOVERY_SECONDS, SINKS, Arena
from pumphouse_ops.chaos.faults import Outcome, await_standstill_shown
from pumphouse_ops.chaos.history import RULED_COLUMN, Hold
from pumphouse_ops.local.local_cluster import within

_SLOW_SINK, _OTHER_SINK = SINKS
_RULED_TABLE, _, _RULED_NAME = RULED_COLUMN.partition(".")


@contextmanager
def _backlog(arena: Arena, mib: int = 2) -> Iterator[int]:
    """Slows one sink, and writes more than the outbox holds. Gives the last transaction."""
    with arena.slow_sinks([_SLOW_SINK], 2):
        arena.workload.write_backlog(mib)
        yield arena.workload.number


def _is_behind(arena: Arena, number: int) -> bool:
    return arena.observers[_SLOW_SINK].last_transfer() < number


def _apply_and_undo(arena: Arena, spec: PipelineSpec) -> bool:
    """Lets some of a backlog through under `spec`. True if the rest was there at the undoing."""
    slow = arena.observers[_SLOW_SINK]
    with _backlog(arena, mib=6) as last:
        arena.apply(spec)
        reached = slow.last_transfer()
        within(RECOVERY_SECONDS, lambda: slow.last_transfer() > reached, 0.3)
        arena.apply(arena.spec())
        return _is_behind(arena, last)


def apply_table(arena: Arena, random: Random) -> Outcome:
    table = random.choice([each for each in ("documents", "tags") if each in arena.source.tables])
    arena.expect_copy([table])
    return f"without {table}, and back", _apply_and_undo(arena, arena.spec(without=table))


def apply_sink(arena: Arena, random: Random) -> Outcome:
    sink = random.choice([each for each in arena.sinks if each != _SLOW_SINK])
    arena.expect_copy(sinks=[sink])
    return f"without {sink}, and back", _apply_and_undo(arena, arena.spec(without=sink))


def _choose_rule(arena: Arena, random: Random) -> str:
    rule = random.choice(["exclude", "exclude", "mask"])
    arena.expect_copy([_RULED_TABLE], [_OTHER_SINK] if rule == "mask" else [])
    return rule


def apply_rule(arena: Arena, random: Random) -> Outcome:
    rule = _choose_rule(arena, random)
    return f"{rule} {RULED_COLUMN}, and back", _apply_and_undo(arena, arena.spec(rule=rule))


def rule_flushall(arena: Arena, random: Random) -> Outcome:
    """Redis is emptied under a column rule that the workers' own file does not have."""
    rule = _choose_rule(arena, random)
    arena.apply(arena.spec(rule=rule))
    began, allowed = time.time(), arena.workload.number
    if _flushall(arena):
        arena.workload.write()
        with suppress(PumphouseError):
            arena.wait(10)
    rows = arena.observers[_OTHER_SINK].rows(_RULED_TABLE)
    reached = max((int(row.get(_RULED_NAME) or 0) for row in rows), default=0)
    arena.holds.append(Hold("column_rule", _OTHER_SINK, began, time.time(), allowed, reached))
    arena.apply(arena.spec())
    return f"{rule} {RULED_COLUMN}", True


def _flushall(arena: Arena) -> bool:
    """True if a worker then brought the pipeline back."""

    def is_back() -> bool:
        with suppress(Transient):
            return arena.admin.find(PIPELINE) is not None
        return False

    arena.stand.redis.command("FLUSHALL")
    return within(10, is_back, 0.1)


@contextmanager
def _paused(arena: Arena, only: str | None) -> Iterator[None]:
    """Pauses one sink or all in mid-backlog, and records what arrives before the `resume`."""
    with _backlog(arena):
        arena.operator.pause(PIPELINE, only)
    began = time.time()
    had = {sink: arena.observers[sink].last_transfer() for sink in SINKS if only in (None, sink)}
    yield
    for sink, allowed in had.items():
        reached = arena.observers[sink].last_transfer()
        arena.holds.append(Hold("pause", sink, began, time.time(), allowed, reached))
    arena.operator.resume(PIPELINE, only)


def pause(arena: Arena, _: Random) -> Outcome:
    """The paused sink fills the outbox, so the other stands still too."""
    with _paused(arena, _SLOW_SINK):
        arena.workload.write_backlog(2)
        await_standstill_shown(arena, _OTHER_SINK)
    return f"of sink {_SLOW_SINK}", True


def pause_flushall(arena: Arena, random: Random) -> Outcome:
    only = random.choice([None, _SLOW_SINK])
    with _paused(arena, only):
        if not _flushall(arena) or random.random() < 0.5:
            arena.apply(arena.spec())
        # Time for a delivery that has forgotten the pause to show it.
        with suppress(PumphouseError):
            arena.wait(4)
    return f"of sink {only}" if only else "of the pipeline", True


def backfill(arena: Arena, random: Random) -> Outcome:
    sink, reset = random.choice([None, random.choice(arena.sinks)]), random.random() < 0.5
    tables = random.choice([[], random.sample(arena.tables_of(sink or _SLOW_SINK), 2)])
    arena.expect_copy(tables, [sink] if sink else [])
    with _backlog(arena, mib=3) as last:
        arena.operator.backfill(PIPELINE, tables, sink, reset)
        bit = _is_behind(arena, last)
    what = f"of {' and '.join(tables) or 'every table'} to {sink or 'every sink'}"
    return f"{what}, after a reset" if reset else what, bit
