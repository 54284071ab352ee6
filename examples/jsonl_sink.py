"""An event sink that appends each event to a file as a line of JSON, at least once."""

import os
from collections.abc import Sequence
from pathlib import Path

from pumphouse_workers.events.connector import EventConnector
from pumphouse_workers.events.messages import Message
from pumphouse_workers.events.sink import Transport
from pumphouse_workers.protocols import ConnectorContext


class JsonLines(Transport):
    def __init__(self, context: ConnectorContext, path: str) -> None:
        super().__init__(context)
        self.path = Path(path)

    def send(self, messages: Sequence[Message], retry_id: str) -> None:
        with self.path.open("ab") as file:
            # The newline comes first, so that a line cut off by a crash spoils no other.
            file.write(b"".join(b"\n" + message.body for message in messages))
            file.flush()
            os.fsync(file.fileno())


class JsonLinesConnector(EventConnector):
    def transport(self, context: ConnectorContext) -> JsonLines:
        return JsonLines(context, self.url.removeprefix("jsonl://"))
