"""A connector's one record: what was seen, its one command, and its journal. No I/O.

A command goes one way: awaiting approval, queued, sending, sent, and then done, failed or dropped.
A failed attempt puts it back among the queued, within its bound.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pydantic import BaseModel

from pumphouse.coordination.keys import plain_name
from pumphouse.errors import PumphouseError
from pumphouse.external import connect
from pumphouse.external.connect import Action, Plan, Seen
from pumphouse.external.specs import ConnectorSpec
from pumphouse.monitoring.health import Cause, Health

State: TypeAlias = Literal[
    "awaiting_approval", "queued", "sending", "sent", "done", "failed", "dropped"
]
Answer: TypeAlias = Literal["accepted", "busy", "rejected", "unknown"]

JOURNAL_LENGTH = 200
CLUSTER = "the cluster"
_HOUR = 3600
_SENDING_SECONDS, _EFFECT_SECONDS = 30, 60


class Command(BaseModel):
    """An action on a connector, and how far it has come."""

    action: Action
    fingerprint: str
    lines: list[str]
    by: str
    automatic: bool = False
    state: State = "queued"
    #: When it came into that state.
    at: float = 0
    attempts: int = 0
    detail: str = ""

    @property
    def is_over(self) -> bool:
        return self.state in ("done", "failed", "dropped")


class Entry(BaseModel):
    """One line of a connector's journal."""

    at: float
    action: str
    fingerprint: str
    #: Who began it.
    by: str
    automatic: bool
    attempt: int
    outcome: str
    detail: str


class ConnectorRecord(BaseModel):
    """All that Redis keeps about a connector, besides its settings."""

    format: Literal[1] = 1
    seen: Seen | None = None
    command: Command | None = None
    journal: list[Entry] = []
    #: The journal lacks nothing since then. None until something has been written.
    whole_since: float | None = None
    #: The run of Redis in which it was last looked at.
    run: str = ""

    def note_run(self, run: str, now: float) -> None:
        """Note the run of Redis. In a new one, drop any command that may have been sent already.

        After a restart or a failover, Redis may have forgotten what was last sent.
        """
        if self.run not in ("", run):
            self.whole_since = now
            if self.command and self.command.state in ("queued", "sending"):
                self.move("dropped", "Redis was restarted, so it may have been sent already.", now)
        self.run = run

    def move(self, state: State, detail: str, now: float) -> None:
        """Put the command into `state`, and write that in the journal."""
        if command := self.command:
            command.state, command.detail, command.at = state, detail, now
            facts = command.model_dump(include={"action", "fingerprint", "by", "automatic"})
            self.write(
                Entry(at=now, attempt=command.attempts, outcome=state, detail=detail, **facts)
            )

    def write(self, entry: Entry) -> None:
        self.journal.append(entry)
        if len(self.journal) > JOURNAL_LENGTH:
            self.whole_since = max(self.whole_since or 0, self.journal.pop(0).at)


def request(spec: ConnectorSpec, record: ConnectorRecord, plan: Plan, by: str, now: float) -> bool:
    """Make a plan that changes something the current command. Returns False for a duplicate."""
    last = record.command
    if last and last.fingerprint == plan.fingerprint and not last.is_over:
        return False
    is_alike = last and (
        last.fingerprint == plan.fingerprint or last.action == plan.action == "restart"
    )
    if last and is_alike and last.state == "done" and now - last.at < spec.cooldown_seconds:
        raise PumphouseError(
            "cooldown",
            f"A {last.action} was done {now - last.at:.0f} s ago, and is not sent again so soon.",
            f"Try again once {spec.cooldown_seconds:g} s have passed.",
        )
    if last and last.state == "awaiting_approval":
        record.move("dropped", "Another command replaced it.", now)
    elif last and not last.is_over:
        raise PumphouseError(
            "command_running", f"Its {last.action} has not ended.", "Try again after it."
        )
    record.command = Command(
        action=plan.action,
        fingerprint=plan.fingerprint,
        lines=plan.lines,
        by=by,
        automatic=by == CLUSTER,
    )
    record.move(
        "awaiting_approval" if plan.needs_approval else "queued", "; ".join(plan.lines)[:500], now
    )
    return True


