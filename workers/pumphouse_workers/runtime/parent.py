"""Lets a child process notice that its parent has gone."""

import os
import threading
from collections.abc import Callable


def when_gone(action: Callable[[], object]) -> None:
    """Call `action` on a thread when the parent exits, which closes our standard input.

    Anything else in this process that reads standard input finds it empty.
    """
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        action()

    threading.Thread(target=watch, name="parent", daemon=True).start()
