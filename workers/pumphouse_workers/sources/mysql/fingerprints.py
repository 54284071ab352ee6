"""Tells apart two transactions that have one GTID, as a restored server makes them. No I/O.

A resume token has the fingerprint of its last transaction. Whenever the log is opened, that
transaction is read again and must still match.
"""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from pumphouse_workers.sources.mysql.gtid_events import GTID, TAGGED_GTID, gtid_of

FORMAT, MARIADB_GTID = 15, 162
GTID_CODES = (GTID, TAGGED_GTID, MARIADB_GTID)
HEADER_BYTES = 19
#: Gives an event's time in seconds, its code, its server's id, its size and the offset of its end.
header_of = struct.Struct("<IBIII").unpack_from
_SEPARATOR = " last "


class Fingerprint(NamedTuple):
    """Identifies a transaction.

    It has no checksum of rows, which could reveal an excluded value.
    """

    gtid: str
    #: In microseconds, and the same in a replica's log. 0 where the server cannot promise that.
    time: int
    #: For MariaDB, whose times have whole seconds: the server that made the transaction, if that
    #: is the one which was read, and when it began that file of its log. A restore begins another.
    server: int = 0
    file_time: int = 0

    def contradicts(self, other: "Fingerprint") -> bool:
        if self.time and other.time and self.time != other.time:
            return True
        return self.server == other.server and self.file_time != other.file_time


def token_of(gtids: str, fingerprints: Iterable[Fingerprint]) -> str:
    return gtids + "".join([f"{_SEPARATOR}%s/%d/%d/%d" % each for each in fingerprints])


def gtids_in(token: str) -> str:
    return token.partition(_SEPARATOR)[0]


def fingerprints_in(token: str) -> list[Fingerprint]:
    parts = (each.split("/") for each in token.split(_SEPARATOR)[1:])
    return [Fingerprint(gtid, *map(int, numbers)) for gtid, *numbers in parts]


class LogWriter(NamedTuple):
    """The server whose log is read."""

    server_id: int
    #: A checksum of its id, host name and port.
    identity: int
    #: Whether it logs a replicated transaction with the time at which that was first made.
    keeps_times: bool

    def fingerprint(self, gtid_event: bytes, next_event: bytes, file_time: int) -> Fingerprint:
        """Return the fingerprint of the transaction that begins with these two events."""
        _, code, server, *_ = header_of(gtid_event)
        body = gtid_event[HEADER_BYTES:]
        if code != MARIADB_GTID:
            source, number, _, original_time = gtid_of(code, body)
            return Fingerprint(f"{source}:{number}", original_time)
        number, domain = struct.unpack_from("<QI", body)
        # A replica gives the GTID event another time, and keeps that of a statement.
        gtid, time = f"{domain}-{server}-{number}", header_of(next_event)[0] * 10**6
        if server == self.server_id:
            return Fingerprint(gtid, time, self.identity, file_time)
        return Fingerprint(gtid, time if self.keeps_times else 0)
