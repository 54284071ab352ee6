"""The API's routes that make changes. Each answers once its change has taken effect."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Header, Query, Request

from pumphouse.errors import BadInput
from pumphouse_ops.operations import dead_letters
from pumphouse_ops.operations.operator import Operator, check_person
from pumphouse_ops.web.reading import WatcherParam


async def _no_body(request: Request) -> None:
    if await request.body() not in (b"", b"{}"):
        raise BadInput(
            "bad_request",
            "This takes no body, and nothing was changed.",
            "Put options in the query string.",
        )


router = APIRouter(prefix="/api", tags=["act"], dependencies=[Depends(_no_body)])
_Many = Annotated[list[str] | None, Query()]


@dataclass(frozen=True)
class Done:
    """The outcome of an action, as lines of text."""

    outcome: list[str]


def _operator(
    watcher: WatcherParam,
    pumphouse_actor: Annotated[
        str | None, Header(description="Your name, for the history.")
    ] = None,
) -> Iterator[Operator]:
    person = f"{check_person(unquote(pumphouse_actor))}, with " if pumphouse_actor else ""
    try:
        yield Operator(watcher.cluster, f"{person}the API token", patterns=False)
    finally:
        watcher.forget()


OperatorParam = Annotated[Operator, Depends(_operator, scope="function")]


def _require(confirm: bool) -> None:
    if not confirm:
        raise BadInput(
            "unconfirmed", "This cannot be undone, so it needs confirmation.", "Add confirm=true."
        )


@router.post("/pipelines/{name}/pause")
def pause(operator: OperatorParam, name: str, sink: str | None = None) -> Done:
    """Pause a pipeline, or one sink, at a transaction boundary."""
    return Done(operator.pause(name, sink))


@router.post("/pipelines/{name}/resume")
def resume(operator: OperatorParam, name: str, sink: str | None = None) -> Done:
    """Resume a paused pipeline or sink."""
    return Done(operator.resume(name, sink))


@router.post("/pipelines/{name}/retry")
def retry(operator: OperatorParam, name: str, sink: str | None = None) -> Done:
    """Restart a pipeline's blocked and retrying partitions."""
    return Done(operator.retry(name, sink))


@router.post("/pipelines/{name}/backfill")
def backfill(
    operator: OperatorParam,
    name: str,
    table: _Many = None,
    sink: str | None = None,
    reset: bool = False,
    confirm: bool = False,
) -> Done:
    """Copy these tables again, or all of them. `reset` empties them first, and needs `confirm`."""
    _require(confirm or not reset)
    return Done(operator.backfill(name, table or [], sink, reset))


@router.post("/pipelines/{name}/approve")
def approve(
    operator: OperatorParam, name: str, by: str, id: _Many = None, sink: str | None = None
) -> Done:
    """Approve the waiting schema changes with these ids, or all of them."""
    return Done(operator.approve(name, sink, id or [], by))


@router.post("/pipelines/{name}/dead-letters/retry")
def retry_dead_letters(
    operator: OperatorParam,
    name: str,
    id: _Many = None,
    sink: str | None = None,
    confirm: bool = False,
) -> Done:
    """Retry these dead letters, or all of them. Needs `confirm` if that copies a whole table."""
    consequences = dead_letters.retry_consequences(operator.dead_letters(name, sink, id or []))
    if consequences and not confirm:
        raise BadInput("unconfirmed", " ".join(consequences), "Add confirm=true.")
    return Done(operator.retry_dead_letters(name, sink, id or [], timeout_seconds=60)[0])


@router.post("/pipelines/{name}/dead-letters/discard")
def discard_dead_letters(
    operator: OperatorParam,
    name: str,
    id: _Many = None,
    sink: str | None = None,
    confirm: bool = False,
) -> Done:
    """Delete these dead letters, or all of them. Needs `confirm`."""
    _require(confirm)
    return Done(operator.discard_dead_letters(operator.dead_letters(name, sink, id or [])))


@router.post("/pipelines/{name}/move")
def move(operator: OperatorParam, name: str, group: str) -> Done:
    """Move a pipeline to another Redis group."""
    return Done(operator.move(name, group))


@router.delete("/pipelines/{name}")
def remove(
    operator: OperatorParam,
    name: str,
    sink: str | None = None,
    force: bool = False,
    confirm: bool = False,
) -> Done:
    """Remove a pipeline, or one sink. The sinks keep their data. Needs `confirm`."""
    _require(confirm)
    return Done(operator.remove(operator.pipelines(name, sink), sink, force))


@router.post("/workers/{worker}/drain")
def drain(operator: OperatorParam, worker: str, undo: bool = False) -> Done:
    """Move every partition off a worker, or with `undo` let it take partitions again."""
    return Done(operator.drain(worker, undo))


@router.post("/partitions/{partition:path}/handoff")
def handoff(operator: OperatorParam, partition: str, to: str) -> Done:
    """Give a partition to the worker `to`."""
    return Done(operator.handoff(partition, to))


@router.post("/partitions/{partition:path}/freeze")
def freeze(operator: OperatorParam, partition: str) -> Done:
    """Take a partition from its owner, and let no worker claim it until it is thawed."""
    return Done(operator.freeze(partition))


@router.post("/partitions/{partition:path}/thaw")
def thaw(operator: OperatorParam, partition: str) -> Done:
    """Let a frozen partition be claimed again."""
    return Done(operator.thaw(partition))
