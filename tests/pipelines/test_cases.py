"""Each file in tests/cases is a kind of table or change that has tripped other tools.

The text before the first `-- live` line runs before the pipeline exists, and each later part while
it streams. `-- tables:` names the pipeline's tables, and `-- expect:` allows for a refusal.
"""

import re
from pathlib import Path

import pytest

from pumphouse import PumphouseError

CASES = sorted((Path(__file__).parents[1] / "cases").glob("*.sql"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_copy_is_true(rig, path):
    text = path.read_text("utf-8")
    before, *live = re.split(r"(?m)^-- live\n", text)
    notes = dict(re.findall(r"(?m)^-- (tables|expect): (.*)", text))
    tables = [notes.get("tables", "public.*")]
    rig.source.psql(before)

    if notes.get("expect") == "refused":
        assert "ALTER TABLE" in rig.apply(tables=tables, expect=1).stderr
        rig.source.psql("".join(live))
        return

    rig.start(tables=tables)
    rig.assert_copied()
    for part in live:
        rig.source.psql(part)
        try:
            rig.assert_copied()
        except PumphouseError as error:
            assert notes.get("expect") == "copy or blocked", error
            assert "is blocked" in str(error)
