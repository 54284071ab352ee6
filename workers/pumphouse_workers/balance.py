"""Who should own what. Every worker computes the same answer, so none has to coordinate."""

from collections import Counter
from collections.abc import Collection, Mapping


def assign(workers: Collection[str], owners: Mapping[str, str | None]) -> dict[str, str]:
    """Maps each partition to a worker.

    Counts end within one of each other, with the fewest moves that allows. Where that leaves a
    choice, a pipeline's partitions are kept apart.
    """
    if not workers:
        return {}
    held: dict[str, list[str]] = {worker: [] for worker in sorted(workers)}
    free: list[str] = []
    for partition, owner in sorted(owners.items()):
        held.get(owner or "", free).append(partition)

    # `larger` workers may have one more than the share. Those that already do keep it.
    share, larger = divmod(len(owners), len(held))
    for worker in sorted(held, key=lambda worker: -len(held[worker])):
        allowed = share
        if larger and len(held[worker]) > share:
            allowed, larger = share + 1, larger - 1
        held[worker], shed = _keep(held[worker], allowed)
        free += shed

    siblings = Counter((worker, _pipeline(kept)) for worker in held for kept in held[worker])
    for partition in sorted(free):
        pipeline = _pipeline(partition)
        _, count, taker = min(
            (siblings[worker, pipeline], len(kept), worker)
            for worker, kept in held.items()
            if len(kept) < share + bool(larger)
        )
        larger -= count == share
        held[taker].append(partition)
        siblings[taker, pipeline] += 1
    return {partition: worker for worker, kept in held.items() for partition in kept}


def _keep(partitions: list[str], allowed: int) -> tuple[list[str], list[str]]:
    """Splits into kept and shed, keeping one partition of each pipeline before any second one."""
    seen: Counter[str] = Counter()
    rank = {}
    for partition in partitions:
        rank[partition] = seen[_pipeline(partition)]
        seen[_pipeline(partition)] += 1
    ordered = sorted(partitions, key=rank.__getitem__)
    return ordered[:allowed], ordered[allowed:]


def _pipeline(partition: str) -> str:
    return partition.partition("/")[0]
