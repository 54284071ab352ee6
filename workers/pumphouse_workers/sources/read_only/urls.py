"""Parses the URL of a database whose driver takes none, and makes its connection errors."""

from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from pumphouse.errors import Blocked, Transient, suggest


@dataclass(frozen=True)
class Url:
    """The parts of a source's URL. Its `repr` leaves the secrets out."""

    host: str
    port: int
    user: str
    password: str = field(repr=False)
    database: str
    options: dict[str, str] = field(repr=False)

    @classmethod
    def parse(cls, text: str, scheme: str, port: int, options: Collection[str]) -> "Url":
        remedy = (
            f"Write {scheme}://USER:PASSWORD@HOST:{port}/DATABASE, with any @ or / in them "
            f"percent-encoded."
        )
        try:
            parts = urlsplit(text)
            host, port, database = parts.hostname, parts.port or port, unquote(parts.path[1:])
        except ValueError:
            raise Blocked("bad_url", "It is not a valid URL.", remedy) from None
        if not (host and database) or "@" in parts.path + parts.query + parts.fragment:
            raise Blocked("bad_url", "It does not name a host and a database.", remedy)
        given = {name.lower().replace("_", "-"): value for name, value in parse_qsl(parts.query)}
        for name in given.keys() - set(options):
            raise Blocked("bad_url", f"It has no option {name[:80]!r}.", suggest(name, options))
        return cls(
            host,
            port,
            unquote(parts.username or ""),
            unquote(parts.password or ""),
            database,
            given,
        )

    def choice(self, name: str, *valid: str) -> str:
        """Return an option's value, which must be one of `valid`. The first is the default."""
        chosen = self.options.get(name, valid[0]).lower()
        if chosen not in valid:
            raise Blocked("bad_url", f"Its option {name} is not valid.", suggest(chosen, valid))
        return chosen

    def unreachable(self, why: str) -> Transient:
        return Transient(
            "source_unreachable",
            f"The source at {self.host}:{self.port} is unreachable: {why.rstrip('.')}.",
            "Check that it is running, and the host and port in its URL.",
        )

    def refused(self, why: str) -> Blocked:
        cause = f"The source at {self.host}:{self.port} refused the login: {why.rstrip('.')}."
        return Blocked(
            "source_login",
            cause,
            "Correct the user, password or database in the URL.",
            recheck=True,
        )


def denied(message: str) -> Blocked:
    remedy = "Grant the privilege: `pumphouse check --sql` shows how."
    return Blocked(
        "source_denied", f"The source said: {message.rstrip('.')}.", remedy, recheck=True
    )


def busy(message: str) -> Transient:
    return Transient("source_busy", f"The source said: {message.rstrip('.')}.")


def failed(number: object) -> Blocked:
    """Return the error for an unknown error number. It omits the text, which may quote a value."""
    remedy = "Look that number up in its manual. Then run `pumphouse retry` for this pipeline."
    return Blocked("source_error", f"The source answered with error {number}.", remedy)
