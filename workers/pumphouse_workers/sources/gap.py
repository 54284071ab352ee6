"""The error for a gap: the source's log no longer continues from a sink's checkpoint."""

from pumphouse.errors import Blocked


def history_lost(pipeline: str, cause: str, recheck: bool = False) -> Blocked:
    """Return the `gap` error. With `recheck`, the worker looks again later by itself."""
    return Blocked(
        "gap",
        f"{cause} Changes that the sinks need may be lost.",
        f"To copy every table again in place, run: pumphouse backfill {pipeline}",
        recheck=recheck,
    )
