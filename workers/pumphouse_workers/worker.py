"""A worker: one member in each group, so that a group that is down stops only its own pipelines."""

import logging
import threading
import time
from contextlib import suppress

from pumphouse import relocation
from pumphouse.cluster import Cluster
from pumphouse.errors import PumphouseError
from pumphouse.group import Group
from pumphouse_workers.job_runner import JobRunner
from pumphouse_workers.member import Member
from pumphouse_workers.settings import WorkerSettings

log = logging.getLogger(__name__)

_TOPOLOGY_SECONDS = 0.5
_LEAVE_SECONDS = 10


class Worker:
    def __init__(self, cluster: Cluster, settings: WorkerSettings, jobs: JobRunner) -> None:
        self._topology = cluster.topology
        self._settings = settings
        self._jobs = jobs
        self._members: dict[Group, Member] = {}
        self._threads: list[threading.Thread] = []
        self._failure: Exception | None = None
        self._leaving = False

    def leave(self) -> None:
        """Makes `run` hand every partition over and return. Safe in a signal handler."""
        self._leaving = True

    def run(self) -> None:
        self._join(self._topology.home)
        threading.Thread(target=self._follow_topology, name="topology", daemon=True).start()
        while not self._leaving:
            time.sleep(0.05)
        deadline = time.monotonic() + _LEAVE_SECONDS
        for member in list(self._members.values()):
            member.leave()
        for thread in list(self._threads):
            thread.join(max(0, deadline - time.monotonic()))
        self._jobs.stop()
        if self._failure:
            raise self._failure
        log.info("Worker %s has left the cluster", self._settings.id)

    def _join(self, group: Group) -> None:
        member = self._members[group] = Member(group, self._settings, lambda: self._load(group))
        thread = threading.Thread(target=self._run_member, args=[member], daemon=True)
        thread.start()
        self._threads.append(thread)

    def _run_member(self, member: Member) -> None:
        try:
            member.run()
        except Exception as error:
            self._failure, self._leaving = error, True

    def _load(self, group: Group) -> int:
        """Each group balances around those before it, so no two can undo each other's moves."""
        order = [each for each in list(self._members) if each is not self._topology.home]
        order = [self._topology.home, *sorted(order, key=lambda each: each.name)]
        earlier = order[: order.index(group)] if group in order else []
        return sum(member.load for each in earlier if (member := self._members.get(each)))

    def _follow_topology(self) -> None:
        while not self._leaving:
            # Members report a Redis that is down.
            with suppress(PumphouseError):
                groups = set(self._topology.groups().values())
                for group in groups - self._members.keys():
                    self._join(group)
                for group in self._members.keys() - groups:
                    self._members.pop(group).leave()
                relocation.settle(self._topology)
                self._jobs.start_if_needed()
            time.sleep(_TOPOLOGY_SECONDS)
