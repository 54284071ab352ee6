"""A change stream's cursor, by plain commands."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from pymongo import errors
from pymongo.database import Database

from pumphouse_workers.sources.mongodb import documents, tokens

Document: TypeAlias = Mapping[str, Any]


def command(database: Database[Any], name: str, value: Any = 1, **options: Any) -> Document:
    """Run a command, and decode its reply as documents are decoded."""
    reply = database.command(name, value, codec_options=documents.UNDECODED, **options)
    return documents.decode(bytes(reply.raw))[0]


class Cursor:
    """Reads the given fields of each event after an offset, or else of each from now on."""

    def __init__(self, database: Database[Any], after: int | None, fields: Sequence[str]) -> None:
        self._database = database
        self._fields = dict.fromkeys(fields, 1)
        self._session = database.client.start_session()
        self._id = 0
        self._open(
            {} if after is None else {"startAtOperationTime": tokens.timestamp_of(after + 1)}
        )

    @property
    def offset(self) -> int:
        """The offset up to which every event has been returned."""
        return tokens.offset_before(self._token)

    def read(self, count: int, wait_seconds: float) -> Sequence[Document]:
        if not self._id:
            # An invalidation closes the cursor, and its token is the way past it.
            self._open({"startAfter": self._token})
        options = {"batchSize": count, "maxTimeMS": max(1, int(wait_seconds * 1000))}
        cursor = self._run("getMore", self._id, collection="$cmd.aggregate", **options)
        events: Sequence[Document] = cursor["nextBatch"]
        return events

    def close(self) -> None:
        with suppress(errors.OperationFailure):
            self._database.command(
                "killCursors", "$cmd.aggregate", cursors=[self._id], session=self._session
            )
        self.abandon()

    def abandon(self) -> None:
        """Close it with no round trip. The server ends it once the client closes."""
        self._session.end_session()

    def _open(self, start: Document) -> None:
        stage = {"$changeStream": {"fullDocument": "whenAvailable", **start}}
        self._run(
            "aggregate", 1, pipeline=[stage, {"$project": self._fields}], cursor={"batchSize": 0}
        )

    def _run(self, name: str, value: Any, **options: Any) -> Document:
        cursor: Document = command(self._database, name, value, session=self._session, **options)[
            "cursor"
        ]
        self._id, self._token = cursor["id"], cursor["postBatchResumeToken"]
        return cursor
