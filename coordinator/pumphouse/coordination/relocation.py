"""Moves pipelines between groups: freeze, seed, switch the index, leave a marker.

Every step is conditional on the placement and can be repeated, so anybody may finish a move.
"""

from collections.abc import Mapping
from contextlib import suppress

from pumphouse.coordination.group import Group, StoredPipeline
from pumphouse.coordination.scripts import Reply
from pumphouse.coordination.topology import Assignment, Topology
from pumphouse.errors import BadInput, PumphouseError


def move(topology: Topology, pipeline: str, target: Group) -> None:
    """Move a pipeline, and return once it lives on `target` alone."""
    target.check()
    while True:
        group = topology.locate(pipeline)
        stored_copy = group.stored_pipelines([pipeline]).get(pipeline)
        if stored_copy is None:
            raise BadInput("unknown_pipeline", f"There is no pipeline {pipeline}.")
        if group is target and stored_copy.moving_to is None:
            return
        frozen = freeze(group, pipeline, stored_copy, target.name)
        try:
            if frozen:
                finish(topology, pipeline, group, frozen)
        except PumphouseError as error:
            if group is target or error.code not in ("redis_full", "name_taken"):
                raise
            move(topology, pipeline, group)
            cause = f"Group {target.name} refused {pipeline}, which stays on {group.name}."
            raise PumphouseError(error.code, f"{cause} {error.cause}", error.remedy) from None


def freeze(
    group: Group, pipeline: str, stored_copy: StoredPipeline, target: str | None
) -> Reply | None:
    """Stop the pipeline for a move and return its state, or None if it has already moved.

    With no target, this only reads a move that is under way.
    """
    arguments = {"id": stored_copy.id, "placement": stored_copy.placement, "target": target}
    reply = group.scripts.run("move_freeze", {"pipeline": pipeline} | arguments)
    return None if reply.get("stale") else reply


def seed(target: Group, pipeline: str, frozen: Reply) -> None:
    if target.scripts.run("move_seed", {"pipeline": pipeline, "frozen": frozen}).get("taken"):
        raise PumphouseError(
            "name_taken",
            f"Group {target.name} has another pipeline named {pipeline}.",
            "Choose another group.",
        )


def finish(topology: Topology, pipeline: str, group: Group, frozen: Reply) -> None:
    """Complete a frozen move: seed the target, update the index, and retire the old copy."""
    target = topology.group(frozen["pipeline"]["moving_to"])
    assignment = Assignment(target.name, int(frozen["pipeline"]["moving_placement"]))
    seed(target, pipeline, frozen)
    topology.assign(pipeline, assignment)
    if group.name != target.name:
        _retire(group, pipeline, assignment)


def _retire(group: Group, pipeline: str, successor: Assignment) -> None:
    group.scripts.run("move_retire", {"pipeline": pipeline, "placement": successor.placement})


def settle(topology: Topology, names: list[str] | None = None) -> None:
    """Finish moves whose caller died, and repair what the loss of one Redis leaves behind."""
    groups = topology.groups()
    if len(groups) == 1 and names is None:
        return
    found, _ = topology.search(groups, names)
    assignments = topology.assignments()
    for pipeline, copies in found.items():
        with suppress(PumphouseError):
            _settle_one(topology, groups, pipeline, copies, assignments.get(pipeline))


def _settle_one(
    topology: Topology,
    groups: Mapping[str, Group],
    pipeline: str,
    copies: Mapping[str, StoredPipeline],
    indexed: Assignment | None,
) -> None:
    # A group that was down at the time may still have a pipeline that has been removed.
    unindexed = [
        name for name, each in copies.items() if Assignment(name, each.placement) != indexed
    ]
    for name in unindexed:
        if topology.was_removed(pipeline, copies[name].id):
            groups[name].scripts.run("forget", {"pipeline": pipeline, "id": copies[name].id})
            return
    # Of equal placements, the one in the index wins.
    name = max(copies, key=lambda name: (copies[name].placement, indexed and indexed.group == name))
    latest = Assignment(name, copies[name].placement)
    if copies[name].moving_to:
        if frozen := freeze(groups[name], pipeline, copies[name], None):
            finish(topology, pipeline, groups[name], frozen)
    elif latest == indexed or topology.assign(pipeline, latest) == latest:
        for other, stored_copy in copies.items():
            if other != name and stored_copy.id == copies[name].id:
                _retire(groups[other], pipeline, latest)
