"""Commands on dead letters: list, show, retry and discard."""

import json
from typing import Annotated

import typer
from pydantic_core import to_jsonable_python

from pumphouse.errors import PumphouseError
from pumphouse_ops.cli import views
from pumphouse_ops.cli.app import (
    Json,
    SharedOptions,
    Yes,
    app,
    command,
    confirm,
    print_json,
    print_json_text,
    say,
    say_each,
    warn,
)
from pumphouse_ops.cli.pause_resume import Pattern, Sink
from pumphouse_ops.cli.watching import Pattern as AnyPattern
from pumphouse_ops.cli.watching import chosen_pipelines
from pumphouse_ops.operations import dead_letters
from pumphouse_ops.operations.dead_letters import DeadLetterSet
from pumphouse_ops.process.logs import printable
from pumphouse_workers.dead_letters.store import DeadLetter

group = typer.Typer(
    no_args_is_help=True, help="Inspect, retry and discard rows that a sink refused."
)
app.add_typer(group, name="dead-letters", rich_help_panel="Data in the sinks")

Ids = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="The default is every dead letter.")
]


def _find(
    shared: SharedOptions, pattern: str | None, sink: str | None, ids: list[str] | None
) -> list[DeadLetterSet]:
    pipelines = chosen_pipelines(shared, pattern, sink)
    return dead_letters.find(shared.cluster, pipelines, sink, ids or ())


def _exit_if_incomplete(failures: list[PumphouseError]) -> None:
    for error in failures:
        warn(str(error))
    if failures:
        raise typer.Exit(1)


@command("Commands", group, "list")
def list_letters(
    shared: SharedOptions, pattern: AnyPattern = None, sink: Sink = None, as_json: Json = False
) -> None:
    """List dead letters with the reason for each, but not their values.

    If a sink is unreachable, this lists those of the others and exits 1.
    """
    pipelines = chosen_pipelines(shared, pattern, sink)
    letter_sets, failures = dead_letters.find_readable(shared.cluster, pipelines, sink, ())
    found = [(letter_set, each) for letter_set in letter_sets for each in letter_set.letters]
    if as_json:
        print_json({"dead_letters": [dead_letters.described(*each) for each in found]})
    elif found:
        _show_table(found)
    elif not failures:
        views.show(dead_letters.NONE_FOUND)
    _exit_if_incomplete(failures)


def _show_table(found: list[tuple[DeadLetterSet, DeadLetter]]) -> None:
    table = views.new_table("ID", "PIPELINE", "SINK", "TABLE", "OP", "TIME (UTC)", "REASON")
    for letter_set, each in found:
        reason = f"Superseded by a later change. {each.reason}" if each.superseded else each.reason
        cells = (each.table, each.op, f"{each.refused_at:%Y-%m-%d %H:%M:%S}", reason)
        table.add_row(
            printable(each.id), letter_set.name, letter_set.sink or "", *map(printable, cells)
        )
    views.show(table)


@command("Commands", group)
def show(
    shared: SharedOptions,
    pattern: Pattern,
    ids: Ids = None,
    sink: Sink = None,
    as_json: Json = False,
) -> None:
    """Print dead letters in full, with their values."""
    pipelines = chosen_pipelines(shared, pattern, sink)
    found, failures = dead_letters.find_readable(shared.cluster, pipelines, sink, ids or ())
    entries = []
    for letter_set in found:
        for letter, change in letter_set.changes():
            if as_json:
                # The change is put in as text, so that its numbers keep their digits.
                described = json.dumps(
                    to_jsonable_python(
                        dead_letters.described(letter_set, letter) | {"detail": letter.detail}
                    )
                )
                entries.append(f'{described[:-1]}, "change": {change}}}')
            else:
                say(f"{letter.id}, {letter_set.label}: {letter.reason}", "bold")
                say_each(filter(None, [*letter.detail.splitlines(), change]))
    if as_json:
        print_json_text(f'{{"dead_letters": [{", ".join(entries)}]}}')
    elif not (found or failures):
        say(dead_letters.NONE_FOUND)
    _exit_if_incomplete(failures)


@command("Commands", group)
def retry(
    shared: SharedOptions,
    pattern: Pattern,
    ids: Ids = None,
    sink: Sink = None,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for the outcome.")
    ] = 600,
    yes: Yes = False,
) -> None:
    """Send dead letters to the sink again. A retry never overwrites a newer row.

    Asks first if a whole table has to be copied. Exits 1 if any dead letter remains.
    """
    confirm(dead_letters.retry_consequences(_find(shared, pattern, sink, ids)), yes)
    lines, cleared = shared.operator.retry_dead_letters(pattern, sink, ids or [], timeout)
    say_each(lines)
    if not cleared:
        raise typer.Exit(1)


@command("Commands", group)
def discard(
    shared: SharedOptions, pattern: Pattern, ids: Ids = None, sink: Sink = None, yes: Yes = False
) -> None:
    """Delete dead letters permanently."""
    found = _find(shared, pattern, sink, ids)
    labels = [f"{len(each.letters):,} for {each.label}" for each in found]
    after = "Their rows reach the sink only with a later change or a backfill."
    confirm([f"This deletes dead letters, {label}. {after}" for label in labels], yes)
    say_each(shared.operator.discard_dead_letters(found))
