"""Keeps checkpoints, commands and decisions in one table of a `TargetDatabase`.

Each row is a text field, named by a scope and a name. The scopes are:

- `checkpoint PIPELINE_ID SINK`: the fields of `checkpoint_codec`, `token` and `pipeline`.
- `backfills PIPELINE_ID SINK`: by source table, the id of a backfill that must end with a sweep.
- `decisions PIPELINE SINK`: operators' decisions, by pipeline id.
- `owners`: by target, the `TargetOwner` that writes to it.
- `leftovers`: by target, `migration.Plan.leftovers`.
- `locks`: by scope, a row that a transaction writes before it reads or changes that scope.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from pumphouse.errors import Blocked
from pumphouse.fencing import FencedOut, Token
from pumphouse.formats import checkpoint_codec
from pumphouse.positions import Position
from pumphouse.progress import Checkpoint, CheckpointDelta, Phase, SinkCommand, TableState
from pumphouse.schema import LoggedChange
from pumphouse.tables import Column, Table
from pumphouse_workers.protocols import ConnectorContext
from pumphouse_workers.stores.fencing import fenced
from pumphouse_workers.tables.database import CreateTable, Target, TargetDatabase

STATE_TABLE = "_pumphouse_state"
OWNERS, LEFTOVERS = "owners", "leftovers"


class StateTable:
    """Reads and writes the fields, in the connection's open transaction."""

    def __init__(self, database: TargetDatabase) -> None:
        self._database = database
        names = ("scope", "name", "value")
        columns = {name: database.type_of(Column(name, "text")) for name in names}
        self._target = Target(STATE_TABLE, columns, names[:2])

    def install(self) -> None:
        """Create the table, and commit, unless it exists."""
        if self._database.describe(STATE_TABLE) is None:
            self._database.alter(self._target, CreateTable())
        self._database.commit()

    def lock(self, scope: str) -> None:
        """Exclude every other transaction that locks the scope, until this one ends."""
        # A new value each time, since a database may skip a write that changes nothing.
        self.write("locks", {scope: secrets.token_hex(8)})

    def read_all(self) -> defaultdict[str, dict[str, str]]:
        """Return every field, by scope and name. Empty if the table does not exist."""
        scopes: defaultdict[str, dict[str, str]] = defaultdict(dict)
        if self._database.describe(STATE_TABLE):
            for scope, name, value in self._database.scan(self._target):
                scopes[scope][name] = value
        return scopes

    def read(self, scope: str, *names: str) -> list[str | None]:
        rows = self._database.lookup(self._target, [(scope, name) for name in names])
        return [row[2] if row else None for row in rows]

    def write(self, scope: str, fields: Mapping[str, str]) -> None:
        if fields:
            self._database.upsert(self._target, [(scope, *field) for field in fields.items()])

    def release_columns(self, target: str, table: Table) -> None:
        """List a target's columns as leftovers, so that a later exclusion can still erase them."""
        (stored,) = self.read(LEFTOVERS, target)
        written = {column.name: column.name for column in table.columns}
        self.write(LEFTOVERS, {target: json.dumps(json.loads(stored or "{}") | written)})

    def delete(self, scope: str, names: Collection[str]) -> None:
        if names:
            self._database.delete(self._target, [(scope, name) for name in names])


class TargetOwner(NamedTuple):
    """The sink and the source table that write to a target. It is stored as a JSON array."""

    pipeline_id: str
    pipeline: str
    sink: str
    source: str
    #: The table is no longer captured, so another may take the target.
    retired: bool

    @classmethod
    def decode(cls, text: str) -> "TargetOwner":
        return cls(*json.loads(text))

    def refusal(self, target: str) -> Blocked:
        return Blocked(
            "target_taken",
            f"Table {target} at the sink is already written by sink {self.sink} of pipeline "
            f"{self.pipeline}, from {self.source}.",
            'Give one of them another `target`, such as "{pipeline}.{table}".',
        )


def owner_key(target: str) -> str:
    """Return a target's name in `OWNERS`. Many databases ignore the case of a table's name."""
    return target.casefold()


def checkpoint_scope(pipeline_id: str, sink: str) -> str:
    return f"checkpoint {pipeline_id} {sink}"


def backfills_scope(pipeline_id: str, sink: str) -> str:
    return f"backfills {pipeline_id} {sink}"


def token_of(fields: Mapping[str, str]) -> Token | None:
    return Token(*json.loads(fields["token"])) if "token" in fields else None


def _owned(owners: Mapping[str, str], pipeline_id: str, sink: str) -> dict[str, str]:
    """Return the source table of each target that this sink owns."""
    decoded = {target: TargetOwner.decode(text) for target, text in owners.items()}
    return {
        target: owner.source
        for target, owner in decoded.items()
        if (owner.pipeline_id, owner.sink) == (pipeline_id, sink)
    }


