"""Drives a table sink directly, so that a test decides where batches and commits fall."""

from types import SimpleNamespace

from pumphouse import Token
from pumphouse.changes import NULL, Batch, row_of
from pumphouse.secrets import Secrets
from pumphouse.specs import SinkSpec
from pumphouse_workers import connectors
from pumphouse_workers.protocols import ConnectorContext
from tests.support.samples import ITEMS, at


def connector(url, **options):
    return connectors.for_sink(SinkSpec(url=url, **options), Secrets())


def context(epoch=1):
    """Return a context for the sink `replica` of the pipeline `shop`, with an endless lease."""
    heartbeat = SimpleNamespace(beat=lambda: None)
    return ConnectorContext(
        "shop", "0123", "replica", Token(1, epoch, "a"), lambda: None, heartbeat, None, None
    )


def row(*values):
    texts = (value if isinstance(value, bytes) else str(value).encode() for value in values)
    return row_of([NULL if text == b"None" else text for text in texts])


def transaction(number, *changes, table=ITEMS):
    """Return a batch of one transaction. Each change is (op, old row, new row)."""
    numbered = [(op, 0, ordinal, old, new) for ordinal, (op, old, new) in enumerate(changes, 1)]
    return Batch(at(number - 1), at(number), {0: table}, [(at(number - 1), 7, 0, numbered)])
