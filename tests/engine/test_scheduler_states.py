"""The scheduler and the prefix cache under any order of arrivals, steps, drafts, hand-offs and cancellations."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ovserve.engine.sequence import SequenceStatus
from ovserve.graphs.batch import ZERO_SLOT, blocks_held
from tests.support.scheduling import Machine, capacity

LONGEST = 6 * 32  # all that the smallest cache holds


class Scheduling(RuleBasedStateMachine):
    @initialize(
        windows=st.sampled_from([(0,), (0,), (20,), (0, 40), (33, 64)]),
        slot=st.sampled_from([0, 2]),
        slack=st.integers(0, 12),
        caching=st.booleans(),
        local=st.sampled_from([None, 0, 20]),
    )
    def with_little_memory(self, windows, slot, slack, caching, local):
        least = sum(blocks_held(window, LONGEST, 35) for window in windows)
        self.machine = Machine(capacity(35, 3, 9, 7, slot, least + slot + slack, windows), caching, local)
        self.scheduler, self.lengths = self.machine.scheduler, {}

    @rule(
        shared=st.sampled_from([0, 31, 32, 64, 100]),
        own=st.integers(1, 40),
        kind=st.integers(0, 2),
        reply=st.integers(1, 50),
    )
    def arrive(self, shared, own, kind, reply):
        tokens = [*range(shared), *[1000 + kind] * own]
        sequence = self.machine.start(tokens, boundaries=(shared // 2, shared), salt="another" * (kind == 2))
        self.lengths[sequence] = min(len(tokens) + reply, LONGEST)

    @precondition(lambda self: self.lengths)
    @rule(data=st.data())
    def cancel(self, data):
        self.end(data.draw(st.sampled_from(list(self.lengths))))

    @rule(count=st.integers(1, 12), drafts=st.integers(0, 3), accepted=st.integers(0, 3))
    def step(self, count, drafts, accepted):
        for _ in range(count):
            room = min((length - len(sequence.tokens) - 1 for sequence, length in self.lengths.items()), default=0)
            computed = self.machine.step(min(drafts, room), accepted)
            assert computed or not self.lengths or self.remote(), "it has work, and does none"
            for sequence in [s for s, length in self.lengths.items() if len(s.tokens) >= length]:
                self.end(sequence)

    @precondition(lambda self: self.remote())
    @rule(data=st.data())
    def hand_off(self, data):
        self.machine.hand_off(data.draw(st.sampled_from(self.remote())))

    @invariant()
    def every_reference_has_an_owner(self):
        cache, running = self.machine.cache, self.scheduler.running
        pools, owners = cache.pools, (*running, *cache.prefixes.entries)
        for window, pool in pools.blocks.items():
            assert pool.ref_counts == Counter(block for owner in owners for block in owner.tables[window].blocks)
            assert all(len(each.tables[window].blocks) <= blocks_held(window, LONGEST, 35) for each in running)
        assert pools.slots.ref_counts == Counter(slot for owner in owners for slot in owner.slots)
        assert ZERO_SLOT not in pools.slots.ref_counts and pools.has_room({}, 0) and not cache.leaks()
        assert {*running, *self.scheduler.waiting} == set(self.lengths)

    def teardown(self):
        """Whatever has happened, the rest finish."""
        for _ in range(3000 if hasattr(self, "lengths") else 0):
            if not self.lengths:
                return
            self.step(1, 0, 0)
            for sequence in self.remote():
                self.machine.hand_off(sequence)
        assert not getattr(self, "lengths", None)

    def remote(self):
        return [
            sequence for sequence in self.scheduler.running if sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV
        ]

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.lengths[sequence]


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(deadline=None, max_examples=200, stateful_step_count=40, derandomize=True)


def test_a_leak_is_counted():
    cache = Machine().cache
    cache.pools.blocks[0].allocate(), cache.pools.slots.allocate()
    assert cache.leaks() == 2
