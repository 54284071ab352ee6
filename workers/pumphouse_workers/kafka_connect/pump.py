"""The pump of a connector's partition: it looks, and has its own worker send what is due."""

import threading
import time
from functools import partial

from pumphouse.coordination import jobs
from pumphouse.coordination.group import Group
from pumphouse.external import commands
from pumphouse.external.commands import ConnectorRecord
from pumphouse.external.connect import Seen
from pumphouse.external.specs import ConnectorSpec
from pumphouse.monitoring.status import OwnerStatus
from pumphouse.session import Claim, Session
from pumphouse_workers.kafka_connect import sending
from pumphouse_workers.kafka_connect.client import ConnectClient
from pumphouse_workers.runtime.runner_control import Pulse
from pumphouse_workers.runtime.settings import Equipment

_LOOK_SECONDS, _BUSY_LOOK_SECONDS = 3.0, 0.3
#: A job that has not begun by then may have been lost.
_JOB_SECONDS = 5


def watch(session: Session, claim: Claim, home: Group, equipment: Equipment, pulse: Pulse) -> None:
    spec, woken = ConnectorSpec.model_validate_json(claim.service), threading.Event()
    pulse.interrupt = woken.set
    argument = {"partition": str(session.partition), "nonce": session.token.nonce}
    enqueued_for, enqueued_at = None, 0.0
    while not pulse.stopping:
        woken.clear()
        seen = ConnectClient(spec, equipment.settings.secrets).look()
        record = equipment.registry.change(
            session.partition.pipeline,
            ConnectorRecord,
            partial(_advance, spec, seen, equipment.registry.run()),
            session,
        )
        pulse.report(session, OwnerStatus("running"))
        command = record.command
        is_new = command != enqueued_for or time.monotonic() - enqueued_at > _JOB_SECONDS
        if is_new and commands.is_due(spec, record, time.time()):
            jobs.enqueue(home, jobs.own_queue(equipment.settings.id), sending.JOB, argument)
            enqueued_for, enqueued_at = command, time.monotonic()
        is_busy = command and command.state in ("queued", "sending", "sent")
        with pulse.waiting_for_work():
            woken.wait(_BUSY_LOOK_SECONDS if is_busy else _LOOK_SECONDS)


def _advance(spec: ConnectorSpec, seen: Seen, run: str, record: ConnectorRecord) -> ConnectorRecord:
    record.note_run(run, time.time())
    commands.advance(spec, record, seen, time.time())
    return record
