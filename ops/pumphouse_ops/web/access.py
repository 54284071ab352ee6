"""Decides who may read and who may make changes.

A token is sent as a header, which a page from another origin cannot add.
"""

import hmac
import ipaddress
from dataclasses import dataclass, field
from typing import Literal, TypeAlias
from urllib.parse import urlsplit

from starlette.requests import Request

from pumphouse.errors import BadInput
from pumphouse_ops.operations.load import MIN_TOKEN_LENGTH

Role: TypeAlias = Literal["operator", "reader"]
MAX_BODY_BYTES = 2**20


class Denied(Exception):
    """A refused request, with its HTTP status."""

    def __init__(self, status: int, code: str, cause: str) -> None:
        super().__init__(cause)
        self.status, self.code, self.cause = status, code, cause


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Access:
    """A server's tokens, and the checks of a request against them."""

    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    #: Whether a reader on this machine needs no token.
    open_reads: bool = False

    @classmethod
    def for_host(cls, host: str, token: str | None, read_token: str | None) -> "Access":
        """Return the access rules for a listening address, or raise if the tokens are too weak."""
        given = [each for each in (token, read_token) if each]
        remedy = (
            "Set PUMPHOUSE_READ_TOKEN or, for `serve`, PUMPHOUSE_TOKEN. Make one with: "
            "openssl rand -hex 24"
        )
        if not is_loopback(host) and not given:
            raise BadInput(
                "no_token",
                f"To listen on {host}, which is not loopback, the server needs a token.",
                remedy,
            )
        if not is_loopback(host) and any(len(each) < MIN_TOKEN_LENGTH for each in given):
            cause = f"Beyond loopback, a token needs {MIN_TOKEN_LENGTH} characters or more."
            raise BadInput("bad_token", cause, remedy)
        if len(set(given)) < len(given) or not all(
            each.isascii() and each.isprintable() for each in given
        ):
            raise BadInput("bad_token", "The tokens must differ, and be plain ASCII.", remedy)
        return cls(token, read_token, open_reads=not given)

    def role(self, request: Request) -> Role:
        """Return the request's role, or raise if it may not even read."""
        _check_origin(request)
        scheme, _, presented = request.headers.get("authorization", "").partition(" ")
        tokens: dict[Role, str | None] = {"operator": self.token, "reader": self.read_token}
        for role, token in tokens.items():
            if (
                token
                and scheme.lower() == "bearer"
                and hmac.compare_digest(presented.encode(), token.encode())
            ):
                return role
        if not self.open_reads:
            raise Denied(401, "no_token", "This needs a token: Authorization: Bearer TOKEN")
        # DNS rebinding: another site can point its own name at this machine.
        if not is_loopback(_host_name(request.headers.get("host", ""))):
            raise Denied(403, "bad_host", "Without a token, the host must be localhost.")
        return "reader"

    def check_change(self, request: Request) -> None:
        """Raise unless the request has the operator's token and a body within the limit."""
        if self.role(request) != "operator":
            status = 401 if self.open_reads else 403
            raise Denied(
                status, "no_token", "A change needs the operator's token, PUMPHOUSE_TOKEN."
            )
        check_size(request)


def check_size(request: Request) -> None:
    if "transfer-encoding" in request.headers:
        raise Denied(411, "no_length", "A body needs a Content-Length.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise Denied(413, "too_large", "A body may be at most 1 MiB.")


def _check_origin(request: Request) -> None:
    origin, ours = request.headers.get("origin"), ("host", "x-forwarded-host")
    if origin is not None and origin.partition("://")[2] not in map(request.headers.get, ours):
        raise Denied(403, "bad_origin", "Requests from another origin are refused.")


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""
