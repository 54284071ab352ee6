"""Reads `redis+sentinel://[USER:PASSWORD@]HOST:PORT[,HOST:PORT…]/SERVICE[/DB][?OPTIONS]`."""

from typing import Any
from urllib.parse import urlsplit

import redis
from redis.connection import parse_url
from redis.sentinel import Sentinel

SCHEMES = ("redis+sentinel", "rediss+sentinel")
_DEFAULT_PORT = 26379


def primary(url: str, defaults: dict[str, Any]) -> redis.Redis:
    """Return a client that asks the sentinels for the primary at each connect."""
    parts = urlsplit(url)
    credentials, at, hosts = parts.netloc.rpartition("@")
    service, _, database = parts.path.strip("/").partition("/")
    addresses = [urlsplit(f"//{host}") for host in hosts.split(",")]
    if not service or not all(address.hostname for address in addresses):
        raise ValueError("a Sentinel URL needs hosts and a service")

    plain = f"redis://{credentials}{at}/{database}?{parts.query}"
    options = defaults | parse_url(plain)  # type: ignore[no-untyped-call]
    if parts.scheme.startswith("rediss"):
        options["ssl"] = True
    sentinel_options = {name: value for name, value in options.items() if name.startswith("ssl")}
    for name in ("username", "password"):
        sentinel_options[name] = options.pop(f"sentinel_{name}", None)
    # A sentinel that is down must not use up the time that the others need.
    quick = defaults | {"socket_timeout": 0.5, "socket_connect_timeout": 0.5}
    sentinels = Sentinel(
        [(str(address.hostname), address.port or _DEFAULT_PORT) for address in addresses],
        sentinel_kwargs=quick | sentinel_options,
    )
    client: redis.Redis = sentinels.master_for(service, **options)
    return client
