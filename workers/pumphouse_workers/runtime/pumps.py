"""Starts the right pump for each kind of partition."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace

from pumphouse.coordination.group import Group
from pumphouse.coordination.keys import PartitionKind
from pumphouse.functions.queues import parse_queue
from pumphouse.session import Claim, Session
from pumphouse_workers import connectors
from pumphouse_workers.capture.pump import Capture
from pumphouse_workers.delivery.pump import Delivery
from pumphouse_workers.functions.shard import ShardPump
from pumphouse_workers.kafka_connect.pump import watch
from pumphouse_workers.runtime import decision_stores
from pumphouse_workers.runtime.connector_context import connector_context
from pumphouse_workers.runtime.runner_control import RunnerControl
from pumphouse_workers.runtime.settings import WorkerContext
from pumphouse_workers.transforms.chain import TransformChain


@dataclass
class Pumps:
    """Builds and runs the pump of one claimed partition, on its `PartitionRunner`'s thread.

    The runner calls `run` again after each error. A source or a sink is opened afresh each time,
    with the session's fencing token, and given to `Capture` or `Delivery`. Before that, `Pumps`
    checks that Redis has not lost an operator's decision, such as a pause.
    """

    session: Session
    claim: Claim
    group: Group
    control: RunnerControl
    worker: WorkerContext
    #: The runs of Redis in which its decisions were compared with those stored elsewhere.
    _checked_runs: set[str] = field(default_factory=set)

    def run(self) -> None:
        """Connect, and pump until told to stop or until the pump must be started again."""
        by_kind: dict[PartitionKind, Callable[[], None]] = {
            "capture": self._capture,
            "delivery": self._deliver,
            "function": self._run_calls,
            "connector": self._watch_connector,
        }
        by_kind[self.session.partition.kind]()

    def _capture(self) -> None:
        self._check_decisions(self.claim.unchecked_run)
        spec = self.claim.spec
        context = connector_context(self.session, self.control, self.worker.queues)
        connector = connectors.for_source(spec.source, self.worker.settings.secrets)
        with closing(connector.open(replace(context, column_rules=spec.column_rules))) as source:
            Capture(self.session, self.claim, source, self.control, self._check_decisions).run()

    def _deliver(self) -> None:
        self._check_decisions(self.claim.unchecked_run)
        secrets, pipeline = self.worker.settings.secrets, self.claim.spec
        spec = pipeline.sinks[self.session.partition.sink or ""]
        context = connector_context(self.session, self.control, self.worker.queues)
        connector = connectors.for_sink(spec, secrets)
        with closing(connector.open(context)) as sink:
            Delivery(
                self.session,
                self.control,
                spec,
                sink,
                connector.capabilities,
                connectors.source_capabilities(pipeline.source),
                TransformChain.for_sink(spec, secrets),
            ).run()

    def _run_calls(self) -> None:
        queue = parse_queue(self.claim.service)
        store = self.worker.queues.store_of(queue)
        ShardPump(self.session, queue, store, self.worker.pool, self.control).run()

    def _watch_connector(self) -> None:
        watch(self.session, self.claim, self.group, self.worker, self.control)

    def _check_decisions(self, redis_run: str) -> None:
        """Restore any decision that Redis lost in a restart or a failover. Once for each run."""
        if redis_run in ("", *self._checked_runs):
            return
        partition, admin = self.session.partition, self.worker.admin
        own = partition.sink or decision_stores.SOURCE
        decision_stores.catch_up(admin, partition.pipeline, self.worker.settings.secrets, own)
        # If Redis was behind, this epoch is over.
        self.session.renew()
        admin.note_decisions_checked(str(partition), redis_run)
        self._checked_runs.add(redis_run)
