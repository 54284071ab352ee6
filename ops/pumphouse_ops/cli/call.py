"""The call command."""

import sys
from typing import Annotated

import typer

from pumphouse.coordination.keys import check_function_name
from pumphouse.errors import BadInput
from pumphouse.functions.calls import MAX_VALUE_BYTES
from pumphouse.functions.client import Caller
from pumphouse_ops.cli.app import Json, SharedOptions, command, print_json, print_json_text

#: How long to wait for a worker that has just started to register its functions.
_START_SECONDS = 5


@command("Functions")
def call(
    shared: SharedOptions,
    name: Annotated[str, typer.Argument(metavar="FUNCTION", help="The function, as MODULE.NAME.")],
    argument: Annotated[
        str | None,
        typer.Argument(metavar="[JSON]", help="Its argument, or - to read standard input."),
    ] = None,
    key: Annotated[
        str | None,
        typer.Option(help="Idempotency key: calls that share it run once. Default: a new key."),
    ] = None,
    entity: Annotated[
        str | None, typer.Option(help="Calls for the same entity run in order. Default: the key.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="Wait for the result, or only print the key.")] = True,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait.")
    ] = 300,
    as_json: Json = False,
) -> None:
    """Call a durable function on the workers, and print its result as JSON.

    With a known `--key` and no argument, it prints that call's result.
    Exits 1 if the call ends as a dead letter.
    """
    queues = shared.cluster.queues
    caller = Caller(queues, queues.find(check_function_name(name), min(timeout, _START_SECONDS)))
    if argument == "-":
        try:
            argument = sys.stdin.buffer.read(4 * MAX_VALUE_BYTES + 4).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise BadInput(
                "bad_argument", "The argument is not UTF-8 text.", "Save it as UTF-8."
            ) from None
    if not (argument is None and key and caller.look(key)):
        key = caller.submit("{}" if argument is None else argument, key, entity, timeout)
    if wait:
        print_json_text(caller.result(key or "", timeout))
    else:
        print_json({"key": key}, indent=None)
