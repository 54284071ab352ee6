"""How far capture is behind the source, including the time that it was held back. No I/O."""


class CaptureLag:
    """Measures the lag that a source's own figure leaves out.

    A source says how old a change was when it was sent. Capture may then wait for room in the
    outbox, and later changes lie in the connection's buffers meanwhile. This adds both.
    """

    def __init__(self, now: float) -> None:
        self._read_at = now
        #: Our clock minus the source's, at its lowest since capture last had nothing to read.
        self._offset: float | None = None
        self._behind_since = now
        self._buffered_seconds = 0.0

    def note_change(self, committed_at: float, age_seconds: float, now: float) -> None:
        """Note the last transaction of a read. `committed_at` is by the source's clock."""
        offset = now - age_seconds - committed_at
        if self._offset is None:
            self._offset, self._behind_since = offset, now
        self._offset, self._read_at = min(offset, self._offset), now
        # The bound is for a source whose clock is set back, or whose commit times are out of order.
        self._buffered_seconds = min(offset - self._offset, now - self._behind_since)

    def note_no_change(self, is_caught_up: bool, now: float) -> None:
        self._read_at = now
        if is_caught_up:
            self._offset, self._buffered_seconds = None, 0

    def extra_seconds(self, now: float) -> float:
        """Return what to add to the source's own figure."""
        return self._buffered_seconds + now - self._read_at
