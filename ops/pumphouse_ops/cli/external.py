"""Commands on captures that run outside Pumphouse: external runtimes and Kafka Connect."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from pumphouse.errors import BadInput, suggest
from pumphouse.external.connect import Action, Plan
from pumphouse.monitoring import overview
from pumphouse_ops.cli import status_view, views
from pumphouse_ops.cli.app import Json, SharedOptions, Yes, app, command, print_json, say
from pumphouse_ops.operations.connect_commands import ManagedConnector
from pumphouse_ops.operations.operator import check_person

group = typer.Typer(no_args_is_help=True, help="Watch and operate Kafka Connect's connectors.")
app.add_typer(group, name="connectors", rich_help_panel="External captures")

Name = Annotated[str, typer.Argument(metavar="CONNECTOR", help="Its name in the pipeline file.")]
Timeout = Annotated[
    float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for the outcome.")
]
_HELP: dict[Action, str] = {
    "apply": "Create a connector, or update it to its declared config.",
    "pause": "Pause a connector and its tasks.",
    "resume": "Resume a paused connector.",
    "restart": "Restart whatever has failed in a connector, or all of it if nothing has.",
    "delete": "Delete a connector from Kafka Connect. This always needs approval.",
}


@command("External captures")
def runtimes(shared: SharedOptions, as_json: Json = False) -> None:
    """Show who runs each capture: Pumphouse's workers, an external runtime or Kafka Connect."""
    now = overview.snapshot(shared.admin.everything(), shared.admin.workers())
    if as_json:
        print_json({"runtimes": now.runtimes})
        return
    table = views.new_table("RUNTIME", "RUNS")
    for name, captures in now.runtimes.items():
        table.add_row(name, " ".join(captures))
    views.show(table)


@command("Commands", group)
def status(
    shared: SharedOptions,
    name: Annotated[
        str | None, typer.Argument(metavar="[CONNECTOR]", help="The default is all.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show each connector's state and drift, and what to do next."""
    only = shared.cluster.registry.find(name, "connector").name if name else None
    chosen = [
        each
        for each in shared.admin.services()
        if each.kind == "connector" and only in (None, each.name)
    ]
    now = overview.snapshot(chosen, shared.admin.workers())
    if as_json:
        print_json({"connectors": now.pipelines})
    else:
        views.show(status_view.external_status(now) if chosen else "No connector is declared.")


@command("Commands", group)
def plan(
    shared: SharedOptions,
    name: Name,
    action: Annotated[str, typer.Argument(help=f"One of: {', '.join(_HELP)}.")] = "apply",
    as_json: Json = False,
) -> None:
    """Show what a command would do. Exits 1 if it would be refused."""
    if action not in _HELP:
        raise BadInput("bad_name", f"There is no command {action[:80]!r}.", suggest(action, _HELP))
    found = ManagedConnector(shared.cluster, name).plan(action)
    if as_json:
        print_json(found)
    else:
        _show(found)
    if found.verdict == "refused":
        raise typer.Exit(1)


def _register(action: Action) -> None:
    def run(shared: SharedOptions, name: Name, timeout: Timeout = 120, yes: Yes = False) -> None:
        connector = ManagedConnector(shared.cluster, name)
        found = connector.plan(action)
        _show(found)
        if found.verdict == "refused":
            raise typer.Exit(1)
        if found.verdict == "would-change":
            if not connector.request(found, shared.operator.actor):
                say("The same command was given before, and is not sent again.")
            _await(connector, name, found.fingerprint, timeout)

    run.__doc__ = _HELP[action]
    command("Commands", group, action)(run)


for _action in _HELP:
    _register(_action)


@command("Commands", group)
def approve(
    shared: SharedOptions,
    name: Name,
    fingerprint: Annotated[
        str | None, typer.Argument(help="The waiting command's fingerprint.")
    ] = None,
    *,
    by: Annotated[str, typer.Option(metavar="NAME", help="Who approves. The journal records it.")],
    automation: Annotated[
        bool,
        typer.Option(
            "--automation", help="Allow automatic restarts before the journal covers an hour."
        ),
    ] = False,
    timeout: Timeout = 120,
    yes: Yes = False,
) -> None:
    """Approve the waiting command, exactly as it was shown."""
    connector = ManagedConnector(shared.cluster, name)
    if automation == bool(fingerprint):
        raise BadInput(
            "bad_option",
            "Give a fingerprint or --automation.",
            f"See: pumphouse connectors status {name}",
        )
    if fingerprint:
        connector.approve(fingerprint, check_person(by))
        _await(connector, name, fingerprint, timeout)
    else:
        connector.approve_automation(check_person(by))
        say("Automatic restarts are allowed.")


@command("Commands", group)
def journal(shared: SharedOptions, name: Name, as_json: Json = False) -> None:
    """Show the latest commands: each attempt, its outcome, and who started it."""
    record = ManagedConnector(shared.cluster, name).record()
    if as_json:
        print_json(record.model_dump(include={"journal", "whole_since"}))
        return
    table = views.new_table(
        "TIME (UTC)", "COMMAND", "FINGERPRINT", "STARTED BY", "ATTEMPT", "OUTCOME", "DETAIL"
    )
    for each in record.journal:
        cells = (
            each.action,
            each.fingerprint,
            each.by,
            str(each.attempt or ""),
            each.outcome,
            each.detail,
        )
        table.add_row(f"{datetime.fromtimestamp(each.at, UTC):%Y-%m-%d %H:%M:%S}", *cells)
    views.show(table if record.journal else "The journal is empty.")


def _show(found: Plan) -> None:
    say(f"{found.action}: {found.verdict} {found.fingerprint}".strip(), "bold")
    for line in found.lines:
        say(f"  {line}")


def _await(
    connector: ManagedConnector, name: str, fingerprint: str, timeout_seconds: float
) -> None:
    ended = connector.outcome(fingerprint, timeout_seconds)
    if ended.state == "awaiting_approval":
        approval = f"pumphouse connectors approve {name} {fingerprint} --by NAME"
        say(f"Nothing was sent. To approve it: {approval}")
    else:
        say(f"{ended.action}: {ended.state}. {ended.detail}".strip())
    if ended.state != "done":
        raise typer.Exit(1)