def approve(record: ConnectorRecord, fingerprint: str, by: str, now: float) -> None:
    command = record.command
    if not (
        command and command.state == "awaiting_approval" and command.fingerprint == fingerprint
    ):
        raise PumphouseError(
            "nothing_waits",
            f"No command with fingerprint {fingerprint[:80]} is waiting for approval.",
            "See: pumphouse connectors status",
        )
    record.move("queued", f"Approved by {by}.", now)


def approve_automation(record: ConnectorRecord, by: str, now: float) -> None:
    """Record that an operator accepts the journal as complete, so automation may resume."""
    record.write(
        Entry(
            at=now,
            action="automation",
            fingerprint="",
            by=by,
            automatic=False,
            attempt=0,
            outcome="approved",
            detail="",
        )
    )
    record.whole_since = 0


def is_due(spec: ConnectorSpec, record: ConnectorRecord, now: float) -> bool:
    command = record.command
    return bool(
        command
        and command.state == "queued"
        and (not command.attempts or now - command.at >= spec.cooldown_seconds)
    )


def begin(spec: ConnectorSpec, record: ConnectorRecord, seen: Seen, now: float) -> Command | None:
    """Check the command against `seen`, which must be fresh. Return it if it is to be sent."""
    record.seen, command = seen, record.command
    if command is None or not is_due(spec, record, now):
        return None
    plan = connect.plan(spec, seen, command.action, now)
    if plan.verdict == "no-op":
        record.move("done", "There was nothing to change.", now)
    elif seen.error:
        command.attempts += 1
        _retry(spec, record, seen.error, now)
    elif plan.fingerprint != command.fingerprint:
        record.move("dropped", "It would no longer do what was shown.", now)
    else:
        command.attempts += 1
        record.move("sending", "", now)
        return command
    return None


def answered(
    spec: ConnectorSpec, record: ConnectorRecord, answer: Answer, detail: str, now: float
) -> None:
    """Record Kafka Connect's answer to the command that is being sent."""
    command = record.command
    if command is None or command.state != "sending":
        return
    # Nothing shows whether a restart has happened, and a second one is not harmless.
    is_restart = command.action == "restart"
    if answer == "accepted":
        record.move("done" if is_restart else "sent", detail, now)
    elif answer == "rejected" or (answer == "unknown" and is_restart):
        record.move("failed", detail, now)
    else:
        _retry(spec, record, detail, now)


def _retry(spec: ConnectorSpec, record: ConnectorRecord, detail: str, now: float) -> None:
    is_last_attempt = record.command is None or record.command.attempts >= spec.max_attempts
    record.move("failed" if is_last_attempt else "queued", detail, now)


def advance(spec: ConnectorSpec, record: ConnectorRecord, seen: Seen, now: float) -> None:
    """Store a new observation, move the command on, and request a restart if one is due."""
    record.seen, command = seen, record.command
    if record.whole_since is None:
        record.whole_since = now
    if command and command.state == "sending" and now - command.at > _SENDING_SECONDS:
        answered(spec, record, "unknown", "The job that sent it reported no outcome.", now)
    elif (
        command
        and command.state == "sent"
        and connect.plan(spec, seen, command.action, now).verdict == "no-op"
    ):
        record.move("done", "", now)
    elif command and command.state == "sent" and now - command.at > _EFFECT_SECONDS:
        _retry(spec, record, "It was accepted, and has had no effect.", now)
    elif command and command.state == "awaiting_approval" and now - command.at > _HOUR:
        record.move("dropped", "Nobody approved it within an hour.", now)
    elif spec.restart_failed_tasks and seen.failed and not why_automation_stops(spec, record, now):
        plan = connect.plan(spec, seen, "restart", now)
        has_cooled_down = command is None or (
            command.is_over and now - command.at >= spec.cooldown_seconds
        )
        if has_cooled_down and plan.verdict == "would-change":
            request(spec, record, plan, CLUSTER, now)


