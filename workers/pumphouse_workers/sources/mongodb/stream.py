"""Reads the change stream. The events of one cluster time are a transaction, at that offset."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from pymongo import errors
from pymongo.database import Database

from pumphouse.changes import DELETE, INSERT, UPDATE, Change
from pumphouse.names import qualified
from pumphouse_workers.sources.mongodb.connection import explained
from pumphouse_workers.sources.mongodb.cursor import Cursor, Document, command
from pumphouse_workers.sources.mongodb.documents import Encoder, is_canonical
from pumphouse_workers.sources.mongodb.tokens import Event, Resume, offset_of, timestamp_of
from pumphouse_workers.sources.read_only.assembler import Assembler
from pumphouse_workers.sources.read_only.database import Log
from pumphouse_workers.sources.read_only.offsets import Point
from pumphouse_workers.sources.read_only.selection import Selection, unreadable
from pumphouse_workers.sources.read_only.urls import busy

_OPS = {"insert": INSERT, "update": UPDATE, "replace": UPDATE, "delete": DELETE}
# Without the description of an update, an event is hardly larger than its document.
_KEPT = ("operationType", "clusterTime", "wallTime", "ns", "to", "documentKey", "fullDocument")
_EVENTS_AT_ONCE = 2000
# Short, since a wait cannot be interrupted.
_LONGEST_WAIT_SECONDS = 0.25
_SNAPSHOT_GONE = {72, 239, 246}


class ChangeStream(Log):
    """MongoDB's `Log`. A transaction ends at a later event, or at an empty reply."""

    def __init__(
        self,
        url: str,
        database: Database[Any],
        encoder_of: Callable[[str], Encoder | None],
        selection: Selection,
        out: Assembler,
    ) -> None:
        self._url = url
        self._database = database
        self._encoder_of = encoder_of
        self._selection = selection
        self._out = out
        self._resume = Resume.of(out.point)
        self._start = self._seen = self._offset = out.point.offset
        self._ordinal = self._reads = 0
        self._cursor = Cursor(database, self._start, _KEPT)
        self._clock_offset = int(command(database, "hello")["localTime"]) / 1000 - time.time()

    def read(self, timeout_seconds: float) -> None:
        wait_seconds = 0 if self._out.is_open else min(timeout_seconds, _LONGEST_WAIT_SECONDS)
        with explained(self._url):
            events = self._cursor.read(_EVENTS_AT_ONCE, wait_seconds)
            for event in events:
                self._take(event)
        self._reads += 1
        if not events:
            self._commit()
            offset = self._cursor.offset
            self._out.advance(Point(offset, self._resume.token))
            self._out.lag_seconds = 0
            # Right after an event, the cursor stands at a time that it has yet to pass.
            if not (self._resume.last and offset == self._resume.last.offset == self._start):
                self._seen = max(self._seen, offset + 1)

    def _take(self, event: Document) -> None:
        offset, kind = offset_of(event["clusterTime"]), event["operationType"]
        if offset != self._offset:
            self._commit()
        if offset <= self._start or kind == "invalidate":
            return
        if not self._out.is_open:
            self._offset, self._ordinal, milliseconds = offset, 0, int(event["wallTime"])
            age_seconds = time.time() + self._clock_offset - milliseconds / 1000
            self._out.begin(offset, 0, milliseconds * 1000, age_seconds)
            self._resume = Resume(Event(offset, milliseconds), self._resume.has_typed_ids)
        self._ordinal += 1
        if kind in _OPS:
            if encoder := self._encoder_of(event["ns"]["coll"]):
                self._add(_OPS[kind], encoder, event)
        elif kind in ("drop", "rename"):
            names = [each for each in (event["ns"], event.get("to")) if each]
            if len(names) == 2:
                self._selection.check_table_rename(*((each["db"], each["coll"]) for each in names))
            self._out.mark_unlogged(
                qualified(each["db"], each["coll"])
                for each in names
                if self._encoder_of(each["coll"])
            )
        elif kind != "dropDatabase":
            raise unreadable(f"an event of type {kind}")

    def _add(self, op: int, encoder: Encoder, event: Document) -> None:
        identity, old, new = event["documentKey"]["_id"], b"", b""
        if self._resume.has_typed_ids and not is_canonical(identity):
            # A sink may have this row under its typed id, and a catalog may never see the document.
            self._out.mark_unlogged([encoder.table.qualified])
        if op == DELETE:
            old = encoder.key_row(identity)
        elif document := event.get("fullDocument") or self._look_up(encoder.table.name, identity):
            new = encoder.row(document)
        else:
            # It has since been deleted, which a later event says.
            return
        change: Change = (op, self._out.number_of(encoder.table), self._ordinal, old, new)
        self._out.add([change], len(old) + len(new) + 32)

    def _look_up(self, name: str, identity: Any) -> Document | None:
        """Read a document as of its transaction, or as it is now if that snapshot is gone."""
        query: Document = {"filter": {"_id": {"$eq": identity}}, "limit": 1, "singleBatch": True}
        find = partial(command, self._database, "find", name, **query)
        at = timestamp_of(self._offset)
        try:
            reply = find(readConcern={"level": "snapshot", "atClusterTime": at})
        except errors.OperationFailure as error:
            if error.code not in _SNAPSHOT_GONE:
                raise
            reply = find(readConcern={"level": "majority", "afterClusterTime": at})
        return next(iter(reply["cursor"]["firstBatch"]), None)

    def _commit(self) -> None:
        if self._out.is_open:
            self._out.commit(self._resume.token)
            self._seen = self._offset

    def is_visible(self) -> bool:
        """Return True, since each query itself waits for the stream's cluster time."""
        return True

    def watermark(self) -> Callable[[], bool]:
        with explained(self._url):
            now = command(self._database, "ping").get("operationTime")
        if now is None:
            # Just after a restart, a server with logins cannot yet sign cluster times.
            raise busy("it has no cluster time yet")
        end, reads = offset_of(now), self._reads

        def has_passed() -> bool:
            # The client reconnects in silence, so only a read shows that it is the same server.
            if self._seen < end or self._reads == reads:
                return False
            # The first watermark is a catalog's, whose lineage forces a backfill of any typed ids
            # that are left.
            self._resume = Resume(self._resume.last)
            return True

        return has_passed

    def close(self) -> None:
        self._cursor.abandon()
