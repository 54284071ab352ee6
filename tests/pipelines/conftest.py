from contextlib import ExitStack

import pytest

from tests.support.detaching import TwoSinks


@pytest.fixture
def make_two(make_rig):
    """Like `make_rig`, for a pipeline with a healthy sink and a troubled one."""
    with ExitStack() as stack:
        yield lambda **servers: TwoSinks(make_rig(**servers), stack)


@pytest.fixture
def two(make_two):
    return make_two()
