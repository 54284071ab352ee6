"""Erases what sinks and their dead letters got of a column before it had a rule."""

from collections.abc import Iterator
from dataclasses import replace

from pumphouse.changes import Chunk
from pumphouse.cluster import Cluster
from pumphouse.monitoring.status import PipelineStatus
from pumphouse.names import spelt
from pumphouse.progress import ClearColumns
from pumphouse_ops.operations import backfill, filter_changes, records
from pumphouse_ops.operations.check import Checked
from pumphouse_workers import connectors
from pumphouse_workers.dead_letters.store import DeadLetter, DeadLetterStore
from pumphouse_workers.events import plain
from pumphouse_workers.events.event import Event
from pumphouse_workers.transforms.chain import TransformChain
from pumphouse_workers.transforms.column_rules import ColumnRules


def old_values(cluster: Cluster, checked: Checked, stored: PipelineStatus | None) -> Iterator[str]:
    """Yield a line for each place that keeps values which the file newly hides."""
    if not (stored and stored.spec and checked.changes_settings):
        return
    for sink in sorted(checked.spec.sinks.keys() & stored.spec.sinks.keys()):
        label, spec = f"Sink {sink} of {checked.name}", checked.spec.sinks[sink]
        connector = connectors.for_sink(spec, cluster.secrets)
        hidden = (
            {}
            if connector.capabilities.takes_events
            else filter_changes.newly_hidden(checked, sink)
        )
        for table, columns in hidden.items():
            yield f"{label} still has the old values of {table}: {', '.join(map(spelt, columns))}."
        with connector.records(stored.id, sink) as kept:
            dead_letter_store = kept.dead_letter_store if kept else None
            if dead_letter_store and (
                count := sum(1 for _ in _ruled_letters(cluster, checked, sink, dead_letter_store))
            ):
                yield f"{label} has values that a rule now hides in {count:,} of its dead letters."


def clear(cluster: Cluster, checked: Checked, stored: PipelineStatus) -> None:
    """For a pipeline that has been applied. A sink's delivery erases its columns."""
    for sink in checked.spec.sinks:
        with records.of(cluster, stored, sink) as kept:
            if dead_letter_store := kept.dead_letter_store:
                for letter, event in _ruled_letters(cluster, checked, sink, dead_letter_store):
                    dead_letter_store.put(letter, event, plain.encode(checked.name, event)[1])
            if columns := filter_changes.hidden(checked, sink):
                kept.store_commands([ClearColumns(columns)])
        backfill.restart(cluster.admin, checked.name, sink, "its old values are being cleared")


def _ruled_letters(
    cluster: Cluster, checked: Checked, sink: str, dead_letter_store: DeadLetterStore
) -> Iterator[tuple[DeadLetter, Event]]:
    """Yield each dead letter that has a value which a rule hides, as it is without that value."""
    chain = TransformChain.for_sink(checked.spec.sinks[sink], cluster.secrets)
    for letter in dead_letter_store.letters():
        if (event := dead_letter_store.event(letter.id)) is None:
            continue
        rules = ColumnRules(checked.spec, checked.bindings)
        rows = [row for row in (event.old, event.new) if row]
        chunk = rules.fit_chunk(Chunk(event.table, "", None, None, rows))
        if chunk is None:
            continue
        chunk = chain.chunk(chunk)
        if list(chunk.rows) != rows:
            old, new = event.old and chunk.rows[0], event.new and chunk.rows[-1]
            event = event._replace(table=chunk.table, old=old, new=new)
            is_masked = any(chunk.table.columns[at].masked for at in chunk.table.key)
            key_names = () if is_masked else letter.key_names
            keys = event.keys if is_masked else letter.keys
            # The sink's own words about a row may quote it.
            yield replace(letter, key_names=key_names, keys=keys, detail=""), event
