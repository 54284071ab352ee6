"""Decides which sinks hold the others up. No I/O."""

from collections.abc import Mapping

from pumphouse.coordination.outbox import ReaderState

#: One failed write stops a sink for less than this.
FAILING_SECONDS = 2.0
#: So does a takeover, even after a failover of Redis.
STOPPED_SECONDS = 5.0
#: How long the others must have waited for a sink that is still at work.
HELD_SECONDS = 3.0
#: While they do not wait for it, that time runs out again at this rate.
_FORGIVEN_RATE = 0.25


class Laggards:
    """Watches the sinks of the main outbox, and names those that should be detached."""

    def __init__(self) -> None:
        self._stopped_at: dict[str, float] = {}
        self._held_seconds: dict[str, float] = {}
        self._seen_at: float | None = None

    def find(
        self, readers: Mapping[str, ReaderState], now: float, full_seconds: float, log_grows: bool
    ) -> dict[str, str]:
        """Return each sink to detach, with the reason.

        `full_seconds` is how long capture has waited for room since the last call. `log_grows` says
        that the source keeps much log, which a stopped sink can cause without filling the outbox.
        """
        elapsed = 0 if self._seen_at is None else now - self._seen_at
        self._seen_at = now
        self._stopped_at = {
            sink: self._stopped_at.get(sink, now)
            for sink, each in readers.items()
            if each.is_stopped
        }
        # The others can go on if one of them is at work, and wait if one has nothing left to do.
        least_pending = min(
            (each.pending for each in readers.values() if not each.is_stopped), default=None
        )
        most_pending = max((each.pending for each in readers.values()), default=0)
        found, held_seconds = {}, {}
        for sink, reader in readers.items():
            holds_the_outbox = 0 < reader.pending == most_pending
            waited = full_seconds if holds_the_outbox and least_pending == 0 else 0
            forgiven = _FORGIVEN_RATE * max(0, elapsed - waited)
            held_seconds[sink] = max(0, self._held_seconds.get(sink, 0) + waited - forgiven)
            if least_pending is None or not reader.pending:
                continue
            can_leave = not (reader.must_stay or reader.is_stopped)
            if self._is_down(sink, reader, now):
                if full_seconds and holds_the_outbox:
                    found[sink] = "it takes no changes, and the outbox is full"
                elif log_grows:
                    found[sink] = "it takes no changes, and the source's log is growing"
            elif held_seconds[sink] >= HELD_SECONDS and waited and can_leave:
                found[sink] = "the other sinks have had to wait for it"
        self._held_seconds = {s: seconds for s, seconds in held_seconds.items() if s not in found}
        return found

    def _is_down(self, sink: str, reader: ReaderState, now: float) -> bool:
        """Return whether the sink is stopped, and not just for a moment."""
        if not reader.is_stopped:
            return False
        is_failing = reader.failing_seconds >= FAILING_SECONDS
        return reader.is_paused or is_failing or now - self._stopped_at[sink] >= STOPPED_SECONDS
