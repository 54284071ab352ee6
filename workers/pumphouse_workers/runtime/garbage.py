"""Runs the cycle collector by the bytes that have passed, since Python's own counts objects.

Drivers leave each request's body in a cycle: a few objects that may hold megabytes.
"""

import gc

_EVERY_BYTES = 32 * 2**20
# Pumps may race for it, which only moves a collection a little.
_passed_bytes = 0


def note(size_bytes: int) -> None:
    """Count bytes that a pump has handled, and collect garbage once there are enough."""
    global _passed_bytes
    _passed_bytes += size_bytes
    if _passed_bytes >= _EVERY_BYTES:
        _passed_bytes = 0
        gc.collect()
