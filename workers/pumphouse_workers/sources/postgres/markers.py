"""Markers: logical messages written to the WAL, to give a chunk or a catalog a position."""

import secrets

from pumphouse_workers.drivers.postgres.connection import Connection


class Markers:
    """Writes one pipeline's markers, under a prefix by which the decoder recognises them."""

    def __init__(self, pipeline_id: str) -> None:
        self.prefix = f"pumphouse:{pipeline_id}"

    def write(self, connection: Connection) -> bytes:
        """Write a marker and return its content.

        The content is random, so that a former owner's marker is never mistaken for this one.
        """
        content = secrets.token_hex(8)
        connection.execute(
            "select pg_logical_emit_message(true, $1::text, $2::text)", [self.prefix, content]
        )
        return content.encode()
