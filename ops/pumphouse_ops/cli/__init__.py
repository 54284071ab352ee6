"""The `pumphouse` command. Importing a module registers its commands."""

from pumphouse_ops.cli import chaos, copies, files, ownership, running, schema, steering, watching  # noqa: F401
from pumphouse_ops.cli.app import app


def main() -> None:
    app(prog_name="pumphouse")
