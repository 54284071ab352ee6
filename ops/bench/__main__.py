from typing import Annotated

import typer

from bench import (
    backfill,
    binlog,
    detached,
    drain,
    failover,
    functions,
    latency,
    many,
    peers,
    scale,
    warehouse,
)
from bench.backlog import BACKLOGS

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.command("drain", help=drain.__doc__)
def _drain(
    backlogs: Annotated[list[str], typer.Argument(help=", ".join(BACKLOGS))],
    rounds: int = 3,
    all_peers: Annotated[
        bool, typer.Option(help="Also pg_recvlogical, and Debezium if it is there.")
    ] = False,
    native: bool = True,
) -> None:
    others: list[drain.Peer] = [peers.Native] if native else []
    if all_peers:
        others += (
            [peers.Recvlogical, peers.Debezium] if peers.Debezium.jars() else [peers.Recvlogical]
        )
    for name in backlogs:
        print(name)
        drain.run(rounds, BACKLOGS[name], others)


@app.command("delay", help="The standard backlog, with a delay in each direction of every link.")
def _delay(rounds: int = 3, milliseconds: float = 2) -> None:
    drain.run_delayed(rounds, BACKLOGS["standard"], milliseconds / 1000)


@app.command("backfill", help=backfill.__doc__)
def _backfill(rounds: int = 3, rows: int = 2_000_000) -> None:
    backfill.run(rounds, rows)


@app.command("clickhouse", help=warehouse.__doc__)
def _clickhouse(rounds: int = 3) -> None:
    warehouse.run(rounds)


@app.command("functions", help=functions.__doc__)
def _functions(rounds: int = 3) -> None:
    functions.run(rounds)


@app.command("mysql", help=binlog.__doc__)
def _mysql(rounds: int = 3) -> None:
    binlog.run(rounds)


@app.command("latency", help=latency.__doc__)
def _latency(rounds: int = 3, per_second: int = 1000, seconds: int = 10) -> None:
    latency.run(rounds, per_second, seconds)


@app.command("many", help=many.__doc__)
def _many(pipelines: int = 50, changes_each: int = 60_000) -> None:
    many.run(pipelines, changes_each)


@app.command("failover", help=failover.__doc__)
def _failover(trials: int = 20) -> None:
    failover.run(trials)


@app.command("detached", help=detached.__doc__)
def _detached(
    parts: Annotated[
        list[str] | None, typer.Argument(help=f"{', '.join(detached.PARTS)}. By default, all.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    changes: Annotated[int, typer.Option(min=10_000)] = BACKLOGS["standard"].changes,
    kills: Annotated[int, typer.Option(min=1)] = 5,
    wal_mib: Annotated[int, typer.Option(min=1)] = 1024,
) -> None:
    if unknown := set(parts or ()) - set(detached.PARTS):
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(detached.PARTS)}.")
    detached.run(parts or detached.PARTS, rounds, changes, kills, wal_mib)


@app.command("scale", help=scale.__doc__)
def _scale(partitions: int = 1000, seconds: float = 300) -> None:
    scale.run(partitions, seconds)


if __name__ == "__main__":
    app()
