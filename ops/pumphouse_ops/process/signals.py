"""Lets a command shut down cleanly on SIGINT, SIGTERM or SIGHUP."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def on_ending(action: Callable[[], None]) -> None:
    """Call `action` whenever a signal asks this process to stop."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: action())


@contextmanager
def cleaning_up() -> Iterator[ExitStack]:
    """Yield an exit stack. A signal interrupts the block, but never the stack's clean-up."""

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
    """Delay any stop signal until the block has finished."""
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
