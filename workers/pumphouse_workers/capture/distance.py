"""How far one resume point is behind another. No I/O."""

from pumphouse import positions
from pumphouse.positions import ResumePoint
from pumphouse.upstream_offsets import UPSTREAM_OFFSETS
from pumphouse_workers.protocols import SourceCapabilities

#: A relayed source repeats what it reads again, and the other sinks are spared more than this.
MAX_REPEATED_RECORDS = 10_000


def distance(source: SourceCapabilities, behind: ResumePoint, ahead: ResumePoint) -> int | None:
    """Return the distance in the source's own unit, such as bytes of WAL. None across eras."""
    if positions.era_of(behind.position) != positions.era_of(ahead.position):
        return None
    if source.relayed:
        # Two captures of a relayed source give one change different positions.
        ours, theirs = map(UPSTREAM_OFFSETS.validate_json, (behind.resume, ahead.resume))
        return ours.records_behind(theirs)
    return max(0, positions.offset_of(ahead.position) - positions.offset_of(behind.position))
