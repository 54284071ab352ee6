"""The `pumphouse` command. Importing a module registers its commands."""

from pumphouse_ops.cli import (  # noqa: F401
    call,
    chaos,
    copies,
    dead_letters,
    evidence,
    external,
    files,
    ownership,
    pause_resume,
    running,
    schema,
    serve,
    tail,
    watching,
)
from pumphouse_ops.cli.app import app


def main() -> None:
    app(prog_name="pumphouse")
