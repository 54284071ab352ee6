from pathlib import Path

import pytest

from tests import suites


def test_every_listed_path_and_test_exists():
    """Otherwise a renamed file would leave `make test` unnoticed."""
    folder = Path(suites.__file__).parent
    assert [path for path in suites.CORE if not (folder / path).exists()] == []
    for path, function in suites.EXCEPT:
        assert f"def {function}(" in (folder / path).read_text()
        assert not suites.is_core(Path(path), function, [])


@pytest.mark.parametrize(
    ("path", "names", "expected"),
    [
        ("coordinator/test_new.py", ["cluster"], True),
        ("new_folder/test_new.py", [], False),
        ("sinks/test_conformance.py", ["rig"], True),
        ("sinks/test_conformance.py", ["rig", "clickhouse"], False),
    ],
)
def test_a_test_is_core_if_it_is_listed_and_needs_no_other_server(path, names, expected):
    assert suites.is_core(Path(path), "test_new", names) == expected
