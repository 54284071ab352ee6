import typer

from bench import drain, failover, scale
from bench.backlog import Backlog

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.command("drain", help=drain.__doc__)
def _drain(rounds: int = 3, changes: int = 1_000_000) -> None:
    drain.run(rounds, Backlog(changes))


@app.command("failover", help=failover.__doc__)
def _failover(trials: int = 20) -> None:
    failover.run(trials)


@app.command("scale", help=scale.__doc__)
def _scale(partitions: int = 1000, seconds: float = 300) -> None:
    scale.run(partitions, seconds)


app()