class FencedCheckpoint:
    """One owner's checkpoint, which is written in the same transaction as the data."""

    def __init__(
        self, state: StateTable, context: ConnectorContext, target_of: Callable[[Table], str]
    ) -> None:
        self._target_of = target_of
        self._state = state
        self._context = context
        self._sink = context.sink or ""
        self._scope = checkpoint_scope(context.pipeline_id, self._sink)
        token = context.token
        self._token = json.dumps([token.placement, token.epoch, token.nonce])
        self._position: Position | None = None

    def fence(self) -> Checkpoint:
        """Store our fencing token, so that no earlier owner can commit, and return the checkpoint.

        Raises `FencedOut` if a later owner's token is there. A table whose `target` has changed is
        left out, and so is backfilled as a new one.
        """
        state, context = self._state, self._context
        state.lock(self._scope)
        state.lock(OWNERS)
        scopes = state.read_all()
        checkpoint = checkpoint_codec.checkpoint(scopes[self._scope])
        stored = token_of(scopes[self._scope])
        if stored and not context.token.may_replace(stored):
            raise FencedOut(stored)
        # The last owner of a sink that was removed must not create its checkpoint again.
        context.confirm()
        state.write(self._scope, {"token": self._token, "pipeline": context.pipeline})
        self._position = checkpoint.position

        owned = _owned(scopes[OWNERS], context.pipeline_id, self._sink)
        for name, table_state in list(checkpoint.tables.items()):
            target = owner_key(self._target_of(table_state.table))
            if owned.get(target) == name:
                del owned[target]
            else:
                del checkpoint.tables[name]
                state.delete(self._scope, [f"table:{name}"])
        state.delete(OWNERS, owned)
        return checkpoint

    def begin(self) -> None:
        """Start a transaction. Raises unless the token and the position are still ours."""
        self._state.lock(self._scope)
        if self._state.read(self._scope, "token", "position") != [self._token, self._position]:
            raise fenced()

    def advance(self, position: Position, delta: CheckpointDelta) -> None:
        """Store the position and the delta. Raises `Blocked` if a target has another owner."""
        fields, finished_commands = checkpoint_codec.changed_fields(position, delta)
        self._state.write(self._scope, fields)
        self._state.delete(self._scope, finished_commands)
        self._position = position
        # Retired tables go first, since another table may be taking their target.
        for table_state in sorted(delta.tables.values(), key=lambda s: s.phase != Phase.RETIRED):
            self._claim(self._target_of(table_state.table), table_state)

    def _claim(self, target: str, table_state: TableState) -> None:
        context, key = self._context, owner_key(target)
        retired, source = table_state.phase is Phase.RETIRED, table_state.table.qualified
        claim = TargetOwner(context.pipeline_id, context.pipeline, self._sink, source, retired)
        if not retired and self._state.read(OWNERS, key) == [json.dumps(claim)]:
            return
        self._state.lock(OWNERS)
        (stored,) = self._state.read(OWNERS, key)
        owner = TargetOwner.decode(stored) if stored else claim
        if owner.retired or owner._replace(retired=retired) == claim:
            self._state.write(OWNERS, {key: json.dumps(claim)})
        elif not retired:
            raise owner.refusal(target)


class StateRecords:
    """The `SinkRecords` of a sink that keeps its state in a `StateTable`."""

    dead_letter_store = None

    def __init__(self, database: TargetDatabase, pipeline_id: str, sink: str) -> None:
        self._database = database
        self._state = StateTable(database)
        self._key = pipeline_id, sink
        self._scope = checkpoint_scope(pipeline_id, sink)

    def store_commands(self, commands: Sequence[SinkCommand]) -> None:
        self._state.install()
        self._state.write(self._scope, checkpoint_codec.command_fields(commands))
        self._database.commit()

    def schema_log(self) -> list[LoggedChange]:
        return checkpoint_codec.schema_log(self._state.read_all()[self._scope])

    def forget(self) -> None:
        """Delete the checkpoint, and give its targets up. The schema history stays."""
        if self._database.describe(STATE_TABLE) is None:
            return
        state, backfills = self._state, backfills_scope(*self._key)
        state.lock(self._scope)
        state.lock(OWNERS)
        scopes = state.read_all()
        history = ("change:", "format")
        state.delete(self._scope, [n for n in scopes[self._scope] if not n.startswith(history)])
        state.delete(backfills, scopes[backfills])
        owned = _owned(scopes[OWNERS], *self._key)
        tables = checkpoint_codec.checkpoint(scopes[self._scope]).tables
        for target, source in owned.items():
            if source in tables and tables[source].has_target:
                state.release_columns(target, tables[source].table)
        state.delete(OWNERS, owned)
        self._database.commit()
