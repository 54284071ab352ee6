"""Logs: one readable line for each record, or one JSON object."""

import json
import logging
from datetime import UTC, datetime

from pumphouse.config.passwords import hide_passwords

#: Characters that control a terminal, end a line, or change the direction of text.
UNPRINTABLE = (
    *range(0x20),
    *range(0x7F, 0xA0),
    *(0x061C, 0x200E, 0x200F),
    *range(0x2028, 0x202F),
    *range(0x2066, 0x206A),
)
_ESCAPES = {
    code: chr(code).encode("unicode_escape").decode()
    # A lone surrogate cannot be written as UTF-8.
    for code in (*UNPRINTABLE, *range(0xD800, 0xE000))
}


def printable(text: str) -> str:
    """Return the text as one line, with its control characters escaped."""
    return text.translate(_ESCAPES)


class _Formatter(logging.Formatter):
    def __init__(self, worker: str, as_json: bool) -> None:
        super().__init__()
        self._worker = worker
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        partition, epoch = getattr(record, "partition", None), getattr(record, "epoch", None)
        message = hide_passwords(record.getMessage())
        if not self._as_json:
            about = f"{partition} epoch {epoch or '-'}: " if partition else ""
            line = f"{self.formatTime(record)} {record.levelname:<7} {self._worker} {about}"
            # A traceback has several lines. The margin keeps each from passing for a record.
            return "\n    | ".join(map(printable, (line + message).rstrip().split("\n")))
        return json.dumps(
            {
                "time": datetime.fromtimestamp(record.created, UTC).isoformat(
                    timespec="milliseconds"
                ),
                "level": record.levelname.lower(),
                "worker": self._worker,
                "partition": partition,
                "epoch": epoch,
                "message": message,
            }
        )


def start_logging(worker: str, debug: bool, as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(worker, as_json))
    for package in ("pumphouse_workers", "pumphouse_ops"):
        logging.getLogger(package).handlers = [handler]
        logging.getLogger(package).setLevel(logging.DEBUG if debug else logging.INFO)
