"""Markers: messages that we write into the source's log, to give something a position there."""

import secrets

from pumphouse_workers.drivers.postgres.connection import Connection


class Markers:
    def __init__(self, pipeline_id: str) -> None:
        self.prefix = f"pumphouse:{pipeline_id}"

    def write(self, connection: Connection) -> bytes:
        """Returns its content, which is random, so that no other claim's marker can pass for it."""
        content = secrets.token_hex(8)
        connection.execute(
            "select pg_logical_emit_message(true, $1::text, $2::text)", [self.prefix, content]
        )
        return content.encode()
