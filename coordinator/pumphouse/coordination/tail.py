"""Listens to a pipeline's batches as capture stages them.

It takes no lease and keeps no position, so nothing waits for it. Redis drops a listener that falls
too far behind, by its client-output-buffer-limit for Pub/Sub.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any

from pumphouse.changes import Batch
from pumphouse.coordination import connection
from pumphouse.coordination.topology import Topology
from pumphouse.errors import Transient

_LOOK_SECONDS = 1.0


def staged_batches(
    topology: Topology, pipeline: str, on_listening: Callable[[], None]
) -> Iterator[Batch]:
    """Yield batches for ever. After a miss, a batch starts beyond the end of the one before."""
    while True:
        with suppress(Transient):
            yield from _until_moved(topology, pipeline, on_listening)
        time.sleep(_LOOK_SECONDS / 10)


def _until_moved(
    topology: Topology, pipeline: str, on_listening: Callable[[], None]
) -> Iterator[Batch]:
    group = topology.locate(pipeline)
    client: Any = group.scripts.client
    with closing(client.pubsub()) as pubsub:
        channel = group.scripts.keys.pipeline(pipeline, "passing")
        connection.call(partial(pubsub.subscribe, channel))
        while True:
            message = connection.call(partial(pubsub.get_message, timeout=_LOOK_SECONDS), 0)
            if message is None:
                if topology.locate(pipeline) is not group:
                    return
            elif message["type"] == "message":
                yield Batch.decode(message["data"])
            else:
                on_listening()
