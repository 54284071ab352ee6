"""Checks a copy of the bank continuously while a test runs."""

from pumphouse_ops.chaos.observer import Reader
from tests.support.rig import eventually


class Auditor(Reader):
    """Fails the test on exit if any read failed, saw part of a transaction, or went backwards."""

    def __exit__(self, *_):
        super().__exit__()
        counts = [each.transfers for each in self.reads]
        assert counts and counts == sorted(counts) and not self.unreadable
        assert [each for each in self.reads if not each.add_up] == []

    def until_it_has(self, writer, more=20):
        """Wait until the copy has `more` transfers beyond those committed so far."""
        target = writer.confirmed + more
        eventually(lambda: self.reads and self.reads[-1].transfers >= target)
