"""GTID sets, in MySQL's and MariaDB's dialects. Does no I/O.

An offset's high bits count the transactions so far, so every server with one history gives the same
offset. Its low bits are a checksum of the set, so that another history gives another.
"""

import re
import struct
import zlib
from uuid import UUID

from pumphouse_workers.sources.mysql.fingerprints import gtids_in
from pumphouse_workers.sources.read_only.assembler import HistoryLost
from pumphouse_workers.sources.read_only.offsets import Point

_PREFIX = "gtid "
CHECKSUM_BITS = 32
_UUID_CHARACTERS = 36
#: In the first and the last byte of a packed set's count, if its UUIDs are followed by tags.
_TAGGED_FORMAT = 1 << 56 | 1


class _Gtids:
    count: int

    def text(self) -> str:
        raise NotImplementedError

    def point(self) -> Point:
        text = self.text()
        return Point(self.count << CHECKSUM_BITS | zlib.crc32(text.encode()), _PREFIX + text)


class MySqlGtids(_Gtids):
    """A MySQL GTID set: ranges of numbers for each source, which is a server's UUID and any tag."""

    def __init__(self, text: str) -> None:
        self._ranges: dict[str, list[list[int]]] = {}
        for part in gtids_in(text).removeprefix(_PREFIX).replace(",", " ").lower().split():
            if not re.fullmatch(r"[0-9a-f-]{36}(:\d+(-\d+)?|:[a-z_]\w*)+", part):
                raise _other_kind()
            source, *spans = part.split(":")
            for span in spans:
                if span[0].isdigit():
                    first, _, last = span.partition("-")
                    self._ranges.setdefault(source, []).append([int(first), int(last or first)])
                else:
                    source = f"{source[:_UUID_CHARACTERS]}:{span}"
        self._ranges = dict(sorted(self._ranges.items()))
        self.count = sum(last - first + 1 for each in self._ranges.values() for first, last in each)

    def add(self, source: str, number: int) -> None:
        if source not in self._ranges:
            self._ranges = dict(sorted((self._ranges | {source: []}).items()))
        ranges = self._ranges[source]
        self.count += 1
        if ranges and ranges[-1][1] + 1 == number:
            ranges[-1][1] = number
            return
        if any(first <= number <= last for first, last in ranges):
            raise HistoryLost("The source's log has a GTID twice.")
        merged: list[list[int]] = []
        for first, last in sorted([*ranges, [number, number]]):
            if merged and merged[-1][1] + 1 == first:
                merged[-1][1] = last
            else:
                merged.append([first, last])
        self._ranges[source] = merged

    def latest(self) -> list[str]:
        """Return the last GTID of each source."""
        return [f"{source}:{ranges[-1][1]}" for source, ranges in self._ranges.items()]

    def has(self, gtid: str) -> bool:
        return MySqlGtids(gtid).within(self)

    def before(self, gtid: str) -> "MySqlGtids":
        """Return a set after which a server sends that transaction first."""
        source, _, digits = gtid.rpartition(":")
        rest, number = MySqlGtids(self.text()), int(digits)
        pieces = (
            piece
            for first, last in rest._ranges.get(source, ())
            for piece in ([first, min(last, number - 1)], [max(first, number + 1), last])
        )
        rest._ranges[source] = [each for each in pieces if each[0] <= each[1]]
        # MySQL 8.4 crashes if it is sent a source with no ranges.
        rest._ranges = {name: ranges for name, ranges in rest._ranges.items() if ranges}
        return rest

    def within(self, other: "MySqlGtids") -> bool:
        return all(
            any(low <= first and last <= high for low, high in other._ranges.get(source, ()))
            for source, ranges in self._ranges.items()
            for first, last in ranges
        )

    def text(self) -> str:
        return ",".join(
            [
                source + "".join([f":{first}-{last}" for first, last in ranges])
                for source, ranges in self._ranges.items()
            ]
        )

    def packed(self) -> bytes:
        # A server before 8.3 knows only the format without tags.
        has_tags = any(":" in source for source in self._ranges)
        count = len(self._ranges)
        parts = [struct.pack("<Q", count << 8 | _TAGGED_FORMAT if has_tags else count)]
        for source, ranges in self._ranges.items():
            uuid, _, tag = source.partition(":")
            packed_tag = bytes([len(tag) << 1]) + tag.encode() if has_tags else b""
            parts += [UUID(uuid).bytes, packed_tag, struct.pack("<Q", len(ranges))]
            parts += [struct.pack("<QQ", first, last + 1) for first, last in ranges]
        return b"".join(parts)


class MariaDbGtids(_Gtids):
    """A MariaDB GTID position: the server and number of each domain's last transaction."""

    def __init__(self, text: str) -> None:
        parts = gtids_in(text).removeprefix(_PREFIX).replace(",", " ").split()
        if not all(re.fullmatch(r"\d+-\d+-\d+", each) for each in parts):
            raise _other_kind()
        numbers = sorted(tuple(map(int, each.split("-"))) for each in parts)
        self._last = {domain: (server, number) for domain, server, number in numbers}
        self.count = sum(number for _, number in self._last.values())

    def add(self, domain: int, server: int, number: int) -> None:
        if domain not in self._last:
            self._last = dict(sorted((self._last | {domain: (0, 0)}).items()))
        if number <= self._last[domain][1]:
            raise HistoryLost(
                "The source's GTIDs are out of order, which gtid_strict_mode prevents."
            )
        self.count += number - self._last[domain][1]
        self._last[domain] = (server, number)

    def latest(self) -> list[str]:
        """Return the last GTID of each domain."""
        return [each for each in self.text().split(",") if each]

    def has(self, gtid: str) -> bool:
        """Whether its domain has come that far."""
        domain, _, number = map(int, gtid.split("-"))
        return number <= self._last.get(domain, (0, 0))[1]

    def before(self, gtid: str) -> "MariaDbGtids":
        """Return a position after which a server that is not strict sends that one first."""
        domain, server, number = map(int, gtid.split("-"))
        rest = MariaDbGtids(self.text())
        rest._last[domain] = (server, number - 1)
        return rest

    def text(self) -> str:
        return ",".join(
            [f"{domain}-{server}-{number}" for domain, (server, number) in self._last.items()]
        )


def _other_kind() -> HistoryLost:
    return HistoryLost("The checkpoint is that of another kind of server.")
