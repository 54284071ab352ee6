"""Makes a command end in good order when it is told to."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def on_ending(action: Callable[[], None]) -> None:
    for number in _ENDING:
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