def why_automation_stops(
    spec: ConnectorSpec, record: ConnectorRecord, now: float
) -> Literal["journal_short", "restarts_spent"] | None:
    """Return why no automatic restart may be sent now, or None if one may."""
    if record.whole_since is None or record.whole_since > now - _HOUR:
        return "journal_short"
    begun = [
        e
        for e in record.journal
        if e.automatic and e.at > now - _HOUR and e.outcome in ("done", "failed", "dropped")
    ]
    return "restarts_spent" if len(begun) >= spec.max_restarts_per_hour else None


@dataclass(frozen=True)
class ConnectorView:
    """A connector as operators see it."""

    mode: str
    drift: Literal["in-sync", "drifted", "unknown"]
    #: Of config, class, cluster and tasks.
    drifted: list[str]
    seen: Seen | None
    command: Command | None


def view(spec: ConnectorSpec, record: ConnectorRecord, now: float) -> ConnectorView:
    if record.seen is None or not connect.is_known(record.seen, now):
        return ConnectorView(spec.mode, "unknown", [], record.seen, record.command)
    kinds = sorted({kind for kind, _ in connect.drift(spec, record.seen)})
    return ConnectorView(
        spec.mode, "drifted" if kinds else "in-sync", kinds, record.seen, record.command
    )


def causes(where: str, spec: ConnectorSpec, record: ConnectorRecord, now: float) -> Iterator[Cause]:
    """Yield a connector's problems, in the order in which to act on them."""
    name, seen, command = plain_name(where), record.seen, record.command
    apply_file = "pumphouse apply FILE"

    def cause(code: str, text: str, next_step: str, severity: Health = "attention") -> Cause:
        return Cause(severity, code, where, text, next_step)

    def run(verb: str) -> str:
        """Return the command for `verb`, or `status` if the connector's mode forbids that."""
        may = spec.mode == "manage" or verb == "journal"
        return f"pumphouse connectors {verb if may else 'status'} {name}"

    def approval_of(what: str) -> str:
        return f"pumphouse connectors approve {name} {what} --by NAME"

    yield from (cause("out_of_policy", each, apply_file) for each in connect.violations(spec))
    if seen is None or not connect.is_known(seen, now):
        yield cause("connector_unknown", connect.why_unknown(seen), run("status"))
        return
    if command and command.state == "awaiting_approval":
        text = f"Its {command.action} waits for approval: {'; '.join(command.lines[:10])}."
        if spec.restart_failed_tasks:
            text += " Automatic restarts wait too."
        yield cause("approval_awaited", text, approval_of(command.fingerprint))
    elif command and command.state == "failed" and now - command.at < _HOUR:
        text = f"Its {command.action} failed. {command.detail}"
        yield cause("command_failed", text, run("journal"))
    for kind, text in connect.drift(spec, seen):
        if kind == "cluster":
            yield cause("drift_cluster", text, apply_file, "blocked")
        else:
            severity: Health = "blocked" if seen.state is None else "attention"
            yield cause(f"drift_{kind}", text, run("plan"), severity)
    if seen.failed:
        text = f"Failed: {', '.join(seen.failed)}."
        yield cause("connector_failed", text, run("restart"), "blocked")
    elif seen.state in ("PAUSED", "STOPPED"):
        yield cause("paused", f"It is {seen.state.lower()} in Kafka Connect.", run("resume"))
    elif seen.states - {"RUNNING", None}:
        yield cause("starting", "It or a task is not running yet.", run("status"))
    if not (spec.restart_failed_tasks and spec.mode == "manage"):
        return
    stopped = why_automation_stops(spec, record, now)
    if stopped == "journal_short":
        text = (
            "Automatic restarts are stopped: the journal is new or Redis was restarted, "
            "so it may not cover the last hour."
        )
        yield cause(stopped, text, approval_of("--automation"))
    elif stopped:
        text = f"Automatic restarts are stopped, after {spec.max_restarts_per_hour} in an hour."
        yield cause(stopped, text, run("journal"))
