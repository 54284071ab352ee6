"""Listing, status and administration. It follows the topology and cannot write as an owner."""

import hashlib
import secrets
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from pumphouse import connection
from pumphouse.errors import BadInput
from pumphouse.group import Group
from pumphouse.keys import Partition, check_name
from pumphouse.specs import DEFAULT_OUTBOX_MIB, PipelineSpec
from pumphouse.status import HistoryEvent, PipelineStatus, WorkerStatus, pipeline_status
from pumphouse.topology import Topology

_PAGE_SIZE = 100


def new_pipeline_id() -> str:
    return secrets.token_hex(8)


class Admin:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology

    def __repr__(self) -> str:
        return "<Admin>"

    def store(self, name: str, pipeline_id: str, spec: PipelineSpec, placement: int = 1) -> None:
        """Stores a pipeline for workers to run. Partitions whose settings change start again."""
        settings = {None: spec.source} | spec.sinks
        digests = {
            Partition(name, sink).role: hashlib.sha256(part.model_dump_json().encode()).hexdigest()
            for sink, part in settings.items()
        }
        self._declare(
            name, pipeline_id, placement, spec.model_dump_json(), digests, spec.outbox_mib
        )

    def declare(
        self, name: str, sinks: Sequence[str] = (), outbox_mib: int = DEFAULT_OUTBOX_MIB
    ) -> None:
        """Makes partitions for pumps of your own. Workers leave them alone."""
        stored = self.find(name)
        if stored and stored.spec:
            raise _name_taken(name)
        roles = [Partition(name, sink and check_name("sink", sink)).role for sink in (None, *sinks)]
        # The same for every caller, so that all copies of a program can declare at once.
        pipeline_id = hashlib.sha256(name.encode()).hexdigest()[:16]
        self._declare(name, pipeline_id, 1, "", dict.fromkeys(roles, "own"), outbox_mib)

    def forget(self, pipeline: PipelineStatus) -> None:
        """Deletes a pipeline's keys. Its slot and its sinks are the caller's to clean up."""
        self._run("forget", pipeline.name, id=pipeline.id)
        self._topology.forget(pipeline.name)

    def pause(self, partition: str) -> None:
        self._steer(partition, "pause")

    def resume(self, partition: str) -> None:
        self._steer(partition, "resume")

    def freeze(self, partition: str, cause: str = "it was frozen") -> None:
        """Ends the ownership at once, and refuses claims until `thaw`."""
        self._steer(partition, "freeze", cause=cause)

    def thaw(self, partition: str) -> None:
        self._steer(partition, "thaw")

    def revoke(self, partition: str, epoch: int, cause: str) -> None:
        """Ends `epoch` without asking its owner, if it still stands."""
        self._steer(partition, "revoke", epoch=epoch, cause=cause)

    def request_sync(self, name: str) -> int:
        """Asks capture for a marker. A sink whose report has this number has passed it."""
        return int(self._run("request_sync", name)["sync"])

    def find(self, name: str) -> PipelineStatus | None:
        group = self._topology.locate(check_name("pipeline", name))
        return next(self._describe(group, [name]), None)

    def pipelines(self) -> Iterator[PipelineStatus]:
        """Every pipeline, read a page at a time."""
        for group in self._topology.groups().values():
            start = "-"
            while names := self._page(group, start):
                yield from self._describe(group, names)
                start = f"({names[-1]}"

    def workers(self) -> list[WorkerStatus]:
        found: dict[str, WorkerStatus] = {}
        for group in self._topology.groups().values():
            found |= group.workers()
        return [found[name] for name in sorted(found)]

    def history(self, name: str, limit: int = 1000) -> list[HistoryEvent]:
        """A pipeline's latest changes of ownership, oldest first."""
        scripts = self._topology.locate(name).scripts
        key = scripts.keys.pipeline(name, "history")
        entries: Any = connection.call(lambda: scripts.client.xrevrange(key, count=limit))
        return [
            HistoryEvent(
                at=datetime.fromtimestamp(int(entry_id.split(b"-")[0]) / 1000, UTC),
                partition=f"{name}/{fields[b'role'].decode()}",
                epoch=int(fields[b"epoch"]),
                event=fields[b"event"].decode(),
                worker=fields[b"worker"].decode(),
                cause=fields[b"cause"].decode(),
            )
            for entry_id, fields in reversed(entries)
        ]

    def _declare(
        self,
        name: str,
        pipeline_id: str,
        placement: int,
        spec: str,
        digests: dict[str, str],
        outbox_mib: int,
    ) -> None:
        self._topology.place(name, self._topology.locate(check_name("pipeline", name)))
        reply = self._run(
            "declare",
            name,
            id=pipeline_id,
            placement=placement,
            spec=spec,
            digests=digests,
            limit=outbox_mib * 1024 * 1024,
        )
        if reply.get("taken"):
            raise _name_taken(name)

    def _steer(self, partition: str, action: str, **arguments: Any) -> None:
        parsed = Partition.parse(partition)
        self._run("steer", parsed.pipeline, role=parsed.role, action=action, **arguments)

    def _run(self, script: str, name: str, **arguments: Any) -> dict[str, Any]:
        reply = self._topology.locate(name).scripts.run(script, {"pipeline": name} | arguments)
        if reply.get("missing"):
            raise BadInput(
                "unknown_partition",
                f"There is no partition {name}/{arguments.get('role', 'capture')}.",
                "See which there are with: pumphouse status",
            )
        return reply

    @staticmethod
    def _page(group: Group, start: str) -> list[str]:
        client, key = group.scripts.client, group.scripts.keys.pipelines
        names: Any = connection.call(lambda: client.zrangebylex(key, start, "+", 0, _PAGE_SIZE))
        return [name.decode() for name in names]

    @staticmethod
    def _describe(group: Group, names: list[str]) -> Iterator[PipelineStatus]:
        reply = group.scripts.run("describe", {"names": names})
        for name, stored in sorted(reply["pipelines"].items()):
            yield pipeline_status(name, group.name, stored, reply["now_ms"])


def _name_taken(name: str) -> BadInput:
    return BadInput(
        "name_taken", f"Another pipeline is stored as {name}.", "Remove it, or use another name."
    )
