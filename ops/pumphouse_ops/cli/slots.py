"""The `slots` command: our replication slots and publications on a source, and their orphans."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from pumphouse_ops.cli.app import (
    Json,
    SharedOptions,
    Yes,
    command,
    confirm,
    print_json,
    say,
    say_each,
)
from pumphouse_ops.cli.views import new_table, show
from pumphouse_ops.operations import slots as operations
from pumphouse_ops.operations.slots import Survey, Verdict
from pumphouse_workers.sources.postgres.inventory import Entry, Inventory, open_inventory

_KINDS = {
    "main_slot": "main slot",
    "ahead_slot": "slot copy",
    "catchup_slot": "catch-up slot",
    "publication": "publication",
    "removal_record": "publication",
}
_VERDICTS: dict[Verdict, tuple[str, str]] = {
    "known": ("this cluster's", "green"),
    "in_use": ("in use, not by this cluster", ""),
    "orphan": ("orphan", "red"),
    "removed": ("record of a removal", ""),
    "unknown": ("unknown", "yellow"),
}


@command("Controlling pipelines")
def slots(
    shared: SharedOptions,
    url: Annotated[
        str,
        typer.Argument(metavar="SOURCE_URL", help="A PostgreSQL URL, which may hold ${VAR}."),
    ],
    drop_orphans: Annotated[
        bool, typer.Option("--drop-orphans", help="Drop the orphans in the URL's database.")
    ] = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """List our replication slots and publications on a source, and the log that each keeps.

    An orphan is inactive and unknown to this cluster, and keeps log until it is dropped. It may
    belong to another cluster that is paused or stopped, so dropping asks first.
    """
    dropped: list[Entry] = []
    with open_inventory(operations.resolve_url(url, shared.secrets)) as inventory:
        if drop_orphans:
            dropped = _drop_orphans(shared, inventory, yes, quietly=as_json)
        found = operations.survey(inventory, lambda: shared.cluster)
    if as_json:
        entries = found.contents.entries
        print_json(
            {
                "database": found.contents.database,
                "slots": [_as_json(found, each) for each in entries if each.is_slot],
                "publications": [_as_json(found, each) for each in entries if not each.is_slot],
                "dropped": [{"name": each.name, "kind": each.kind} for each in dropped],
                "notes": list(_notes(found)),
            }
        )
    elif found.contents.entries:
        show(_table(found))
        say_each(_notes(found))
    else:
        say(
            "Pumphouse has no replication slot on this server, "
            f"and no publication in database {found.contents.database}."
        )


def _drop_orphans(
    shared: SharedOptions, inventory: Inventory, yes: bool, quietly: bool
) -> list[Entry]:
    """Ask, and drop. The lock is not held while a person thinks, so it all is checked again."""
    report = (lambda _: None) if quietly else say
    found = operations.survey_for_dropping(inventory, shared.cluster)
    if not (orphans := found.orphans):
        report(f"There is no orphan in database {found.contents.database}.")
        return []
    warning = (
        "An orphan may belong to another cluster that is paused or stopped, or to a pipeline that "
        "Redis has lost and `apply` would continue. Without its slot, that one needs a backfill."
    )
    confirm([*map(_consequence, orphans.values()), warning], yes)
    dropped = []
    for entry in operations.drop_orphans(inventory, shared.cluster, orphans, shared.operator.actor):
        dropped.append(entry)
        report(f"Dropped {_label(entry)}")
    for pipeline_id in sorted(orphans.keys() - {each.pipeline_id for each in dropped}):
        report(f"The pipeline of id {pipeline_id} is no longer an orphan, so it was left alone.")
    return dropped


def _consequence(entries: Sequence[Entry]) -> str:
    name = entries[0].pipeline
    owner = f"pipeline {name}" if name else "a pipeline whose name is unknown"
    # The slots keep the same log files, so their figures do not add up.
    size = max(each.retained_bytes or 0 for each in entries)
    kept = f", which keeps {decimal(size)} of log" if size else ""
    return f"This drops {' and '.join(map(_label, entries))} of {owner}{kept}."


def _label(entry: Entry) -> str:
    return f"{'slot' if entry.is_slot else 'publication'} {entry.name}"


def _as_json(found: Survey, entry: Entry) -> dict[str, object]:
    return asdict(entry) | {"pipeline": found.pipeline_name(entry), "verdict": found.verdict(entry)}


def _table(found: Survey) -> Table:
    table = new_table("NAME", "KIND", "PIPELINE", "DATABASE", "ACTIVE", "LOG KEPT", "VERDICT")
    for entry in sorted(found.contents.entries, key=lambda each: (each.database, each.pipeline_id)):
        active = kept = "-"
        if entry.is_slot:
            active = "yes" if entry.active else "no"
            kept = "unknown" if entry.retained_bytes is None else decimal(entry.retained_bytes)
        verdict, colour = _VERDICTS[found.verdict(entry)]
        table.add_row(
            entry.name,
            _KINDS[entry.kind],
            found.pipeline_name(entry) or "unknown",
            entry.database,
            active,
            kept,
            Text(verdict + _fault(found, entry), colour),
        )
    return table


def _fault(found: Survey, entry: Entry) -> str:
    """Return what is wrong with an entry, as the end of its verdict."""
    if entry.invalidated:
        return ", invalidated"
    if entry.kind == "removal_record" or entry.database != found.contents.database:
        return ""
    beside = [e for e in found.of_pipeline(entry.pipeline_id) if e.database == entry.database]
    if not any(each.is_slot for each in beside):
        return ", has no slot"
    return "" if any(each.kind == "publication" for each in beside) else ", has no publication"


def _notes(found: Survey) -> Iterator[str]:
    contents = found.contents
    undecided = {each.database for each in contents.entries if found.verdict(each) == "unknown"}
    if found.doubt:
        yield f"No slot is known to be an orphan. {found.doubt}"
    elif undecided:
        yield (
            f"A command such as `apply` is changing {', '.join(sorted(undecided))}. "
            "Run this again once it has finished."
        )
    for database in sorted({each.database for each in contents.entries} - {contents.database}):
        yield (
            f"To see the publications of database {database} or drop its orphans, "
            f"run this again with {database} as the URL's database."
        )
    if found.orphans:
        yield "If Redis has lost an orphan's pipeline, `pumphouse apply FILE` continues it."
        yield "An orphan may also be a paused pipeline of another cluster or namespace."
        yield "To drop the orphans, run this again with --drop-orphans."
