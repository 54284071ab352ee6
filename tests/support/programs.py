"""Finds the optional programs that some tests need."""

import os
import shutil
import sys
from pathlib import Path

import pytest


def missing(advice):
    """Skip the test, or fail it in CI, where everything must be installed."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)


def program(name, advice):
    """Return a program's path. If it is not installed, skip or fail with `advice`."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or missing(f"needs {name}: {advice}")
