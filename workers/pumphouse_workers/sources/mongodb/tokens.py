"""Offsets in the oplog, and the resume tokens that sinks store. Does no I/O."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bson import Timestamp

from pumphouse_workers.sources.read_only.offsets import Point

_PREFIX = "last "


def offset_of(at: Timestamp) -> int:
    return at.time << 32 | at.inc


def timestamp_of(offset: int) -> Timestamp:
    return Timestamp(*divmod(offset, 2**32))


def offset_before(token: Mapping[str, str]) -> int:
    """Return the offset just before the cluster time in one of the server's resume tokens.

    The token begins with one byte and that time, and events of that time may still follow it.
    """
    return int(token["_data"][2:18], 16) - 1


class Event(NamedTuple):
    """Identifies an event, by its offset and by the server's clock in milliseconds."""

    offset: int
    #: 0 if it is not known.
    wall_time: int

    @classmethod
    def of(cls, event: Mapping[str, Any]) -> "Event":
        return cls(offset_of(event["clusterTime"]), int(event["wallTime"]))


#: Stands for the last event of a database in whose oplog none was found.
NO_EVENT = Event(0, 0)


class Resume(NamedTuple):
    """Pumphouse's resume token. It has no offset, since the checkpoint's position has that.

    It is not the server's token, which holds a document's id even where a sink masks that.
    """

    #: The database's last event, which a restore would lose. None if nothing has looked for it.
    last: Event | None = None
    #: Sinks may have rows under ids in their stored types, and not in canonical form.
    has_typed_ids: bool = False

    @classmethod
    def of(cls, point: Point) -> "Resume":
        if not point.resume.startswith(_PREFIX):
            # The server's own token, as stored before ids were canonical.
            is_event = offset_before({"_data": point.resume}) < point.offset
            return cls(Event(point.offset, 0) if is_event else None, has_typed_ids=True)
        last, *flags = point.resume.removeprefix(_PREFIX).split()
        event = None if last == "unknown" else Event(*map(int, last.split("/")))
        return cls(event, "typed-ids" in flags)

    @property
    def token(self) -> str:
        last = f"{self.last.offset}/{self.last.wall_time}" if self.last else "unknown"
        return f"{_PREFIX}{last}{' typed-ids' * self.has_typed_ids}"
