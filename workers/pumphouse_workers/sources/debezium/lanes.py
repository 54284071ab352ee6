"""Where Debezium's records are read from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from pumphouse.upstream_offsets import UPSTREAM_OFFSETS, PartitionOffset

#: How many records `sample` takes from each end, and about how much `read` gives at once.
SAMPLED, READ_BYTES = 5, 4 * 2**20


class Record(NamedTuple):
    lane: str
    offset: int
    key: bytes | None
    #: None for a tombstone, and for an offset that only shows progress.
    value: bytes | None
    cursor: str = ""
    #: In place of a cursor: its offset and its time, by which it is known again.
    stamp: str = ""


def furthest_lanes(tokens: Iterable[str]) -> dict[str, PartitionOffset]:
    """Return each lane as the resume token that is furthest in it has it."""
    lanes = (
        pair for token in tokens for pair in UPSTREAM_OFFSETS.validate_json(token).lanes.items()
    )
    return dict(sorted(lanes, key=lambda pair: pair[1].offset))


class Reader(Protocol):
    """A lane is named TOPIC/PARTITION."""

    def topics(self) -> list[str]: ...

    def spans(self, topics: Sequence[str]) -> dict[str, tuple[int, int]]:
        """For each of their lanes, the offset of its first record and that after its last."""

    def sample(self, topics: Sequence[str]) -> list[Record]:
        """A few from both ends of each lane."""

    def check(self, lanes: Mapping[str, PartitionOffset]) -> None:
        """Raise `HistoryLost` if a lane's last record is another by now. Only before `follow`.

        One that was dropped for its age counts for nothing, since `read` judges that.
        """

    def follow(self, topics: Sequence[str], lanes: Mapping[str, PartitionOffset]) -> None:
        """Has `read` take in the lanes that it does not have yet."""

    def read(self, timeout_seconds: float) -> list[Record]:
        """Raises `HistoryLost` if some have been dropped."""

    def is_alone(self, lane: str) -> bool:
        """Whether it is its topic's only one."""

    def close(self) -> None: ...
