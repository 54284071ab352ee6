"""Commands that change how stored pipelines run: pause, resume, retry and remove."""

from typing import Annotated

import typer

from pumphouse_ops.cli.app import SharedOptions, Yes, command, confirm, say_each
from pumphouse_ops.operations import pause_resume

_PANEL = "Controlling pipelines"

Pattern = Annotated[
    str, typer.Argument(metavar="PIPELINE", help="A name, or a pattern such as 'tenant-*'.")
]
Sink = Annotated[str | None, typer.Option(metavar="NAME", help="Only this sink.")]


@command(_PANEL)
def pause(shared: SharedOptions, pattern: Pattern, sink: Sink = None, yes: Yes = False) -> None:
    """Pause a pipeline or one sink at a transaction boundary, until `resume`.

    It says what grows at the source meanwhile, and what limits that. A paused sink is detached once
    it holds the others up. The pause survives a loss of Redis.
    """
    say_each(shared.operator.pause(pattern, sink))


@command(_PANEL)
def resume(shared: SharedOptions, pattern: Pattern, sink: Sink = None, yes: Yes = False) -> None:
    """Resume a paused pipeline or sink."""
    say_each(shared.operator.resume(pattern, sink))


@command(_PANEL)
def retry(shared: SharedOptions, pattern: Pattern, sink: Sink = None, yes: Yes = False) -> None:
    """Restart blocked partitions, once you have fixed the cause."""
    say_each(shared.operator.retry(pattern, sink))


@command(_PANEL)
def remove(
    shared: SharedOptions,
    pattern: Pattern,
    sink: Sink = None,
    force: Annotated[
        bool, typer.Option("--force", help="Continue even if the source or a sink is unreachable.")
    ] = False,
    yes: Yes = False,
) -> None:
    """Remove a pipeline, and drop its replication slot and publication. Sinks keep their data."""
    pipelines = pause_resume.matching(shared.admin, pattern, sink)
    labels = [f"sink {sink} of {each.name}" if sink else each.name for each in pipelines]
    confirm([f"This removes {label}. Adding it again needs a backfill." for label in labels], yes)
    say_each(shared.operator.remove(pipelines, sink, force))
