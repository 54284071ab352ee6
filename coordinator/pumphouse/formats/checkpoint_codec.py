"""Encodes a sink's checkpoint, commands and schema history as the fields of one hash."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import TypeAlias

from pumphouse.formats import JsonCodec, stored
from pumphouse.positions import Position
from pumphouse.progress import COMMAND, TABLE_STATE, Checkpoint, CheckpointDelta, SinkCommand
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
        list(map(COMMAND.validate_json, _values(fields, "order:"))),
        fields.get("resume", ""),
    )


def schema_log(fields: Fields) -> list[LoggedChange]:
    return list(map(_LOGGED.validate_json, _values(_upgraded(fields), "change:")))


def command_fields(commands: Sequence[SinkCommand]) -> dict[str, str]:
    return {f"order:{command.id}": COMMAND.dump_text(command) for command in commands}


def changed_fields(position: Position, delta: CheckpointDelta) -> tuple[dict[str, str], list[str]]:
    """Return the fields that one commit sets, and the names of those that it deletes."""
    version = str(stored.FLAT_CHECKPOINT.version)
    fields = {"format": version, "position": position, "resume": delta.resume}
    for name, state in delta.tables.items():
        fields[f"table:{name}"] = TABLE_STATE.dump_text(state)
    for number, applied in enumerate(delta.schema_changes):
        logged = LoggedChange(datetime.now(UTC), applied.approved_by, applied.change)
        fields[f"change:{position}:{number:06}"] = _LOGGED.dump_text(logged)
    return fields, [f"order:{command_id}" for command_id in delta.finished_commands]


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
