"""A worker: one member in each group, so that a group that is down stops only its own pipelines."""

import logging
import os
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from pumphouse import __version__
from pumphouse.cluster import Cluster
from pumphouse.coordination import relocation
from pumphouse.coordination.group import Group
from pumphouse.coordination.keys import HOME
from pumphouse.errors import PumphouseError, Transient
from pumphouse.monitoring.status import WorkerStatus
from pumphouse_workers.functions.pool import Pool
from pumphouse_workers.runtime.job_runner import JobRunner
from pumphouse_workers.runtime.leases import LeaseManager
from pumphouse_workers.runtime.settings import WorkerContext, WorkerSettings
from pumphouse_workers.runtime.unexpected import logging_unexpected

log = logging.getLogger(__name__)

_TOPOLOGY_SECONDS = 0.5
_LEAVE_SECONDS = 10
_LOAD_SECONDS = 2


class Worker:
    def __init__(
        self, cluster: Cluster, settings: WorkerSettings, jobs: Sequence[JobRunner], pool: Pool
    ) -> None:
        self._topology = cluster.topology
        self._settings = settings
        self._jobs = jobs
        self._worker_context = WorkerContext(
            settings, cluster.queues, pool, cluster.registry, cluster.admin
        )
        self._status = WorkerStatus(
            settings.id,
            os.getpid(),
            socket.gethostname(),
            __version__,
            functions=tuple(pool.functions),
        )
        self._managers: dict[str, tuple[LeaseManager, threading.Thread]] = {}
        self._failure: Exception | None = None
        self._leaving = False

    def leave(self) -> None:
        """Makes `run` hand every partition over and return. Safe in a signal handler."""
        self._leaving = True

    def run(self) -> None:
        self._prepare()
        self._join(self._topology.home)
        threading.Thread(target=self._follow_topology, name="topology", daemon=True).start()
        while not self._leaving:
            self._measure_load()
        deadline = time.monotonic() + _LEAVE_SECONDS
        managers = list(self._managers.values())
        for manager, _ in managers:
            manager.leave()
        for _, thread in managers:
            thread.join(max(0, deadline - time.monotonic()))
        for runner in self._jobs:
            runner.stop()
        self._worker_context.pool.stop()
        if self._failure:
            raise self._failure
        log.info("Worker %s has left the cluster", self._settings.id)

    def _prepare(self) -> None:
        """Waits for Redis, which may have gone since it was first reached."""
        while not self._leaving:
            with suppress(Transient):
                self._declare_functions(replace=True)
                if self._status.functions:
                    self._worker_context.pool.sweep()
                return
            time.sleep(_TOPOLOGY_SECONDS)

    def _measure_load(self) -> None:
        began, used = time.monotonic(), time.process_time()
        while not self._leaving and time.monotonic() - began < _LOAD_SECONDS:
            time.sleep(0.05)
        share = (time.process_time() - used) / max(time.monotonic() - began, 0.05)
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes
        self._status = replace(
            self._status, cpu_percent=round(100 * share, 1), peak_memory_bytes=peak
        )

    def _join(self, group: Group) -> None:
        manager = LeaseManager(group, self._worker_context, lambda: self._status_in(group.name))
        thread = threading.Thread(target=self._run_manager, args=[manager], daemon=True)
        self._managers[group.name] = (manager, thread)
        thread.start()

    def _run_manager(self, manager: LeaseManager) -> None:
        try:
            manager.run()
        except Exception as error:
            self._failure, self._leaving = error, True

    def _status_in(self, group: str) -> WorkerStatus:
        """Each group balances around those before it, so no two can undo each other's moves."""
        managers = {name: manager for name, (manager, _) in list(self._managers.items())}
        earlier = [name for name in managers if (name != HOME, name) < (group != HOME, group)]
        load = sum(managers[name].load for name in earlier)
        return replace(self._status, drained=managers[HOME].drained, load_elsewhere=load)

    def _follow_topology(self) -> None:
        chores: list[Callable[[], object]] = [
            lambda: self._match_managers(self._topology.groups()),
            lambda: relocation.settle(self._topology),
            *(runner.start_if_needed for runner in self._jobs),
            lambda: self._declare_functions(replace=False),
        ]
        while not self._leaving:
            for chore in chores:
                # Members report a Redis that is down.
                with suppress(PumphouseError), logging_unexpected(log):
                    chore()
            time.sleep(_TOPOLOGY_SECONDS)

    def _declare_functions(self, replace: bool) -> None:
        """Again and again, since Redis may lose them. The worker that started last has the word."""
        queues = self._worker_context.queues
        for name, settings in self._worker_context.pool.functions.items():
            queues.declare(queues.of_function(name, settings.store), replace)

    def _match_managers(self, groups: dict[str, Group]) -> None:
        """A group with a new URL may be the same Redis, so its old member must be gone first."""
        for name, (manager, thread) in list(self._managers.items()):
            if groups.get(name) is not manager.group:
                manager.leave()
            if name != HOME and not thread.is_alive():
                del self._managers[name]
        for name in groups.keys() - self._managers.keys():
            self._join(groups[name])
