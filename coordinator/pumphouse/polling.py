"""The one loop for waiting on a condition."""

import time
from collections.abc import Iterator


def attempts(
    timeout_seconds: float | None, pause_seconds: float, max_pause_seconds: float | None = None
) -> Iterator[None]:
    """Yield at once, and again after each pause, until the timeout.

    With `max_pause_seconds`, the pause grows to that.
    """
    began = time.monotonic()
    yield
    while timeout_seconds is None or time.monotonic() - began < timeout_seconds:
        time.sleep(pause_seconds)
        pause_seconds = min(pause_seconds * 1.5, max_pause_seconds or pause_seconds)
        yield
