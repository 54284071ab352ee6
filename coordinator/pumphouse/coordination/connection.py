"""Connections to Redis, and the one retry policy for them."""

from collections.abc import Callable
from typing import Any, TypeVar

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError
from tenacity import Retrying, retry_if_exception, stop_before_delay, wait_exponential

from pumphouse.coordination import sentinel
from pumphouse.errors import BadInput, PumphouseError, Transient

DEFAULT_DEADLINE_SECONDS = 3.0
_SOCKET_TIMEOUT_SECONDS = 5.0
# What a primary answers once a switchover has made it a replica.
_DEMOTED = (exceptions.ReadOnlyError, exceptions.MasterDownError)

T = TypeVar("T")


def connect(url: str, timeout_seconds: float = _SOCKET_TIMEOUT_SECONDS) -> redis.Redis:
    """Return a client that never repeats a command by itself, since `call` decides that."""
    options: dict[str, Any] = {
        "retry": Retry(NoBackoff(), 0),
        # With no retries, this only closes the connection. The next one looks the address up again.
        "retry_on_error": _DEMOTED,
        "socket_timeout": timeout_seconds,
        "socket_connect_timeout": 2,
        "max_connections": 2**16,
        "protocol": 2,
    }
    try:
        if url.partition("://")[0] in sentinel.SCHEMES:
            return sentinel.primary(url, options)
        return redis.Redis.from_url(url, **options)
    except (ValueError, TypeError):
        raise BadInput(
            "bad_redis_url",
            "The Redis URL is not valid.",
            "Write redis://[USER:PASSWORD@]HOST:PORT, rediss://…, unix:///PATH "
            "or redis+sentinel://HOST:PORT,HOST:PORT/SERVICE.",
        ) from None


def call(action: Callable[[], T], deadline_seconds: float = DEFAULT_DEADLINE_SECONDS) -> T:
    """Run an action that is safe to repeat, retrying transport faults until the deadline.

    Raises every Redis error as `Transient`.
    """
    try:
        try:
            return action()
        except exceptions.RedisError as error:
            # Built only now, since it costs more than a call to Redis.
            if not deadline_seconds or not _is_transport_fault(error):
                raise
            return Retrying(
                retry=retry_if_exception(_is_transport_fault),
                stop=stop_before_delay(deadline_seconds),
                wait=wait_exponential(multiplier=0.02, max=0.25),
                reraise=True,
            )(action)
    except exceptions.RedisError as error:
        raise _explain(error) from error


def _is_transport_fault(error: BaseException) -> bool:
    faults = (exceptions.ConnectionError, exceptions.TimeoutError, *_DEMOTED)
    return isinstance(error, faults) and not isinstance(error, exceptions.AuthenticationError)


def _explain(error: exceptions.RedisError) -> PumphouseError:
    reason = str(error).rstrip(".")
    if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
        # Not `Blocked`: a password rotation ends by itself, and Redis could not show a block.
        return Transient(
            "redis_denied",
            f"Redis denied access: {reason}.",
            "Check the user and password in the Redis URL, and that user's ACL.",
        )
    if isinstance(error, exceptions.OutOfMemoryError):
        return Transient("redis_full", "Redis is out of memory.", "Raise its maxmemory.")
    if isinstance(error, MasterNotFoundError):
        # Its own text lists the sentinels' connection settings.
        reason = "no sentinel knows a primary for that service"
    if _is_transport_fault(error):
        return Transient(
            "redis_unreachable",
            f"Redis is unreachable: {reason}.",
            "Start it, or name the right one with --redis or PUMPHOUSE_REDIS_URL.",
        )
    return Transient("redis_error", f"Redis answered: {reason}.", "See Redis's own log.")
