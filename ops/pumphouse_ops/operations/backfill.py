"""Orders to a delivery: backfills, repairs and approvals. The sink keeps each until it is done."""

from collections.abc import Sequence
from dataclasses import replace

from pumphouse.admin import Admin
from pumphouse.cluster import Cluster
from pumphouse.errors import BadInput, suggest
from pumphouse.monitoring.status import PipelineStatus
from pumphouse.names import TablePattern
from pumphouse.positions import ResumePoint
from pumphouse.progress import BackfillCommand, SinkCommand
from pumphouse.schema import SchemaPlan
from pumphouse.tables import Table
from pumphouse_ops.operations import apply, pause_resume, records
from pumphouse_ops.operations.check import check_one
from pumphouse_workers import connectors
from pumphouse_workers.runtime import decision_stores

#: Faults that lie in the log itself, so that only a new slot gets past them.
_STUCK_IN_THE_LOG = ("gap", "row_too_large", "source_bad_text", "log_unreadable")


def chosen_tables(tables: Sequence[Table], written: Sequence[str]) -> list[Table]:
    """All of them, if none is named."""
    chosen = {} if written else {table.qualified: table for table in tables}
    for text in written:
        try:
            pattern = TablePattern(text)
        except ValueError as error:
            raise BadInput("bad_name", f"{error}.") from None
        found = {each.qualified: each for each in tables if pattern.takes(each)}
        if not found:
            names = [table.qualified for table in tables]
            raise BadInput(
                "unknown_table", f"No captured table matches {text}.", suggest(text, names)
            )
        chosen |= found
    return list(chosen.values())


def send_commands(
    cluster: Cluster, pipeline: PipelineStatus, sink: str, commands: Sequence[SinkCommand]
) -> None:
    """A delivery reads its orders when it starts, so this ends its epoch."""
    with records.of(cluster, pipeline, sink) as kept:
        kept.store_commands(commands)
    restart(cluster.admin, pipeline.name, sink, "an operator gave it an order")


def backfill(
    cluster: Cluster,
    pipeline: PipelineStatus,
    written: Sequence[str],
    only_sink: str | None,
    reset: bool,
) -> bool:
    """Returns whether the source had to start anew."""
    admin, secrets, spec = cluster.admin, cluster.secrets, records.spec_of(pipeline)
    checked = check_one(pipeline.name, spec, secrets)
    sinks = [sink for sink in spec.sinks if only_sink in (None, sink)]
    checked.require(sinks)
    checked.locate_sinks(admin.fingerprint)
    if reset and connectors.source_capabilities(spec.source).relayed:
        raise BadInput(
            "cannot_copy", "This source cannot fill a target again.", "Leave out --reset."
        )
    names = tuple(table.qualified for table in chosen_tables(checked.source.tables, written))

    origin = None
    if not written:
        held = [each.position for each in checked.sinks.values() if each.position]
        held += [each.checkpoint for each in pipeline.partitions if each.checkpoint]
        installation = apply.installation_of(pipeline.id, checked)
        for each in checked.source.installed:
            if each.pipeline_id == pipeline.id:
                # A sink that is down just now is still one of the pipeline's.
                installation = replace(each, sinks=each.sinks | installation.sinks)
        stuck = pipeline.partitions[0].error_code in _STUCK_IN_THE_LOG
        source = connectors.for_source(spec.source, secrets)
        if not stuck:
            # No worker may have looked at the source since it was restored.
            marks = [
                ResumePoint(e.position, e.resume) for e in checked.sinks.values() if e.position
            ]
            stuck = source.has_gap(pipeline.id, marks)
        with source.installer() as installer:
            origin = installer.renew(pipeline.name, installation, held, force=stuck)
    for sink in sinks:
        command = BackfillCommand(
            tables=names if written else None, reset=reset, since=origin.position if origin else ""
        )
        send_commands(cluster, pipeline, sink, [command])
    if origin:
        # The source's record may have been made anew, or restored from before a decision.
        decision_stores.catch_up(admin, pipeline.name, secrets)
        decision_stores.save(admin, pipeline.name, secrets)
        admin.originate(pipeline.name, origin)
        restart(admin, pipeline.name, None, "the source started a new era")
    return origin is not None


def plans(pipeline: PipelineStatus, only_sink: str | None) -> list[tuple[str, SchemaPlan]]:
    """What each blocked delivery would do, by sink."""
    return [
        (partition.sink, plan)
        for partition in pause_resume.partitions_of([pipeline], only_sink)
        if partition.sink and partition.state == "blocked"
        for plan in pipeline.said[partition.id].plans
    ]


def nothing_waits(admin: Admin) -> str:
    if admin.workers():
        return "No schema change waits."
    return "No worker is running, and plans come from workers."


def restart(admin: Admin, name: str, sink: str | None, cause: str) -> None:
    """Reads the epoch now: an owner that starts later than this has seen the order."""
    for partition in pause_resume.partitions_of(pause_resume.matching(admin, name)):
        if partition.sink == sink:
            admin.revoke(partition.id, partition.epoch, cause)
