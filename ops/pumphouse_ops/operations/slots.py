"""Finds out whose each slot and publication on a source is, and drops the orphans."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pumphouse.cluster import Cluster
from pumphouse.errors import BadInput, Blocked, PumphouseError
from pumphouse.secrets import Secrets, has_public_path
from pumphouse.specs import type_of_scheme
from pumphouse_workers.drivers.postgres.connection import parse_url
from pumphouse_workers.sources.postgres.inventory import Contents, Entry, Inventory

#: `known` to this cluster, `in_use` by another, an `orphan`, the record that a pipeline was
#: `removed`, or `unknown` if it cannot be told whether it is an orphan.
Verdict: TypeAlias = Literal["known", "in_use", "orphan", "removed", "unknown"]


@dataclass(frozen=True)
class Survey:
    """What is on a source, compared with the pipelines that this cluster has."""

    contents: Contents
    #: The names of this cluster's pipelines, by id.
    known: dict[str, str]
    #: Why nothing can be called an orphan, if so.
    doubt: PumphouseError | None

    def verdict(self, entry: Entry) -> Verdict:
        if entry.kind == "removal_record":
            return "removed"
        if entry.pipeline_id in self.known:
            return "known"
        # The main slot is inactive while capture streams from a copy of it.
        if any(each.active for each in self.of_pipeline(entry.pipeline_id)):
            return "in_use"
        if self.doubt or entry.database in self.contents.locked_databases:
            return "unknown"
        return "orphan"

    def pipeline_name(self, entry: Entry) -> str | None:
        return self.known.get(entry.pipeline_id, entry.pipeline)

    def of_pipeline(self, pipeline_id: str) -> list[Entry]:
        return [each for each in self.contents.entries if each.pipeline_id == pipeline_id]

    @property
    def orphans(self) -> dict[str, list[Entry]]:
        """The orphans in the URL's database, which alone can be dropped, by pipeline id."""
        found: dict[str, list[Entry]] = {}
        for entry in self.contents.entries:
            if entry.database == self.contents.database and self.verdict(entry) == "orphan":
                found.setdefault(entry.pipeline_id, []).append(entry)
        return found


def resolve_url(written: str, secrets: Secrets) -> str:
    """Return the URL with its secrets filled in. Raise unless it is a PostgreSQL server's."""
    try:
        url = secrets.resolve(written).strip()
        scheme = url.partition("://")[0]
        if "://" in url and has_public_path(scheme) and type_of_scheme(scheme) != "postgres":
            raise BadInput(
                "no_slots",
                f"A {type_of_scheme(scheme)} server has no replication slots, "
                "and keeps no log for Pumphouse.",
                "Give the URL of a PostgreSQL source.",
            )
        parse_url(url)
    except Blocked as error:
        raise BadInput(error.code, error.cause, error.remedy) from None
    return url


def survey(inventory: Inventory, connect: Callable[[], Cluster]) -> Survey:
    """Read the source and then Redis. A Redis that cannot be asked becomes the survey's doubt."""
    # In this order, an `apply` whose slot is seen either still has its lock or has told Redis.
    contents = inventory.read()
    known: dict[str, str] = {}
    try:
        _read_pipelines(connect(), known)
    except PumphouseError as error:
        return Survey(contents, known, error)
    standby = Blocked("source_standby", "This server is a standby.", "Name the primary in the URL.")
    return Survey(contents, known, standby if contents.is_standby else None)


def survey_for_dropping(inventory: Inventory, cluster: Cluster) -> Survey:
    """Survey once any `apply` in progress has ended. Raise if orphans cannot be told."""
    with inventory.locked():
        return _without_doubt(survey(inventory, lambda: cluster))


def drop_orphans(
    inventory: Inventory, cluster: Cluster, pipeline_ids: Collection[str], actor: str
) -> Iterator[Entry]:
    """Drop what these pipelines have, if they are still orphans. Yield each entry that is gone."""
    with inventory.locked():
        orphans = _without_doubt(survey(inventory, lambda: cluster)).orphans
        for pipeline_id in sorted(orphans.keys() & pipeline_ids):
            cluster.admin.note_on_cluster("", actor, f"drop of the orphans of id {pipeline_id}")
            yield from inventory.drop(orphans[pipeline_id])


def _read_pipelines(cluster: Cluster, known: dict[str, str]) -> None:
    """Add each group's pipelines to `known`. Raise afterwards if a group did not answer."""
    failure = None
    # Twice, since a pipeline that moves between two groups can be missed on both.
    for group in [*cluster.topology.groups().values()] * 2:
        try:
            stored = group.stored_pipelines(deadline_seconds=0)
        except PumphouseError as error:
            cause = f"Group {group.name} cannot be asked. {error.cause}"
            failure = PumphouseError(error.code, cause, error.remedy)
        else:
            known |= {each.id: name for name, each in stored.items()}
    if failure:
        raise failure


def _without_doubt(found: Survey) -> Survey:
    if doubt := found.doubt:
        cause = f"No slot is known to be an orphan, so none was dropped. {doubt.cause}"
        raise PumphouseError(doubt.code, cause, doubt.remedy)
    return found
