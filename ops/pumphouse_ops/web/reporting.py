"""The route to which an external runtime reports, with a token of its own."""

import re
from dataclasses import dataclass
from typing import Literal

from fastapi import APIRouter, Request

from pumphouse.errors import BadInput, Blocked
from pumphouse.external.runtimes import Report
from pumphouse.external.specs import RuntimeSpec
from pumphouse_ops.operations.load import runtime_token
from pumphouse_ops.web.access import Access, Denied
from pumphouse_ops.web.reading import WatcherParam
from pumphouse_ops.web.watcher import Watcher

router = APIRouter(prefix="/api", tags=["report"])
PATH = re.compile(r"/api/runtimes/([^/]+)/reports")


@dataclass(frozen=True)
class Receipt:
    outcome: Literal["accepted", "duplicate"]


def check_reporter(watcher: Watcher, name: str, request: Request) -> None:
    """Raise unless the request has the named runtime's token."""
    try:
        spec = RuntimeSpec.model_validate_json(
            watcher.cluster.registry.find(name, "runtime").service
        )
        token = runtime_token(spec, watcher.cluster.secrets)
    except BadInput:
        token = None
    except Blocked:
        raise Denied(503, "secret_missing", "This server lacks that runtime's token.") from None
    Access(token).check_change(request)


@router.post("/runtimes/{name}/reports")
def report(watcher: WatcherParam, name: str, report: Report) -> Receipt:
    """Report the state of an external runtime's captures. Needs that runtime's token."""
    try:
        return Receipt("accepted" if watcher.cluster.registry.report(name, report) else "duplicate")
    finally:
        watcher.forget()
