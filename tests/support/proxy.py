"""A TCP proxy in front of one of the test's own servers, which can swallow a reply."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        self.lost_replies = 0
        self._target = ("127.0.0.1", port)
        self._trigger = None
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.close()

    def url(self, direct_url):
        return direct_url.replace(f":{self._target[1]}", f":{self.port}")

    def lose_reply_to(self, request):
        """The next request with these bytes reaches the server, and then its connection breaks."""
        self._trigger = request

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server, doomed = socket.create_connection(self._target), threading.Event()
                for pump in (self._requests, self._replies):
                    threading.Thread(
                        target=pump, args=(client, server, doomed), daemon=True
                    ).start()

    def _requests(self, client, server, doomed):
        with suppress(OSError):
            while data := client.recv(65536):
                if self._trigger and self._trigger in data:
                    self._trigger = None
                    doomed.set()
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)

    def _replies(self, client, server, doomed):
        with suppress(OSError), client, server:
            while (data := server.recv(65536)) and not doomed.is_set():
                client.sendall(data)
            self.lost_replies += doomed.is_set()
            client.shutdown(socket.SHUT_RDWR)
