"""Makes a command end in good order when it is told to."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def on_ending(action: Callable[[], None]) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: action())


@contextmanager
def cleaning_up() -> Iterator[ExitStack]:
    """A signal interrupts the block, and no signal interrupts its clean-up."""

    def interrupt() -> None:
        on_ending(lambda: None)
        raise KeyboardInterrupt

    with ExitStack() as stack:
        on_ending(interrupt)
        try:
            yield stack
        finally:
            on_ending(lambda: None)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A signal that comes meanwhile takes effect afterwards."""
    received: list[int] = []
    handled = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {
        each: signal.signal(each, lambda number, _: received.append(number)) for each in handled
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
