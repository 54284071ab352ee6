"""Which of a shard's calls may run now, and what becomes of them afterwards. No I/O."""

from collections.abc import Iterable, Sequence

from pumphouse.functions.calls import Call, Queue, time_mark
from pumphouse.functions.definition import Settings

_MAX_BACKOFF_SECONDS = 60


def runnable(pending: Iterable[Call], now: float) -> list[Call]:
    """Return the calls that may run now. One that waits holds back only its own entity."""
    held: set[str] = set()
    ready = []
    for call in pending:
        if call.entity in held or call.state == "halted" or call.not_before > now:
            held.add(call.entity)
        else:
            ready.append(call)
    return ready


def next_group(ready: Sequence[Call], settings: Settings, has_callback: bool) -> list[Call]:
    """Return the calls to give the function at once, or one call whose callback is due."""
    limit = ready[0].batch_limit or settings.batch_size or 1
    group: dict[str, Call] = {}
    for call in ready[:limit]:
        # An entity's next call may not start until the callback of its last is through.
        name = call.entity if has_callback else call.key
        if group and (name in group or "stored" in (call.state, ready[0].state)):
            break
        # New calls that joined a failing batch would share its fate, or keep it young.
        if call.failures != ready[0].failures:
            break
        group[name] = call
    return list(group.values())


def completed(call: Call, result: str, settings: Settings, now: float) -> Call:
    # A sink's call comes with its mark, and nobody asks for its result.
    result = "null" if call.kept_until else result
    kept_until = call.kept_until or time_mark(now + settings.keep_seconds)
    return Call(*call[:4], kept_until, "completed", call.failures, call.submitted_at, result=result)


def stored(call: Call, result: str) -> Call:
    """Return the call with its result, waiting for its callback."""
    return Call(*call[:5], "stored", submitted_at=call.submitted_at, result=result)


def failed(
    group: Sequence[Call], error: str, detail: str, queue: Queue, settings: Settings, now: float
) -> list[Call]:
    """Return the calls after a failure: set to retry, or given up.

    A batch that is out of retries is halved, so only a call that fails alone is given up.
    """
    failures = group[0].failures + 1
    wait_seconds = min(settings.backoff_seconds * 2 ** min(failures - 1, 20), _MAX_BACKOFF_SECONDS)
    noted = [call._replace(failures=failures, error=error, detail=detail) for call in group]
    if group[0].state == "stored":
        return [call._replace(not_before=now + max(wait_seconds, 0.1)) for call in noted]
    if failures <= settings.retries:
        return [call._replace(not_before=now + wait_seconds) for call in noted]
    if len(group) > 1:
        return [call._replace(batch_limit=len(group) // 2, detail="") for call in noted]
    return [given_up(noted[0], queue, now)]


def given_up(call: Call, queue: Queue, now: float) -> Call:
    return call._replace(state="halted" if queue.halts else "dead", not_before=now)
