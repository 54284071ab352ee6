"""Measure what a dead sink costs a healthy one, and how the dead one catches up."""

import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import psycopg

from bench.backlog import ARRIVED, BACKLOGS, Backlog, check_copy
from bench.measuring import cpu_seconds, cpu_since, run_sql, seconds_until, spread
from bench.two_sinks import PIPELINE, SECOND, LiveWrites, TwoSinks
from pumphouse.specs import DEFAULT_OUTBOX_MIB
from pumphouse_ops.local.local_cluster import until
from pumphouse_ops.operations import pause_resume

PARTS = ("drain", "takeover", "catch-up", "memory")
_MIB = 2**20
#: Long enough for a capture to fill an outbox.
_LOCK_SECONDS = 5
#: A takeover decodes from its slot's restart point, which trails a burst of writes for a while.
_SETTLED = f"""
select coalesce(bool_and(pg_current_wal_lsn() - restart_lsn < {_MIB}), false)
from pg_replication_slots where active
"""
_KEPT_BYTES = "select max(pg_current_wal_lsn() - restart_lsn)::int8 from pg_replication_slots"


@dataclass(frozen=True)
class _CatchUp:
    """The seconds from a sink's return until it has the backlog, and the other's longest stall."""

    seconds: float
    stall_seconds: float


