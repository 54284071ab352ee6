"""Rebuilds a table from all that a sink under test was sent, with the reference consumer."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any, TypeAlias

from pumphouse.consumer import Consumer

Record: TypeAlias = dict[str, Any]


def fold(changes: Iterable[Record], table: str, in_order: bool = False) -> list[Record]:
    """Return the table's rows as they are once its backfills have ended.

    Unless the events are `in_order` of arrival, they are sorted, as for partitions read apart.
    """
    events = [each for each in changes if each["table"] == table]
    if not in_order:
        # A change of key may be an update and then a delete, at one position.
        events.sort(key=lambda each: (each["position"], each["op"] == "delete"))
    if events and not any(each["op"] == "copied" for each in events):
        # Its transport takes no table events, so nothing says that the last backfill has ended.
        events.append(max(events, key=itemgetter("position")) | {"op": "copied"})
    consumer = Consumer()
    for event in events:
        consumer.apply(event)
    return consumer.rows(table)
