"""Operators' decisions, in the comment of a pipeline's publication."""

from pumphouse.decisions import DECISIONS, Decisions
from pumphouse_workers.drivers.postgres.connection import Connection
from pumphouse_workers.sources.postgres.publication import (
    INSTALL_LOCK,
    Publication,
    Record,
    records,
)

#: Ends the name of an empty publication, with no slot, which says that a pipeline was removed.
_REMOVED = "_removed"


def read(connection: Connection, pipeline: str) -> list[Decisions]:
    found = (
        DECISIONS.validate_json(e.decisions) for e in records(connection).values() if e.decisions
    )
    return [each for each in found if each.pipeline == pipeline]


def write(connection: Connection, decided: Decisions) -> bool:
    """Returns False if the pipeline's publication is gone."""
    text = DECISIONS.dump_text(decided)
    with connection.transaction():
        connection.execute("select pg_advisory_xact_lock($1)", [INSTALL_LOCK])
        for each in read(connection, decided.pipeline):
            # A later removal, or a later pipeline of this name, takes the place of a removal.
            if each.removed and each.revision <= decided.revision:
                Publication(connection, each.pipeline_id + _REMOVED).drop()
        if decided.removed:
            # It has no pipeline's name, so that it is never taken for an installation.
            record = Record(pipeline="", sinks={}, decisions=text)
            Publication(connection, decided.pipeline_id + _REMOVED).create(record)
            return True
        if (stored := records(connection).get(decided.pipeline_id)) is None:
            return False
        if (
            not stored.decisions
            or DECISIONS.validate_json(stored.decisions).revision < decided.revision
        ):
            record = stored.model_copy(update={"decisions": text})
            Publication(connection, decided.pipeline_id).write_record(record)
        return True
