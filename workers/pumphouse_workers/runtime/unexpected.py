"""Logs errors that no code expects. Their own text is left out, since it may quote a row."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pumphouse.errors import PumphouseError


def describe_unexpected(error: Exception) -> str:
    frames = traceback.format_tb(error.__traceback__)
    return f"{type(error).__name__} at\n{''.join(frames)}"


@contextmanager
def logging_unexpected(
    log: logging.Logger | logging.LoggerAdapter[logging.Logger],
) -> Iterator[None]:
    """Log and swallow any error but a `PumphouseError`, for a thread that must go on."""
    try:
        yield
    except PumphouseError:
        raise
    except Exception as error:
        log.error("%s", describe_unexpected(error))
