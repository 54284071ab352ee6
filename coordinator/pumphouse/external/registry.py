"""Where runtimes and connectors are kept: each is a service with one shard and one record."""

import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

from pumphouse.admin import Admin
from pumphouse.coordination.group import Group
from pumphouse.coordination.keys import (
    Partition,
    Service,
    ServiceKind,
    check_name,
    own_id,
    plain_name,
)
from pumphouse.errors import (
    BadInput,
    Moved,
    PumphouseError,
    Refused,
    Transient,
    suggest,
)
from pumphouse.external import runtimes
from pumphouse.external.commands import ConnectorRecord
from pumphouse.external.runtimes import Report, RuntimeRecord
from pumphouse.external.specs import ConnectorSpec, RuntimeSpec
from pumphouse.formats import JsonCodec, stored
from pumphouse.monitoring.status import PipelineStatus
from pumphouse.secrets import redact
from pumphouse.session import Session

R = TypeVar("R", bound=BaseModel)
T = TypeVar("T")
_ATTEMPTS = 50
_CODECS: dict[type[BaseModel], JsonCodec[Any]] = {
    RuntimeRecord: JsonCodec(RuntimeRecord, stored.RUNTIME_RECORD),
    ConnectorRecord: JsonCodec(ConnectorRecord, stored.CONNECTOR_RECORD),
}


def parse_record(status: PipelineStatus, model: type[R]) -> R:
    record: R = _CODECS[model].validate_json(status.record or "{}")
    return record


def by_service(
    runtimes: Mapping[str, RuntimeSpec], connectors: Mapping[str, ConnectorSpec]
) -> dict[str, RuntimeSpec | ConnectorSpec]:
    return {
        **{str(Service("runtime", name)): each for name, each in runtimes.items()},
        **{str(Service("connector", name)): each for name, each in connectors.items()},
    }


def check_owners(
    pipelines: Collection[str],
    runtimes: Mapping[str, RuntimeSpec],
    connectors: Mapping[str, ConnectorSpec],
) -> None:
    owners = dict.fromkeys(pipelines, "our workers")
    claims = [
        (each, f"runtime {name}") for name, spec in runtimes.items() for each in spec.captures
    ]
    claims += [
        (f"{spec.name} at {redact(spec.url).lower()}", f"connector {name}")
        for name, spec in connectors.items()
        if spec.mode == "manage"
    ]
    for capture, claimant in claims:
        if capture in owners:
            cause = f"The capture {capture} is claimed by {claimant}, and by {owners[capture]}."
            raise BadInput("capture_claimed", cause, "Take it from one of them first.")
        owners[capture] = claimant


class Registry:
    """Stores external runtimes and Kafka Connect connectors in the home group's Redis."""

    def __init__(self, home: Group, admin: Admin) -> None:
        self._home = home
        self._admin = admin

    def runtimes(self) -> dict[str, RuntimeSpec]:
        return {
            name: RuntimeSpec.model_validate_json(text) for name, text in self._settings("runtime")
        }

    def connectors(self) -> dict[str, ConnectorSpec]:
        return {
            name: ConnectorSpec.model_validate_json(text)
            for name, text in self._settings("connector")
        }

    def find(self, name: str, kind: ServiceKind) -> PipelineStatus:
        """Return a runtime or a connector, by its name with or without the stored suffix."""
        service = Service.parse(name)
        if not (service and service.kind == kind):
            service = Service(kind, name)
        name = check_name("runtime or connector", service.name)
        if found := next(self._home.describe([str(service)]), None):
            return found
        names = [each for each, _ in self._settings(kind)]
        remedy = suggest(name, names) if names else "Declare it in a file, and apply that."
        raise BadInput("unknown_name", f"There is no {service}.", remedy)

    def check_owners(
        self,
        pipelines: Collection[str],
        runtimes: Mapping[str, RuntimeSpec],
        connectors: Mapping[str, ConnectorSpec],
    ) -> None:
        """Raise unless each capture would have one owner, counting what is stored already."""
        everyone = self.runtimes() | dict(runtimes)
        ours = {*pipelines, *self._admin.names()} if everyone else set()
        check_owners(ours, everyone, self.connectors() | dict(connectors))

    def redis_run_id(self) -> str:
        """Return the id of this run of Redis, which changes with any restart or failover."""
        return str(self._home.command("INFO", "server")["run_id"])

    def declare(
        self, service: str, spec: RuntimeSpec | ConnectorSpec, replace: bool = True
    ) -> None:
        # No worker has what a runtime needs, so its lease is left to its reporters.
        needs = "a reporter" if isinstance(spec, RuntimeSpec) else ""
        self._home.declare_service(service, spec.model_dump_json(), 1, needs, "", replace)
        self._home.command("SREM", self._home.scripts.keys.removed, service)

    def change(
        self, service: str, model: type[R], edit: Callable[[R], T], session: Session | None = None
    ) -> T:
        """Apply `edit` to a service's record and store it, repeating if another writer came first.

        With a session, this succeeds only while the session holds the lease.
        """
        for _ in range(_ATTEMPTS):
            status = next(self._home.describe([service]), None)
            if status is None:
                raise Moved(f"{service} is gone.")
            record = parse_record(status, model)
            result = edit(record)
            arguments = {"expected": status.record, "record": _CODECS[model].dump_text(record)}
            reply = (
                session.swap_record(**arguments)
                if session
                else self._home.scripts.run("swap_record", arguments | {"pipeline": service})
            )
            if not reply.get("changed"):
                return result
        raise Transient("busy", f"The record of {service} keeps changing.")

    def wake(self, service: str) -> None:
        self._home.wake(Partition(service, shard=0))

    def report(self, name: str, report: Report) -> bool:
        """Accept a runtime's report. Returns False for a repeat, and raises if it is refused."""
        status, now = self.find(name, "runtime"), time.time()
        spec = RuntimeSpec.model_validate_json(status.service)

        try:
            if not runtimes.is_new_report(spec, parse_record(status, RuntimeRecord), report, now):
                return False
            return self._take_report(status.name, spec, report, now)
        except Transient:
            raise
        except PumphouseError as error:
            code = error.code
            self.change(
                status.name,
                RuntimeRecord,
                lambda each: runtimes.note_reporter(each, report, now, code),
            )
            raise

    def _take_report(self, service: str, spec: RuntimeSpec, report: Report, now: float) -> bool:
        """Store a report under the runtime's lease, which the reporter takes or extends."""

        def take(record: RuntimeRecord) -> bool:
            if is_new_report := runtimes.is_new_report(spec, record, report, now):
                runtimes.take(record, report, now)
            return is_new_report

        shard = str(Partition(service, shard=0))
        try:
            session = self._home.open(shard, nonce=own_id(report.reporter))
            session.claim(report.reporter, lease_seconds=spec.lease_seconds)
            return self.change(service, RuntimeRecord, take, session)
        except Refused as error:
            remedy = "Report again once its lease has ended."
            raise PumphouseError("lease_held", error.cause, remedy) from None

    def _settings(self, kind: ServiceKind) -> Iterator[tuple[str, str]]:
        return (
            (plain_name(each.name), each.service)
            for each in self._home.services()
            if each.kind == kind
        )
