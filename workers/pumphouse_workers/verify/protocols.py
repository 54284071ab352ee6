"""What `verify` asks of a connector."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

from pumphouse.changes import Row
from pumphouse.progress import KeyText

#: Rows with a key after the first and up to the second. None is the table's start or end.
KeyRange: TypeAlias = tuple[KeyText | None, KeyText | None]
#: A longer value counts towards a row's `large_checksum`.
LARGE_BYTES = 500


class RowDigest(NamedTuple):
    checksum: str
    #: Of its large values alone, which an update may leave out of the log.
    large_checksum: str
    #: Changes whenever the row is written.
    version: str


@runtime_checkable
class Digests(Protocol):
    """Checksums of one table, computed in the database. Equal rows give equal ones on both sides.

    In a table with no key, a row's checksum stands for its key.
    """

    def ranges(self, rows_each: int) -> Iterator[KeyRange]: ...

    def buckets(self, span: KeyRange, count: int) -> dict[int, tuple[int, int]]:
        """The rows' count and summed checksum in each bucket. A key's hash picks its bucket."""

    def rows(self, span: KeyRange, count: int, buckets: Sequence[int]) -> dict[KeyText, str]: ...

    def lookup(self, keys: Sequence[KeyText]) -> dict[KeyText, RowDigest]: ...


class RowReader(Protocol):
    """One table's rows, with the columns of the source's shape, in the text that a batch has."""

    def scan(self, span: KeyRange, ordered: bool) -> Iterator[Row]:
        """A span has ends, and rows are ordered, only if the key is made of integers."""

    def find(self, keys: Sequence[KeyText]) -> Iterator[tuple[Row, str]]:
        """Each row with a version that changes whenever it is written, or with ""."""
