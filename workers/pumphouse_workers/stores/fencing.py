"""Helpers that every sink needs: to identify itself, and to report that it was fenced out."""

import hashlib
import re

from pumphouse.errors import Transient


def fingerprint(*facts: object) -> tuple[str, ...]:
    """Return a value for `SinkCheck.fingerprints`: a hash of the facts that identify a sink."""
    return (hashlib.sha256(repr(facts).encode()).hexdigest()[:16],)


def address_of(url: str) -> str:
    """Return a URL without its credentials and options, which may change while the sink stays."""
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", url)


def fenced() -> Transient:
    """Return the error for a commit that finds another fencing token or position in the sink."""
    return Transient("fenced", "The sink has another owner, or another checkpoint.")
