"""One time limit for a whole HTTP request. httpx's own timeouts start again with each byte."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any


class Deadline:
    """Cuts a request off after a time. It is for a client with one connection at a time.

    Give each request `trace` as an extension. Cancelling an asynchronous client would do the same,
    at over twice the CPU for each request.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        #: True if the last request ran out of time.
        self.passed = False
        self._socket: socket.socket | None = None

    def trace(self, step: str, details: dict[str, Any]) -> None:
        if step in ("connection.connect_tcp.complete", "connection.start_tls.complete"):
            self._socket = details["return_value"].get_extra_info("socket")
            if self.passed:
                self._cut_off()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Shut the connection down if the block lasts too long, so that its request fails."""
        self.passed = False
        timer = threading.Timer(self.seconds, self._cut_off)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _cut_off(self) -> None:
        self.passed = True
        if self._socket:
            with suppress(OSError):
                # An SSLSocket's own method would also drop the TLS state that the request is using.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
