"""A worker: says that it lives, keeps its leases, and takes or gives up partitions.

Its loop calls nothing but Redis, so no source or sink can delay a renewal.
"""

import logging
import os
import socket
import time
from dataclasses import replace

from pumphouse import __version__
from pumphouse.errors import Blocked, PumphouseError, Transient
from pumphouse.group import Group, Holding
from pumphouse.session import Session, renew_all
from pumphouse.status import OwnerStatus, WorkerStatus
from pumphouse_workers.balance import assign
from pumphouse_workers.settings import WorkerSettings
from pumphouse_workers.tenure import Tenure

log = logging.getLogger(__name__)

# A dead worker is noticed within this time.
_HEARTBEAT_SECONDS = 0.1
_SURVEY_SECONDS = 1.0
_RENEWALS_PER_LEASE = 4
_STALLED_SECONDS = 10
_LEAVE_SECONDS = 10


class Worker:
    def __init__(self, group: Group, settings: WorkerSettings) -> None:
        self._group = group
        self._settings = settings
        self._me = WorkerStatus(settings.id, os.getpid(), socket.gethostname(), __version__)
        self._presence = group.presence()
        self._tenures: dict[str, Tenure] = {}
        self._workers: dict[str, WorkerStatus] = {}
        self._leave_by: float | None = None
        self._renew_at = self._survey_at = 0.0
        self._trouble: str | None = None
        self._idle = False

    def leave(self) -> None:
        """Makes `run` hand every partition over and return. Safe in a signal handler."""
        self._leave_by = self._leave_by or time.monotonic() + _LEAVE_SECONDS

    def run(self) -> None:
        with self._presence:
            self._group.heartbeat(self._me, self._presence, self._settings.lease_seconds)
            log.info("Worker %s has joined the cluster", self._me.id)
            while not self._leave_by or (self._tenures and time.monotonic() < self._leave_by):
                try:
                    self._tick()
                except (Transient, Blocked) as error:
                    self._note_trouble(error)
                    time.sleep(_HEARTBEAT_SECONDS)
        log.info("Worker %s has left the cluster", self._me.id)

    def _tick(self) -> None:
        self._drop_ended()
        self._heartbeat()
        now = time.monotonic()
        if now >= self._renew_at:
            self._renew()
            self._renew_at = now + self._settings.lease_seconds / _RENEWALS_PER_LEASE
        if now >= self._survey_at:
            self._rebalance(self._group.survey())
            self._survey_at = now + _SURVEY_SECONDS
        if self._trouble:
            log.info("Redis answers again")
            self._trouble = None

        news = self._presence.wait(_HEARTBEAT_SECONDS)
        if "" in news:
            self._survey_at = 0
        for pipeline in news:
            if tenure := self._tenures.get(f"{pipeline}/capture"):
                tenure.pulse.notify()

    def _note_trouble(self, error: PumphouseError) -> None:
        if error.code != self._trouble:
            log.warning("%s", error)
        self._trouble = error.code

    def _drop_ended(self) -> None:
        for partition, tenure in list(self._tenures.items()):
            if tenure.over:
                tenure.pulse.stop("its lease was lost")
                del self._tenures[partition]
                self._survey_at = min(self._survey_at, time.monotonic() + _HEARTBEAT_SECONDS)

    def _heartbeat(self) -> None:
        me = replace(self._me, leaving=self._leave_by is not None)
        workers = self._group.heartbeat(me, self._presence, self._settings.lease_seconds)
        if me.id not in workers:
            self._presence.subscribe()
        if workers != self._workers:
            self._workers, self._survey_at = workers, 0
        if me.leaving:
            for tenure in self._tenures.values():
                tenure.pulse.stop(f"{me.id} was told to stop")

    def _renew(self) -> None:
        statuses: dict[Session, OwnerStatus | None] = {}
        for partition, tenure in list(self._tenures.items()):
            silent_seconds = time.monotonic() - tenure.pulse.last_beat
            if tenure.session is None:
                continue
            if silent_seconds > self._settings.stuck_seconds:
                log.warning("%s is stuck, and its lease is left to run out", partition)
                self._tenures.pop(partition).pulse.stop("it was stuck")
            elif silent_seconds > _STALLED_SECONDS:
                peer = "sink" if tenure.session.partition.sink else "source"
                message = f"The {peer} has not answered for {silent_seconds:.0f} s."
                statuses[tenure.session] = OwnerStatus("retrying", message, "stalled")
            else:
                statuses[tenure.session] = tenure.pulse.status
        renew_all(statuses)

    def _rebalance(self, holdings: dict[str, Holding]) -> None:
        if self._idle != (not holdings):
            self._idle = not holdings
            if self._idle:
                log.info("Redis holds no pipeline. Store one with: pumphouse apply FILE")
        takers = [worker.id for worker in self._workers.values() if not worker.leaving]
        plan = assign(takers, {partition: held.owner for partition, held in holdings.items()})

        for partition, tenure in self._tenures.items():
            held = holdings.get(partition)
            if tenure.claim is None:
                continue
            if held is None or held.epoch != tenure.claim.token.epoch:
                self._renew_at = 0
            elif held.paused != tenure.claim.paused:
                tenure.pulse.stop("it was paused" if held.paused else "it was resumed")
            elif plan.get(partition, self._me.id) != self._me.id:
                tenure.pulse.stop(f"the balancer moved it to {plan[partition]}")

        for partition, held in holdings.items():
            mine = plan.get(partition) == self._me.id and not self._leave_by
            if mine and partition not in self._tenures and (held.owner is None or held.unconfirmed):
                self._tenures[partition] = Tenure(
                    partition, self._group, self._presence, self._settings
                )
