"""The longest time that the sink stands still when a partition's owner is killed, under load."""

import statistics
import time
from contextlib import ExitStack

import psycopg

from pumphouse_ops.local import bank
from pumphouse_ops.local.stand import Stand, until

_ACCOUNTS = 1000
_TRANSFERS_PER_SECOND = 500


def run(trials: int) -> None:
    with ExitStack() as stack:
        stand = Stand(stack)
        bank.create(stand.source.url(), _ACCOUNTS)
        stand.start_workers(3)
        stand.apply("bench")
        sink = stack.enter_context(psycopg.connect(stand.sink.url(), autocommit=True))
        with bank.Teller(stand.source.url(), _ACCOUNTS, _TRANSFERS_PER_SECOND):
            for index, kind in enumerate(("capture", "delivery")):
                stalls = []
                for _ in range(trials):
                    stand.wait("bench")
                    owner = next(stand.admin.pipelines()).partitions[index].owner
                    stand.workers[owner or ""].kill()
                    stalls.append(_longest_stall(sink))
                    stand.start_workers(1)
                median = statistics.median(stalls)
                print(f"SIGKILL of {kind}: median {median:.2f} s, longest {max(stalls):.2f} s")
        stand.wait("bench")
        if bank.contents(stand.source.url()) != bank.contents(stand.sink.url()):
            raise SystemExit("The copy differs from the source.")


def _longest_stall(sink: psycopg.Connection) -> float:
    """Watches until the sink has moved 200 times."""
    last, moved_at, longest = None, time.monotonic(), 0.0

    def moved() -> object:
        newest = sink.execute("select max(id) from transfers").fetchall()
        return newest != last and newest

    for _ in range(200):
        last = until(moved, poll_seconds=0.002)
        longest, moved_at = max(longest, time.monotonic() - moved_at), time.monotonic()
    return longest
