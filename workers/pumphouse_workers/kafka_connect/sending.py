"""The rq job that sends a connector's command, under its worker's lease."""

import time
from typing import Any

from pumphouse.cluster import Cluster
from pumphouse.external import commands
from pumphouse.external.commands import ConnectorRecord
from pumphouse.external.specs import ConnectorSpec
from pumphouse_workers.kafka_connect.client import ConnectClient

JOB = "connector"


def run_job(cluster: Cluster, argument: Any) -> None:
    """Send the command that is due. Safe to repeat: only one run moves it to `sending`."""
    session = cluster.topology.home.open(argument["partition"], nonce=argument["nonce"])
    service, change = session.partition.pipeline, cluster.registry.change
    spec = ConnectorSpec.model_validate_json(cluster.registry.find(service, "connector").service)
    client = ConnectClient(spec, cluster.secrets)
    seen, run = client.look(), cluster.registry.redis_run_id()
    if command := change(
        service,
        ConnectorRecord,
        lambda each: commands.begin(spec, each, seen, time.time()) if each.run == run else None,
        session,
    ):
        answer = client.send(command, only_failed=bool(seen.failed))
        change(
            service,
            ConnectorRecord,
            lambda each: commands.answered(spec, each, *answer, time.time()),
            session,
        )
