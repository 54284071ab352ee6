"""What a read-only source must provide. Any method may raise `Transient` or `Blocked`."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from pumphouse.changes import Row
from pumphouse.errors import Blocked
from pumphouse.progress import KeyText
from pumphouse.tables import CatalogEntry, Table
from pumphouse_workers.sources.read_only.assembler import Assembler
from pumphouse_workers.sources.read_only.offsets import Point

RESTORED = "The source's log has another history than the checkpoint, so the source was restored."


class Window(NamedTuple):
    """None is unknown, or no limit."""

    #: The earliest place from which nothing is missing.
    earliest: int | None
    seconds: float | None


class Log(Protocol):
    @property
    def silent_seconds(self) -> float:
        """How long a healthy server has been overdue."""

    def read(self, timeout_seconds: float) -> None:
        """Gives its assembler about a batch's worth. Waits only if there is nothing."""

    def is_visible(self) -> bool:
        """Whether a query that begins now sees every transaction that was read."""

    def watermark(self) -> Callable[[], bool]:
        """Says, later on, whether all was read that any query could have seen by now."""

    def interrupt(self) -> None: ...

    def close(self) -> None: ...


class Database(Protocol):
    """One connection."""

    #: The same for two URLs only if they name one database.
    database_id: str
    #: Whether each place in the log is met on every read, so that missing one shows a fork.
    meets_every_offset: bool
    #: How many share a watermark. More than one, where the log takes seconds to pass it.
    chunks_at_once: int

    def problems(self) -> list[Blocked]:
        """With the server, or with our user."""

    def tables(self, only: Table | None = None) -> tuple[list[CatalogEntry], list[Blocked]]:
        """Those that match and can be captured, and what is wrong with the others."""

    def end(self) -> Point: ...

    def window(self) -> Window: ...

    def rows(self, table: Table, after: KeyText | None, limit: int) -> Iterator[Row]:
        """In the order of the key. The table is one that `tables` has just given."""

    def find(self, table: Table, keys: Sequence[KeyText]) -> Iterator[Row]: ...

    def open_log(self, out: Assembler) -> Log:
        """From its assembler's point."""

    def close(self) -> None: ...


@runtime_checkable
class NoticesRestores(Protocol):
    """A `Database` whose resume tokens show a restore, however far the new log has grown."""

    def check_checkpoint(self, point: Point) -> None:
        """Raise `HistoryLost` if the log has another history up to there.

        A part of the log that was dropped counts for nothing, since `open_log` judges that.
        """
