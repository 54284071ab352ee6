"""Serves an HTTP application on a background thread."""

import secrets
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import uvicorn
from fastapi import FastAPI

from pumphouse.cluster import Cluster
from pumphouse.errors import BadInput, PumphouseError
from pumphouse_ops.web import app
from pumphouse_ops.web.access import Access
from pumphouse_ops.web.watcher import Watcher


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 2**16):
        raise BadInput(
            "bad_address", f"{text[:80]!r} is not an address.", "Write PORT or HOST:PORT."
        )
    return host.strip("[]") or "127.0.0.1", int(port)


@contextmanager
def serving_console(
    connect: Callable[[], Cluster], access: Access, host: str, port: int
) -> Iterator[str]:
    """Serve the console, and yield its URL. If no token is set, the URL has a generated one."""
    generated = secrets.token_urlsafe(18) if access.open_reads else None
    watcher, stop = Watcher(connect), threading.Event()
    with _serving(
        app.console(watcher, replace(access, token=generated or access.token)), host, port
    ) as url:
        threading.Thread(target=watcher.keep_sampling, args=[stop], daemon=True).start()
        try:
            yield f"{url}/#token={generated}" if generated else f"{url}/"
        finally:
            stop.set()


@contextmanager
def serving_probes(
    connect: Callable[[], Cluster], access: Access, host: str, port: int, workers: Collection[str]
) -> Iterator[str]:
    with _serving(app.probes(Watcher(connect), access, workers), host, port) as url:
        yield url


@contextmanager
def _serving(application: FastAPI, host: str, port: int) -> Iterator[str]:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = f"It cannot listen on {host}, port {port}: {error.strerror}."
        raise PumphouseError("cannot_listen", cause, "Choose another port or address.") from None
    config = uvicorn.Config(
        application,
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], name="http", daemon=True)
    thread.start()
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join(3)
