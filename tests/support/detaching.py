"""A pipeline with a healthy sink and a second one whose link a test can break."""

from pumphouse_ops.local.proxy import Proxy
from tests.support.rig import eventually

HEALTHY, TROUBLED = "shop/delivery/replica", "shop/delivery/other"


class TwoSinks:
    """`replica` is the rig's own sink. `other` is reached through a proxy."""

    def __init__(self, rig, stack):
        self.rig = rig
        self.other = rig.database(rig.sink.server)
        self.proxy = stack.enter_context(Proxy(rig.sink.server.port))
        self.sinks = {"replica": rig.sink.url, "other": self.proxy.url(self.other.url)}
        rig.source.run("create table items (id serial primary key, body text)")

    def start(self, workers=1, **options):
        self.options = {"sinks": self.sinks, "outbox_mib": 1} | options
        self.rig.start(workers, **self.options)

    def write(self, megabytes=4):
        """In many transactions, and with WAL that does not compress."""
        for _ in range(megabytes * 4):
            self.rig.source.run(
                "insert into items (body) select (select"
                " string_agg(md5(random()::text || n || k), '')"
                " from generate_series(1, 32) k) from generate_series(1, 250) n"
            )

    def until_healthy_has_all(self):
        count = "select count(*) from items"
        eventually(lambda: self.rig.sink.value(count) == self.rig.source.value(count))

    def detach_other(self):
        """Cut its link, and write until the healthy sink has had to go on without it."""
        self.proxy.cut()
        self.write()
        self.until_healthy_has_all()
        assert self.rig.partition(TROUBLED).detached

    def slots(self):
        rows = self.rig.source.run(
            "select slot_name from pg_replication_slots where database = current_database()"
        )
        return sorted("".join(name.split("_")[2:3]) or "main" for (name,) in rows)

    def assert_rejoined(self):
        """Both sinks are right, and nothing is left of the detachment."""
        self.rig.assert_copied()
        self.rig.assert_copied(self.other)
        eventually(
            lambda: not any(each.detached for each in self.rig.admin.find("shop").partitions)
        )
        eventually(lambda: self.slots() == ["main"])
        self.write(1)
        self.rig.assert_copied(self.other)
