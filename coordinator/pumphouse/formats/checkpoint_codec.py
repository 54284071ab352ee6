"""A sink's checkpoint, orders and schema history as the fields of one hash."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TypeAlias

from pumphouse.formats import JsonCodec, stored
from pumphouse.positions import Position
from pumphouse.progress import ORDER, TABLE_STATE, Bookkeeping, Checkpoint, Order
from pumphouse.schema import LoggedChange

Fields: TypeAlias = Mapping[str, str]

_LOGGED = JsonCodec[LoggedChange](LoggedChange, stored.LOGGED_CHANGE)


def decoded(fields: Mapping[bytes, bytes]) -> Fields:
    return {name.decode(): value.decode() for name, value in fields.items()}


def checkpoint(fields: Fields) -> Checkpoint:
    fields = _upgraded(fields)
    states = map(TABLE_STATE.validate_json, _values(fields, "table:"))
    return Checkpoint(
        fields.get("position"),
        {state.table.qualified: state for state in states},
        list(map(ORDER.validate_json, _values(fields, "order:"))),
        fields.get("resume", ""),
    )


def schema_log(fields: Fields) -> list[LoggedChange]:
    return list(map(_LOGGED.validate_json, _values(_upgraded(fields), "change:")))


def order_fields(orders: Sequence[Order]) -> dict[str, str]:
    return {f"order:{order.id}": ORDER.dump_text(order) for order in orders}


def changed_fields(
    position: Position, bookkeeping: Bookkeeping
) -> tuple[dict[str, str], list[str]]:
    """What one commit sets, and what it deletes."""
    version = str(stored.FLAT_CHECKPOINT.version)
    fields = {"format": version, "position": position, "resume": bookkeeping.resume}
    for name, state in bookkeeping.tables.items():
        fields[f"table:{name}"] = TABLE_STATE.dump_text(state)
    for number, applied in enumerate(bookkeeping.schema_changes):
        logged = LoggedChange(datetime.now(UTC), applied.approved_by, applied.change)
        fields[f"change:{position}:{number:06}"] = _LOGGED.dump_text(logged)
    return fields, [f"order:{order_id}" for order_id in bookkeeping.finished_orders]


def _upgraded(fields: Fields) -> Fields:
    version = fields.get("format", "1")
    fields = stored.FLAT_CHECKPOINT.upgrade(
        fields, int(version) if version.isdecimal() else version
    )
    keys = ("".join(name.partition(":")[:2]) for name in fields)
    stored.FLAT_CHECKPOINT.check_keys(keys, "Checkpoint")
    return fields


def _values(fields: Fields, prefix: str) -> Iterator[str]:
    return (fields[name] for name in sorted(fields) if name.startswith(prefix))
