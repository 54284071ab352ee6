"""The function sink of a chaos run, which the workers import. It appends changes to a file."""

import json
import os
from pathlib import Path
from typing import Any

from pumphouse import function

JOURNAL_VARIABLE = "PUMPHOUSE_CHAOS_JOURNAL"


@function(batch_size=100)
def record(changes: list[dict[str, Any]]) -> None:
    with Path(os.environ[JOURNAL_VARIABLE]).open("ab", buffering=0) as journal:
        journal.write("".join(f"{json.dumps(each)}\n" for each in changes).encode())
