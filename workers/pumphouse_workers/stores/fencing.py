"""What sinks of every kind share."""

import hashlib

from pumphouse.errors import Transient


def fingerprint(*facts: object) -> tuple[str, ...]:
    """For `SinkCheck.fingerprints`."""
    return (hashlib.sha256(repr(facts).encode()).hexdigest()[:16],)


def fenced() -> Transient:
    return Transient("fenced", "The sink has another owner, or another checkpoint.")
