"""The demo: real servers, three workers, live writes, a kill, a takeover and a comparison."""

import time
from contextlib import ExitStack

import psycopg
from rich.console import Console
from rich.live import Live

from pumphouse_ops.local import bank, programs
from pumphouse_ops.local.local_cluster import LocalPostgresCluster, until
from pumphouse_ops.process.signals import cleaning_up

_ACCOUNTS = 20_000
_TRANSFERS_PER_SECOND = 500
_PIPELINE = "bank"
_LONG_SECONDS = 60


def run_demo(console: Console, seconds: float) -> bool:
    """Run the demo, and return whether the copy matches the source."""
    with cleaning_up() as stack:
        return _Demo(console, stack, seconds).run(seconds)


class _Demo:
    """Starts the demo's cluster, and prints each step as it runs."""

    def __init__(self, console: Console, stack: ExitStack, seconds: float) -> None:
        self._console = console
        version = programs.major_version(programs.postgres_folder() / "postgres")
        self._heading(
            f"Starting {programs.redis_server().name} and two PostgreSQL {version} servers"
        )
        self._local = LocalPostgresCluster(stack)
        self._source_url, self._sink_url = self._local.source.url(), self._local.sink.url()
        self._sink = stack.enter_context(psycopg.connect(self._sink_url, autocommit=True))
        bank.create(self._source_url, _ACCOUNTS)
        self._local.start_workers(3)
        # Imported late, because FastAPI is slow to import and other commands do not need it.
        from pumphouse_ops.web import server
        from pumphouse_ops.web.access import Access

        serving = server.serving_console(
            lambda: self._local.cluster, Access(open_reads=True), "127.0.0.1", 0
        )
        self._heading(f"The console is at {stack.enter_context(serving)}")
        if seconds < _LONG_SECONDS:
            console.print("  For time to look around: pumphouse demo --seconds 600")
        self._reads = self._torn_reads = 0

    def run(self, seconds: float) -> bool:
        with bank.TransferWriter(self._source_url, _ACCOUNTS, _TRANSFERS_PER_SECOND) as writer:
            self._heading(f"Copying {_ACCOUNTS:,} accounts while money moves between them")
            self._local.apply(_PIPELINE)
            self._local.wait(_PIPELINE)
            for partition in self._local.partitions():
                self._console.print(
                    f"  {partition.id} is held by {partition.owner} at epoch {partition.epoch}"
                )
            for index in range(2):
                self._watch(writer, seconds / 3)
                self._kill_owner(index, writer)
            self._watch(writer, seconds / 3)
        self._local.wait(_PIPELINE)
        return self._compare()

    def _watch(self, writer: bank.TransferWriter, seconds: float) -> None:
        """Show the number of transfers at the source and in the copy, live, for `seconds`."""
        ends_at = time.monotonic() + seconds
        with Live(console=self._console, transient=True) as live:
            while True:
                copied = self._copied()
                line = (
                    f"  transfers at the source {writer.confirmed:>7,}   in the copy {copied:>7,}"
                )
                live.update(line)
                if time.monotonic() >= ends_at:
                    break
                time.sleep(0.05)
        self._console.print(line)

    def _kill_owner(self, index: int, writer: bank.TransferWriter) -> None:
        """Kill the owner of one partition, and report how soon rows flow again."""
        until(lambda: self._local.partitions()[index].state == "running")
        before = self._local.partitions()[index]
        self._heading(f"kill -9 {before.owner}, which holds {before.id}")
        process = self._local.workers[before.owner or ""]
        killed_at = time.monotonic()
        process.kill()
        process.wait()
        # The transfer after the next was begun after the kill, so only a successor can copy it.
        target = writer.confirmed + 2
        until(lambda: self._copied() >= target)
        stall_ms = (time.monotonic() - killed_at) * 1000
        after = self._local.partitions()[index]
        self._console.print(
            f"  {after.owner} took over at epoch {after.epoch}, "
            f"and new rows reached the copy {stall_ms:.0f} ms after the kill"
        )

    def _compare(self) -> bool:
        self._heading("Comparing every row")
        source, copy = bank.contents(self._source_url), bank.contents(self._sink_url)
        for table, (rows, checksum) in source.items():
            verdict = "equal" if copy[table] == source[table] else "DIFFERENT"
            self._console.print(f"  {table:<10}{rows:>8,} rows  {checksum[:12]}  {verdict}")
        whole = self._reads - self._torn_reads
        self._console.print(f"  the copy's balances added up in {whole:,} of {self._reads:,} reads")
        matches = source == copy and not self._torn_reads
        verdict = (
            "The copy matches the source." if matches else "The copy does NOT match the source."
        )
        self._console.print(verdict, style="bold green" if matches else "bold red")
        return matches

    def _copied(self) -> int:
        """Return the number of transfers in the copy, and count the read if it is inconsistent."""
        balances = bank.Balances.read(self._sink)
        self._reads += 1
        self._torn_reads += not balances.add_up
        return balances.transfers

    def _heading(self, line: str) -> None:
        self._console.print(line, style="bold")