def run(parts: Collection[str], rounds: int, changes: int, kills: int, wal_mib: int) -> None:
    backlog = replace(BACKLOGS["standard"], changes=changes)
    if "drain" in parts or "catch-up" in parts:
        _rates(rounds, backlog, with_catch_up="catch-up" in parts)
    if "takeover" in parts:
        print("takeover of a killed capture", flush=True)
        for dead_sink in (False, True):
            _takeovers(kills, wal_mib, dead_sink)
    if "memory" in parts:
        print("peak memory", flush=True)
        _memory(replace(BACKLOGS["wide"], changes=changes // 10))


def _rates(rounds: int, backlog: Backlog, with_catch_up: bool) -> None:
    """Alternate rounds with and without the dead sink. Ratios are computed round by round."""
    alone, beside_dead, catch_ups = [], [], []
    print("drain", flush=True)
    for _ in range(rounds):
        with ExitStack() as stack:
            alone.append(_drain(TwoSinks(stack, workers=2, dead_sink=False), backlog))
        with ExitStack() as stack:
            local = TwoSinks(stack, workers=2, dead_sink=True)
            beside_dead.append(_drain(local, backlog))
            if with_catch_up:
                catch_ups.append(_catch_up(local))

    def rate(times: list[float]) -> str:
        return f"{spread([backlog.changes / seconds for seconds in times])} changes/s"

    def compared(times: list[float], target: float) -> str:
        ratios = [normal / seconds for normal, seconds in zip(alone, times, strict=True)]
        return f"{rate(times)}; {spread(ratios, '.2f')} of the rate alone, target {target}"

    print(f"  {'alone':<22}{rate(alone)}")
    print(f"  {'beside a dead sink':<22}{compared(beside_dead, 0.9)}", flush=True)
    if catch_ups:
        stalls = spread([each.stall_seconds for each in catch_ups], ".2f")
        print("catch-up")
        print(f"  {'the sink that was dead':<24}{compared([e.seconds for e in catch_ups], 0.7)}")
        print(f"  {'the healthy sink':<24}longest stall {stalls} s, with the rejoin", flush=True)


def _drain(local: TwoSinks, backlog: Backlog) -> float:
    """Return the seconds that the healthy sink takes, which include detaching the dead one."""
    partitions = [each for each in local.partitions() if each.sink != SECOND]
    pause_resume.pause(local.admin, partitions)
    backlog.write(local.source.url())
    before = cpu_seconds(local)
    seconds = seconds_until(
        lambda: pause_resume.resume(local.admin, partitions), local.sink.url(), ARRIVED
    )
    ended, cpu, label = datetime.now(UTC), cpu_since(before, local), "alone"
    if detached := local.detached():
        label = f"other sink detached at {seconds - (ended - detached.since).total_seconds():.1f} s"
    elif local.second:
        label = "other sink not detached"
    print(f"    {seconds:.2f} s, {label}; {cpu}", flush=True)
    check_copy(local.source.url(), local.sink.url())
    return seconds


def _catch_up(local: TwoSinks) -> _CatchUp:
    """Start the dead sink. The time includes noticing that, and starting a capture for it."""
    with LiveWrites(local) as writes:
        url = local.revive()
        before, began = cpu_seconds(local), time.monotonic()
        seconds = seconds_until(lambda: None, url, ARRIVED)
        cpu = cpu_since(before, local)
        local.await_rejoin()
        rejoined = time.monotonic() - began
        stall_seconds = writes.longest_stall(began)
    print(f"    {seconds:.2f} s to catch up, {rejoined:.2f} s to be on one slot; {cpu}", flush=True)
    check_copy(local.source.url(), url)
    return _CatchUp(seconds, stall_seconds)


def _takeovers(kills: int, wal_mib: int, dead_sink: bool) -> None:
    """Write `wal_mib` of WAL, and then time the healthy sink's stall after each kill."""
    with ExitStack() as stack:
        local = TwoSinks(stack, workers=3, dead_sink=dead_sink)
        writes = stack.enter_context(LiveWrites(local))
        _write_wal(local, wal_mib)
        writes.await_next_row()
        source = stack.enter_context(psycopg.connect(local.source.url(), autocommit=True))

        def is_settled() -> bool:
            source.execute("checkpoint")
            return bool(source.execute(_SETTLED).fetchall()[0][0])

        until(is_settled, 0.5)
        stalls = []
        for _ in range(kills):
            owner = until(lambda: next(e.owner for e in local.partitions() if e.sink is None))
            began = time.monotonic()
            local.workers[owner].kill()
            stalls.append(writes.longest_stall(began))
            local.start_workers(1)
            # The new worker is given partitions, and that must not fall into the next trial.
            time.sleep(2)
        kept_mib = source.execute(_KEPT_BYTES).fetchall()[0][0] / _MIB
        label = "beside a dead sink" if dead_sink else "alone"
        stalled = f"stall {spread(stalls, '.2f')} s"
        print(f"  {label:<22}{stalled}, with {kept_mib:,.0f} MiB of WAL kept", flush=True)


def _write_wal(local: TwoSinks, mib: int) -> None:
    """Write at least `mib` of WAL, all of it changes that the sinks take."""
    wide = BACKLOGS["wide"]
    # Nine changes in ten log a row of about 2,000 bytes.
    replace(wide, changes=(mib * _MIB // 1_800_000 + 1) * 1000).write(local.source.url())


def _memory(backlog: Backlog) -> None:
    """Fill the main outbox with a dead sink, and then that sink's own while it catches up."""
    with ExitStack() as stack:
        local = TwoSinks(stack, workers=2, dead_sink=True)
        idle_bytes = local.redis.command("INFO", "memory")["used_memory"]
        with _outbox_peaks(local) as peaks:
            _drain(local, backlog)
            run_sql(local.source.url(), "truncate orders")
            with psycopg.connect(local.revive()) as connection:
                connection.execute("lock table orders")
                backlog.write(local.source.url())
                time.sleep(_LOCK_SECONDS)
            local.await_rejoin()
        peak_bytes = local.redis.command("INFO", "memory")["used_memory_peak"]
        check_copy(local.source.url(), local.sink.url())
    for name, peak in peaks.items():
        print(f"  {name:<22}{peak / _MIB:.1f} MiB, against outbox_mib = {DEFAULT_OUTBOX_MIB}")
    print(
        f"  {'Redis':<22}{peak_bytes / _MIB:.1f} MiB, of which {idle_bytes / _MIB:.1f} when idle,",
        f"against {len(peaks) * DEFAULT_OUTBOX_MIB} for both outboxes",
    )


@contextmanager
def _outbox_peaks(local: TwoSinks) -> Iterator[dict[str, int]]:
    """Sample each outbox's size from Redis, since status does not show a detached sink's."""
    (main,) = local.redis.command("KEYS", f"*{{{PIPELINE}}}:outbox-tail")
    keys = {"main outbox": main, "catch-up outbox": main + f":{SECOND}".encode()}
    peaks, stop = dict.fromkeys(keys, 0), threading.Event()

    def sample() -> None:
        with local.redis.client() as client:
            while not stop.wait(0.01):
                for name, key in keys.items():
                    peaks[name] = max(peaks[name], int(client.hget(key, "bytes") or 0))

    thread = threading.Thread(target=sample, daemon=True)
    thread.start()
    try:
        yield peaks
    finally:
        stop.set()
        thread.join()
