"""Builds the two HTTP applications: a worker's probes, and the console with its API."""

import logging
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from pumphouse import __version__
from pumphouse.errors import BadInput, PumphouseError, Transient, suggest
from pumphouse_ops.web import acting, reading, reporting
from pumphouse_ops.web.access import Access, Denied
from pumphouse_ops.web.metrics import ClusterCollector
from pumphouse_ops.web.watcher import Watcher

log = logging.getLogger(__name__)

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def probes(watcher: Watcher, access: Access, workers: Collection[str] | None) -> FastAPI:
    """Return an application that serves the health checks and the metrics.

    With `workers`, it is ready only while they are in the cluster, and exports only their metrics.
    """
    # The stock documentation pages load their scripts from other hosts.
    app = FastAPI(title="Pumphouse", version=__version__, docs_url=None, redoc_url=None)
    app.state.watcher, app.state.access = watcher, access
    registry = CollectorRegistry()
    registry.register(ClusterCollector(watcher.snapshot, workers))

    @app.middleware("http")
    async def guard(
        request: Request, proceed: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        try:
            if workers is None and (found := reporting.PATH.fullmatch(request.scope["path"])):
                await run_in_threadpool(reporting.check_reporter, watcher, found[1], request)
            elif request.method not in ("GET", "HEAD"):
                access.check_change(request)
            elif request.scope["path"].startswith(("/api/", "/metrics")):
                access.role(request)
            response = await proceed(request)
        except Exception as error:
            response = _failure(error)
        response.headers.update(_HEADERS)
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        found = (
            f"{'.'.join(map(str, each['loc'][1:]))}: {each['msg']}" for each in error.errors()[:10]
        )
        return _failure(BadInput("bad_request", f"{'; '.join(found)}.", "See /openapi.json."))

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        return _failure(
            Denied(error.status_code, "no_route", f"{error.detail}. See /openapi.json.")
        )

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", response_class=PlainTextResponse)
    async def alive() -> str:
        """Liveness. This contacts no server, so an outage of Redis restarts nothing."""
        return "ok\n"

    @app.head("/readyz", include_in_schema=False)
    @app.get("/readyz", response_class=PlainTextResponse)
    def ready() -> Response:
        """Readiness: Redis answers, and any workers of this process have joined the cluster."""
        try:
            joined = {
                each.id
                for each in watcher.cluster.topology.home.workers().values()
                if not each.leaving
            }
        except PumphouseError as error:
            return PlainTextResponse(f"{error.code}\n", 503)
        is_ready = joined.issuperset(workers or ())
        return PlainTextResponse("ok\n" if is_ready else "not_joined\n", 200 if is_ready else 503)

    @app.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """Metrics, in Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def console(watcher: Watcher, access: Access) -> FastAPI:
    """Return an application that serves the API and the console, as well as the probes."""
    app = probes(watcher, access, None)
    # HTTPBearer is only for OpenAPI: `guard` has checked the token before any body is read.
    described = [Depends(HTTPBearer(auto_error=False)), Depends(_known_options)]
    for router in (reading.router, acting.router, reporting.router):
        app.include_router(router, dependencies=described)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("console"), html=True))
    return app


def _known_options(request: Request) -> None:
    """Refuse a misspelt or empty option, without which an action would apply to everything."""
    operation = request.app.openapi()["paths"][request.scope["route"].path_format]
    parameters = operation[request.method.lower()].get("parameters", ())
    known = [each["name"] for each in parameters if each["in"] == "query"]
    for name, value in request.query_params.multi_items():
        if name not in known:
            remedy = suggest(name, known) if known else "It takes none."
            raise BadInput("bad_request", f"{name[:80]!r} is not an option of this route.", remedy)
        if not value and request.method != "GET":
            raise BadInput("bad_request", f"{name} is empty.", "Give it a value, or leave it out.")


def _failure(error: Exception) -> Response:
    if isinstance(error, Denied):
        headers = {"WWW-Authenticate": "Bearer"} if error.status == 401 else None
        return JSONResponse(
            {"code": error.code, "cause": error.cause, "remedy": ""}, error.status, headers
        )
    if not isinstance(error, PumphouseError):
        # The exception's message may quote a row.
        log.error("A request failed with %s", type(error).__name__)
        cause = f"An unexpected {type(error).__name__} stopped this."
        return JSONResponse({"code": "unexpected_error", "cause": cause, "remedy": ""}, 500)
    status = 503 if isinstance(error, Transient) else 409
    if isinstance(error, BadInput):
        status = 404 if error.code.startswith("unknown_") else 400
    return JSONResponse({"code": error.code, "cause": error.cause, "remedy": error.remedy}, status)
