"""The pump of a Kafka Connect connector's partition."""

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
from pumphouse_workers.runtime.runner_control import RunnerControl
from pumphouse_workers.runtime.settings import WorkerContext

_LOOK_SECONDS, _BUSY_LOOK_SECONDS = 3.0, 0.3
#: A job that has not begun by then may have been lost.
_JOB_SECONDS = 5


def watch(
    session: Session,
    claim: Claim,
    home: Group,
    worker_context: WorkerContext,
    control: RunnerControl,
) -> None:
    """Poll the connector and update its record until told to stop.

    A command that is due is sent by a job on this same worker, which shares this session's claim.
    """
    spec, woken = ConnectorSpec.model_validate_json(claim.service), threading.Event()
    control.interrupt = woken.set
    argument = {"partition": str(session.partition), "nonce": session.token.nonce}
    enqueued_for, enqueued_at = None, 0.0
    while not control.stopping:
        woken.clear()
        seen = ConnectClient(spec, worker_context.settings.secrets).look()
        record = worker_context.registry.change(
            session.partition.pipeline,
            ConnectorRecord,
            partial(_advance, spec, seen, worker_context.registry.redis_run_id()),
            session,
        )
        control.report(session, OwnerStatus("running"))
        command = record.command
        is_new = command != enqueued_for or time.monotonic() - enqueued_at > _JOB_SECONDS
        if is_new and commands.is_due(spec, record, time.time()):
            jobs.enqueue(home, jobs.own_queue(worker_context.settings.id), sending.JOB, argument)
            enqueued_for, enqueued_at = command, time.monotonic()
        is_busy = command and command.state in ("queued", "sending", "sent")
        with control.waiting_for_work():
            woken.wait(_BUSY_LOOK_SECONDS if is_busy else _LOOK_SECONDS)


def _advance(spec: ConnectorSpec, seen: Seen, run: str, record: ConnectorRecord) -> ConnectorRecord:
    record.note_run(run, time.time())
    commands.advance(spec, record, seen, time.time())
    return record
