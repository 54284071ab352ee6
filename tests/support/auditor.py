"""Reads a copy of the bank over and over, and remembers anything that should never be seen."""

import threading

import psycopg

from pumphouse_ops.local.bank import Books
from tests.support.rig import eventually


class Auditor:
    def __init__(self, url):
        self.transfers = 0
        self._reads = 0
        self._faults = []
        self._url = url
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()
        assert self._reads > 0
        assert self._faults == []

    def until_it_has(self, teller, more=20):
        """Waits for transfers that the teller has not made yet."""
        target = teller.confirmed + more
        eventually(lambda: self.transfers >= target)

    def _run(self):
        while not self._stop.wait(0.02):
            try:
                with psycopg.connect(self._url, autocommit=True) as connection:
                    while not self._stop.wait(0.01):
                        self._judge(Books.read(connection))
            except psycopg.OperationalError:
                continue
            except psycopg.Error as error:
                self._faults.append(error)

    def _judge(self, books):
        if not books.add_up or books.transfers < self.transfers:
            self._faults.append((self.transfers, books))
        self.transfers = books.transfers
        self._reads += 1
