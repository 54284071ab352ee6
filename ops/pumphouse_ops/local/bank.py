"""Transfers between accounts: a workload that exposes any lost, repeated or partial transaction."""

import random
import threading
import time
from dataclasses import dataclass
from typing import Self

import psycopg

OPENING_BALANCE = 1000
TABLES = ("accounts", "transfers", "entries")

# `entries` has no key, so a change that is applied twice shows as an extra row.
_SCHEMA = """
create table accounts (id int primary key, balance bigint not null, moves bigint default 0);
create table transfers (id bigint generated always as identity primary key, amount int not null);
create table entries (account int not null, amount int not null);
alter table entries replica identity full;
"""
_TRANSFER = """
with moved as (
  update accounts set balance = balance + m.amount, moves = moves + 1
  from (values (%(low)s, %(amount)s), (%(high)s, -%(amount)s)) as m (account, amount)
  where id = m.account returning m.account, m.amount
), noted as (insert into entries select * from moved)
insert into transfers (amount) values (%(amount)s)
"""
_BALANCES = """
select count(*), coalesce(sum(balance), 0)::int8, coalesce(sum(moves), 0)::int8,
  (select count(*) from transfers), (select count(*) from entries),
  (select coalesce(max(id), 0) from transfers) from accounts
"""


@dataclass(frozen=True)
class Balances:
    """The bank's totals, read in one snapshot."""

    accounts: int
    balance: int
    moves: int
    transfers: int
    entries: int
    last_transfer: int

    @classmethod
    def read(cls, connection: psycopg.Connection) -> "Balances":
        return cls(*connection.execute(_BALANCES).fetchall()[0])

    @property
    def add_up(self) -> bool:
        """Whether the totals agree with each other, as they do after each whole transaction."""
        whole = self.moves == self.entries == 2 * self.transfers
        return whole and self.balance == self.accounts * OPENING_BALANCE


def create(url: str, accounts: int) -> None:
    """Create the bank's tables, and open `accounts` accounts with equal balances."""
    with psycopg.connect(url) as connection:
        connection.execute(_SCHEMA)
        connection.execute(
            "insert into accounts select n, %s from generate_series(1, %s) n",
            [OPENING_BALANCE, accounts],
        )


def contents(url: str) -> dict[str, tuple[int, str]]:
    """Return each table's row count and a checksum of all its rows."""
    checksum = (
        "select count(*), md5(coalesce(string_agg(t::text, '' order by t::text), '')) from {} t"
    )
    with psycopg.connect(url) as connection:
        return {table: connection.execute(checksum.format(table)).fetchall()[0] for table in TABLES}


class TransferWriter:
    """Makes transfers on a thread, inside a `with` block. Reconnects if the server restarts."""

    def __init__(self, url: str, accounts: int, per_second: float, seed: int = 0) -> None:
        #: How many transfers the server has confirmed as committed.
        self.confirmed = 0
        self._url = url
        self._accounts = accounts
        self._interval_seconds = 1 / per_second
        self._random = random.Random(seed)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                with psycopg.connect(self._url, autocommit=True) as connection:
                    self._transfer_until_stopped(connection)
            except psycopg.OperationalError:
                self._stop.wait(0.05)

    def _transfer_until_stopped(self, connection: psycopg.Connection) -> None:
        due = time.monotonic()
        while not self._stop.wait(max(0, due - time.monotonic())):
            low, high = sorted(self._random.sample(range(1, self._accounts + 1), 2))
            amount = self._random.randint(-50, 50)
            connection.execute(_TRANSFER, {"low": low, "high": high, "amount": amount})
            self.confirmed += 1
            due = max(due + self._interval_seconds, time.monotonic() - 0.1)
