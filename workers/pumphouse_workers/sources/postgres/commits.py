"""Makes resume tokens, and compares them with the stream to detect a restore. Does no I/O.

A source that is restored from a copy of its files keeps its system id, its timeline and its slot,
and then uses the lost LSNs again. So a token names the last transaction up to its position, by
commit LSN and commit time. The stream must have that transaction, and no later one before the
position. What the slot has confirmed needs no comparison, since the slot was restored too.

A token also names the run of the server that issued it. A token from the current run is not
compared: a restore needs a restart, and two streams can differ in a transaction that was concurrent
with a change to the publication.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from pumphouse import positions
from pumphouse.positions import Position, ResumePoint

_PREFIX = "last-commit:"


class Commit(NamedTuple):
    """A transaction, identified by its commit LSN and commit time."""

    lsn: int
    #: In Unix microseconds.
    time: int

    def token(self, server_run: str) -> str:
        return f"{_PREFIX}{self.lsn}:{self.time}:{server_run}"

    @classmethod
    def of(cls, point: ResumePoint) -> "Commit | None":
        """Return the transaction that the resume token names, or None if there is no token."""
        if not point.resume.startswith(_PREFIX):
            return None
        return cls(*map(int, point.resume.removeprefix(_PREFIX).split(":")[:2]))


class OtherHistory(Exception):
    """A resume token disagrees with the stream."""


def first_lsn_needed(point: ResumePoint) -> int:
    """Return the LSN at which a stream must start, to check the point and continue from it."""
    lsn, commit = positions.offset_of(point.position), Commit.of(point)
    return min(lsn, commit.lsn) if commit else lsn


class Commits:
    """The transactions that one stream has delivered, back to the oldest sink's checkpoint."""

    def __init__(self, start: Position, server_run: str = "") -> None:
        self._server_run = server_run
        self._era = positions.era_of(start)
        self._start_lsn = positions.offset_of(start)
        #: Every transaction that committed in this range is in the arrays.
        self._from_lsn = self._to_lsn = self._start_lsn
        # A full outbox can hold a million transactions.
        self._lsns, self._times = array("Q"), array("q")
        self._before_range: Commit | None = None
        self._unreached: set[ResumePoint] = set()

    def add(self, lsn: int, time: int) -> None:
        """Record a transaction. Each piece of a large one may do so."""
        if not self._lsns or self._lsns[-1] < lsn:
            self._lsns.append(lsn)
            self._times.append(time)
            self._to_lsn = lsn + 1

    def advance(self, lsn: int) -> None:
        """Record that no other transaction committed before this LSN."""
        self._to_lsn = max(self._to_lsn, lsn)

    def token(self, through: Position) -> str:
        """Return the resume token of a batch that ends there.

        Empty until a transaction is known.
        """
        end_lsn = positions.offset_of(through) + (not positions.is_boundary(through))
        commit = self._last_before(bisect_left(self._lsns, end_lsn))
        return commit.token(self._server_run) if commit else ""

    def check(self, points: Iterable[ResumePoint] = ()) -> bool:
        """Compare resume points with the stream so far, and return whether it has reached them all.

        Raises `OtherHistory` if one disagrees. One that the stream has not reached is compared
        again by each later call.
        """
        self._unreached = {
            point for point in self._unreached.union(points) if not self._agrees(point)
        }
        return not self._unreached

    def has_checked(self, boundary: Position) -> bool:
        """Return whether the slot may be acknowledged up to here.

        Nothing before an acknowledged position can be compared again.
        """
        lsn = positions.offset_of(boundary)
        return lsn <= self._to_lsn and (lsn > self._start_lsn or not self._unreached)

    def forget_before(self, lsn: int) -> None:
        """Drop the transactions before this LSN, which no sink's checkpoint can name any more."""
        self._from_lsn = max(self._from_lsn, min(lsn, self._to_lsn))
        count = bisect_left(self._lsns, self._from_lsn)
        self._before_range = self._last_before(count)
        del self._lsns[:count], self._times[:count]

    def _last_before(self, index: int) -> Commit | None:
        return self._commit(index - 1) if index else self._before_range

    def _commit(self, index: int) -> Commit:
        return Commit(self._lsns[index], self._times[index])

    def _agrees(self, point: ResumePoint) -> bool:
        """Return True if the point agrees, False if it is too early to say, or raise if not."""
        commit = Commit.of(point)
        if commit is None or positions.era_of(point.position) != self._era:
            return True
        # Where the outbox ends inside a transaction, the token names that one.
        end_lsn = max(positions.offset_of(point.position), commit.lsn + 1)
        indexes = range(bisect_left(self._lsns, commit.lsn), bisect_left(self._lsns, end_lsn))
        found = [self._commit(index) for index in indexes[:2]]
        expected = [commit] if commit.lsn >= self._from_lsn else []
        is_of_this_run = bool(self._server_run) and point.resume == commit.token(self._server_run)
        if not is_of_this_run and found != expected and (found or self._to_lsn > commit.lsn):
            raise OtherHistory
        if commit.lsn < self._from_lsn <= end_lsn:
            self._before_range = self._before_range or commit
        return self._to_lsn >= end_lsn
