"""Chooses the redo and archive logs for a window of SCNs. No I/O."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from pumphouse_workers.sources.read_only.assembler import HistoryLost


class Thread(NamedTuple):
    """A redo thread. Each instance of a cluster writes one of its own."""

    number: int
    is_open: bool
    enabled_at: int
    last_written: int


class LogFile(NamedTuple):
    """A redo or archive log, with the SCNs from `first` up to, and not including, `next`."""

    thread: int
    sequence: int
    first: int
    next: int
    is_archived: bool
    name: str


def written_through(threads: Sequence[Thread]) -> int:
    """Return the last SCN whose redo is complete. More may still come with the latest SCN."""
    return min(each.last_written for each in threads if each.is_open) - 1


def window_end(after: int, written: int, files: Sequence[LogFile]) -> int:
    """Return where the next window ends: at most at a log's end, however far the SCN leaps."""
    return min([written, *(each.next - 1 for each in files if each.next - 1 > after)])


def covering(
    since: int, through: int, threads: Sequence[Thread], files: Sequence[LogFile]
) -> list[LogFile]:
    """Return one copy of each log in the window. Raises `HistoryLost` if one is missing.

    It prefers an archived copy, which cannot be overwritten meanwhile.
    """
    chosen = []
    for thread in threads:
        first = max(since + 1, thread.enabled_at)
        last = through if thread.is_open else min(through, thread.last_written)
        if first > last:
            continue
        copies = sorted(
            each
            for each in files
            if each.thread == thread.number and each.next > first and each.first <= last
        )
        own = list({each.sequence: each for each in copies}.values())
        lacking = [
            each.next for each, later in pairwise(own) if later.sequence != each.sequence + 1
        ]
        if not own or own[0].first > first:
            lacking = [first]
        elif own[-1].next <= last:
            lacking.append(own[-1].next)
        if lacking:
            raise HistoryLost(
                f"Oracle has no log of thread {thread.number} with SCN {lacking[0]}. It can "
                f"be restored and registered."
            )
        chosen += own
    return chosen
