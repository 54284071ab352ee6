"""A dead letter, and what a sink must offer to keep one."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from pumphouse.formats import JsonCodec, stored
from pumphouse.positions import Position
from pumphouse.progress import KeyText
from pumphouse_workers.events.event import Event


@dataclass(frozen=True)
class DeadLetter:
    """What is known of a dead letter without reading its row."""

    id: str
    table: str
    op: str
    position: Position
    reason: str
    refused_at: datetime
    #: Empty if the source cannot be asked for these keys.
    key_names: tuple[str, ...]
    keys: tuple[KeyText, ...]
    #: The sink has since taken a later change to the row.
    superseded: bool = False
    #: More about the reason, which may quote values.
    detail: str = ""
    format: int = stored.DEAD_LETTER.version

    def encode(self) -> str:
        return _LETTER.dump_text(self)

    @staticmethod
    def decode(text: str | bytes) -> "DeadLetter":
        return _LETTER.validate_json(text)


_LETTER = JsonCodec[DeadLetter](DeadLetter, stored.DEAD_LETTER)


class DeadLetterStore(Protocol):
    """One delivery's dead letters, in a database."""

    def letters(self) -> list[DeadLetter]:
        """In order of position."""

    def event(self, letter_id: str) -> Event | None: ...

    def put(self, letter: DeadLetter, event: Event, change: str) -> None:
        """Replaces one of the same id. `change` is the event as JSON, for people."""

    def update(self, letter: DeadLetter) -> None: ...

    def discard(self, letter_ids: Collection[str]) -> None: ...
