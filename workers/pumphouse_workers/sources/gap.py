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


def sink_gap(pipeline: str, sink: str, cause: str) -> Blocked:
    """Return the `gap` error of one sink, where the others have none."""
    remedy = f"To copy its tables again in place, run: pumphouse backfill {pipeline} --sink {sink}"
    return Blocked("gap", cause, remedy)
