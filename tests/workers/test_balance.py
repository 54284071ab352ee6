from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from pumphouse_workers.runtime.balance import assign

NAMES = list("abcdef")
workers = st.sets(st.sampled_from(NAMES), min_size=1)
partitions = st.builds(
    "p{}/{}".format, st.integers(0, 12), st.sampled_from(["capture", "d/1", "d/2"])
)
ownerships = st.dictionaries(partitions, st.sampled_from([None, *NAMES]))


@given(workers, ownerships)
def test_counts_are_within_one_and_no_fewer_moves_would_do(workers, owners):
    plan = assign(workers, owners)
    assert plan.keys() == owners.keys()
    counts = [list(plan.values()).count(worker) for worker in workers]
    assert sum(counts) == len(owners)
    assert max(counts) - min(counts) <= 1

    had = sorted(list(owners.values()).count(worker) for worker in workers)
    most_that_can_stay = sum(map(min, had, sorted(counts)))
    assert sum(plan[each] == owners[each] for each in owners) == most_that_can_stay


@given(workers, ownerships, st.randoms())
def test_it_settles_when_its_moves_are_made_one_at_a_time(workers, owners, random):
    owners = {each: owner if owner in workers else None for each, owner in owners.items()}
    for _ in range(2 * len(owners) + 1):
        plan = assign(workers, owners)
        pending = sorted(each for each in owners if plan[each] != owners[each])
        if not pending:
            break
        chosen = random.choice(pending)
        owners[chosen] = None if owners[chosen] else plan[chosen]
    assert assign(workers, owners) == owners


def test_a_pipeline_is_spread_over_the_workers():
    owners = {f"p{n}/{role}": None for n in range(6) for role in ("capture", "d/1")}
    for before in (owners, dict.fromkeys(owners, "a")):
        plan = assign("abc", before)
        together = Counter(
            (partition.partition("/")[0], worker) for partition, worker in plan.items()
        )
        assert max(together.values()) == 1


@given(workers, ownerships, ownerships, st.dictionaries(st.sampled_from(NAMES), st.integers(0, 9)))
def test_pins_hold_and_the_rest_is_balanced_around_them(workers, owners, pins, elsewhere):
    owners = dict.fromkeys(pins) | owners
    plan = assign(workers, owners, pins, elsewhere)
    assert plan.keys() == owners.keys()
    load = Counter(plan.values()) + Counter(elsewhere)
    for partition, worker in plan.items():
        if pins.get(partition) in workers:
            assert worker == pins[partition]
        else:
            assert load[worker] <= min(load[each] for each in workers) + 1
    assert assign(workers, plan, pins, elsewhere) == plan
