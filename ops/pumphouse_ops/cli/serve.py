"""The serve command."""

import threading
from typing import Annotated

import typer

from pumphouse_ops.cli.app import SharedOptions, command, say
from pumphouse_ops.process.logs import start_logging
from pumphouse_ops.process.signals import on_ending

LogJson = Annotated[
    bool,
    typer.Option("--log-json", envvar="PUMPHOUSE_LOG_JSON", help="Log one JSON object per line."),
]
Token = Annotated[
    str | None,
    typer.Option(
        envvar="PUMPHOUSE_TOKEN", metavar="SECRET", help="A token that allows reads and changes."
    ),
]
ReadToken = Annotated[
    str | None,
    typer.Option(
        envvar="PUMPHOUSE_READ_TOKEN", metavar="SECRET", help="A token that allows only reads."
    ),
]


@command("Watching")
def serve(
    shared: SharedOptions,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any but loopback needs a token.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8440,
    token: Token = None,
    read_token: ReadToken = None,
    log_json: LogJson = False,
) -> None:
    """Serve the console, the HTTP API, the metrics and the health checks.

    With no token, anyone on this machine can read, and the printed URL also allows changes.
    A token may be written as `${file:NAME}`.
    """
    # Imported here, since FastAPI takes a while to import and most commands do not need it.
    from pumphouse_ops.web import server
    from pumphouse_ops.web.access import Access

    access = Access.for_host(host, shared.secret(token), shared.secret(read_token))
    start_logging("serve", shared.debug, log_json)
    stop = threading.Event()
    on_ending(stop.set)
    with server.serving_console(shared.connector(), access, host, port) as url:
        say(f"The console is at {url}")
        while not stop.wait(0.2):
            pass
