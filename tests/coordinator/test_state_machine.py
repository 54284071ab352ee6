"""Any order of calls on the real Lua scripts, against a model of what they promise."""

import secrets
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    invariant,
    rule,
    run_state_machine_as_test,
)

from pumphouse import Cluster, Frozen, Refused, Session
from pumphouse_ops.local.servers import Redis
from tests.support.samples import at, batch

CAPTURE, DELIVERIES = "p/capture", ("p/delivery/a", "p/delivery/b")
partitions = st.sampled_from([CAPTURE, *DELIVERIES])


@dataclass
class Handle:
    session: Session
    partition: str
    #: The model's count of ownerships that had ended when it was opened.
    generation: int
    dead: bool = False


class Leases(RuleBasedStateMachine):
    handles = Bundle("handles")

    def __init__(self, home_url, far_url):
        super().__init__()
        self.cluster = Cluster(home_url, f"machine-{secrets.token_hex(4)}")
        self.cluster.topology.add_group("far", far_url)
        self.cluster.admin.declare("p", sinks=["a", "b"])
        self.generation = dict.fromkeys([CAPTURE, *DELIVERIES], 0)
        self.owner = dict.fromkeys(self.generation)
        self.tokens = {partition: [] for partition in self.generation}
        self.frozen = set()
        self.group = "home"
        self.checkpoints = dict.fromkeys(DELIVERIES)
        self.outbox, self.tail = [], 0

    def teardown(self):
        self.cluster.close()

    def end(self, partition):
        self.generation[partition] += 1
        self.owner[partition] = None

    def call(self, handle, allowed, action):
        """Makes the call, which must be refused unless the model allows it."""
        if allowed and not handle.dead:
            action()
            return True
        with pytest.raises(Refused):
            action()
        handle.dead = True
        return False

    def as_owner(self, handle, action):
        return self.call(handle, self.owner[handle.partition] is handle, action)

    @rule(target=handles, partition=partitions, claim=st.sampled_from([True, True, False]))
    def open(self, partition, claim):
        if partition in self.frozen:
            with pytest.raises(Frozen):
                self.cluster.open(partition)
            self.cluster.admin.thaw(partition)
            self.frozen.remove(partition)
        handle = Handle(self.cluster.open(partition), partition, self.generation[partition])
        if claim:
            self.claim(handle)
        return handle

    @rule(handle=handles)
    def claim(self, handle):
        owner = self.owner[handle.partition]
        current = handle.generation == self.generation[handle.partition]
        allowed = current and (owner is None or owner is handle)
        if self.call(handle, allowed, lambda: handle.session.claim("w", None, 600)) and not owner:
            self.owner[handle.partition] = handle
            self.tokens[handle.partition].append(handle.session.token)

    @rule(handle=handles)
    def renew(self, handle):
        self.as_owner(handle, handle.session.renew)

    @rule(handle=handles)
    def complete(self, handle):
        if self.as_owner(handle, handle.session.complete):
            self.end(handle.partition)

    @rule(handle=handles, offset=st.integers(1, 6), repeats=st.integers(1, 2))
    def pump(self, handle, offset, repeats):
        for _ in range(repeats):
            if handle.partition == CAPTURE:
                done = self.as_owner(
                    handle, lambda: handle.session.stage(batch(self.tail, self.tail + 1))
                )
            else:
                done = self.as_owner(handle, lambda: handle.session.checkpoint(at(offset)))
        if done and handle.partition == CAPTURE:
            self.tail += 1
            self.outbox.append(at(self.tail))
        elif done:
            self.checkpoints[handle.partition] = at(offset)
            if oldest := self.oldest():
                self.outbox = [through for through in self.outbox if through > oldest]
            read = [entry.batch.through for entry in handle.session.read(0)]
            assert read == [through for through in self.outbox if through > at(offset)]

    @rule(handle=handles.filter(lambda handle: handle.partition == CAPTURE))
    def reset(self, handle):
        if self.as_owner(handle, lambda: handle.session.reset(handle.session.poll().reset)):
            self.outbox, self.tail = [], 0

    @rule(partition=partitions, freeze=st.booleans())
    def take_away(self, partition, freeze):
        if partition in self.frozen:
            return
        if freeze:
            self.cluster.admin.freeze(partition)
            self.frozen.add(partition)
        else:
            self.cluster.admin.revoke(partition, self.cluster.open(partition).token.epoch, "a test")
        self.end(partition)

    @rule()
    def move(self):
        self.group = "far" if self.group == "home" else "home"
        self.cluster.admin.move("p", self.group)
        for partition in self.generation:
            self.end(partition)
        self.outbox, self.tail = [], 0

    def oldest(self):
        return None if None in self.checkpoints.values() else min(self.checkpoints.values())

    @invariant()
    def each_token_beats_all_before_it(self):
        for tokens in self.tokens.values():
            for earlier in tokens[:-1]:
                assert tokens[-1].may_replace(earlier)
                assert not earlier.may_replace(tokens[-1])

    @invariant()
    def redis_agrees(self):
        for each in self.cluster.admin.find("p").partitions:
            assert each.group == self.group
            assert (each.owner is None) == (self.owner[each.id] is None)
            assert (each.state == "frozen") == (each.id in self.frozen)
            assert each.checkpoint == self.checkpoints.get(each.id)
            assert (each.outbox_bytes > 0) == bool(self.outbox)
        if capture := self.owner[CAPTURE]:
            assert capture.session.poll().oldest_checkpoint == self.oldest()


@pytest.mark.parametrize(
    "examples", [60, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def test_the_scripts_keep_their_promises_in_any_order(redis_server, examples):
    with Redis() as far:
        run_state_machine_as_test(
            lambda: Leases(redis_server.url, far.url),
            settings=settings(max_examples=examples, stateful_step_count=60),
        )
