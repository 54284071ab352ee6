"""Reads MySQL's GTID events, with a tag or without. No I/O."""

from functools import lru_cache
from typing import NamedTuple
from uuid import UUID

GTID, TAGGED_GTID = 33, 42
_TIME_BITS = 55
#: The ids of a tagged event's fields.
_UUID, _NUMBER, _TAG, _TIME, _ORIGINAL_TIME = 1, 2, 3, 6, 7


class Gtid(NamedTuple):
    #: A server's UUID, and after a colon any tag.
    source: str
    number: int
    #: The commit time in microseconds, on this server and on the one where it began.
    time: int
    original_time: int


def gtid_of(code: int, body: bytes) -> Gtid:
    if code == TAGGED_GTID:
        return _tagged(body)
    is_replicated, time = divmod(int.from_bytes(body[42:49], "little"), 2**_TIME_BITS)
    original_time = int.from_bytes(body[49:56], "little") if is_replicated else time
    return Gtid(_uuid(body[1:17]), int.from_bytes(body[17:25], "little"), time, original_time)


def _tagged(body: bytes) -> Gtid:
    """Parse a tagged GTID event: a version, a size and an id, then each field after its id."""
    numbers = _Numbers(body)
    for _ in range(3):
        numbers.take()
    source, fields = "", dict[int, int]()
    while (field := numbers.take()) <= _ORIGINAL_TIME:
        if field == _UUID:
            source = _uuid(bytes(numbers.take() for _ in range(16)))
        elif field == _TAG:
            tag = numbers.text()
            source += f":{tag}" if tag else ""
        else:
            fields[field] = numbers.take()
    # The number's lowest bit is a sign.
    time = fields[_TIME]
    return Gtid(source, fields[_NUMBER] >> 1, time, fields.get(_ORIGINAL_TIME, time))


class _Numbers:
    """Reads variable-length integers. The count of low bits that are set is that of extra bytes."""

    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def take(self) -> int:
        first = self._data[self._at]
        size = (first ^ (first + 1)).bit_length()
        self._at += size
        return int.from_bytes(self._data[self._at - size : self._at], "little") >> min(size, 8)

    def text(self) -> str:
        size = self.take()
        self._at += size
        return self._data[self._at - size : self._at].decode()


@lru_cache(256)
def _uuid(packed: bytes) -> str:
    return str(UUID(bytes=packed))
