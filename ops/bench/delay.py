"""A proxy process that delays each direction of a link without limiting what is in flight."""

import multiprocessing
import selectors
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LOOPBACK = "127.0.0.1"
_TICK_SECONDS = 0.0003
_MAX_QUEUED = 64


@contextmanager
def delayed(ports: list[int], seconds: float) -> Iterator[dict[int, int]]:
    """Start the proxy, and yield a mapping from each of `ports` to the port that leads to it."""
    listeners = {socket.create_server((_LOOPBACK, 0)): port for port in ports}
    process = multiprocessing.get_context("spawn").Process(target=_relay, args=(listeners, seconds))
    process.start()
    try:
        yield {port: listener.getsockname()[1] for listener, port in listeners.items()}
    finally:
        process.kill()
        process.join()


def _relay(listeners: dict[socket.socket, int], seconds: float) -> None:
    selector = selectors.DefaultSelector()
    for listener in listeners:
        selector.register(listener, selectors.EVENT_READ)
    # The data on its way to each socket, and when it is due. Empty data marks the end of a stream.
    queues: dict[socket.socket, deque[tuple[float, memoryview]]] = {}
    while True:
        for key, _ in selector.select(0 if any(queues.values()) else None):
            end = key.fileobj
            if not isinstance(end, socket.socket):
                continue
            if end in listeners:
                pair = end.accept()[0], socket.create_connection((_LOOPBACK, listeners[end]))
                for one, other in (pair, pair[::-1]):
                    one.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    one.setblocking(False)
                    selector.register(one, selectors.EVENT_READ, other)
                    queues[one] = deque()
            elif len(queues[key.data]) < _MAX_QUEUED:
                data = b""
                with suppress(OSError):
                    data = end.recv(1 << 20)
                if not data:
                    selector.unregister(end)
                queues[key.data].append((time.monotonic() + seconds, memoryview(data)))
        for end, queue in queues.items():
            _send_due(end, queue)
        time.sleep(_TICK_SECONDS)


def _send_due(end: socket.socket, queue: deque[tuple[float, memoryview]]) -> None:
    while queue and queue[0][0] <= time.monotonic():
        due, data = queue.popleft()
        try:
            if not data:
                end.shutdown(socket.SHUT_WR)
            elif (sent := end.send(data)) < len(data):
                queue.appendleft((due, data[sent:]))
                return
        except BlockingIOError:
            queue.appendleft((due, data))
            return
        except OSError:
            queue.clear()
