"""The scheduler and the prefix cache under any order of arrivals, steps, drafts, hand-offs and cancellations."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ovserve.graphs.batch import ZERO_ROW, Capacity
from tests.support.scheduling import Machine

LONGEST = 6 * 32  # all that the smallest cache holds


class Scheduling(RuleBasedStateMachine):
    @initialize(
        row=st.sampled_from([0, 2]),
        slack=st.integers(0, 12),
        caching=st.booleans(),
        local=st.sampled_from([None, 0, 20]),
    )
    def with_little_memory(self, row, slack, caching, local):
        self.machine = Machine(Capacity(35, 3, 9, 7, 1, row, budget=6 + row + slack), caching, local)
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

    @rule(count=st.integers(1, 12), drafts=st.integers(0, 3), standing=st.integers(0, 3))
    def step(self, count, drafts, standing):
        for _ in range(count):
            room = min((length - len(sequence.tokens) - 1 for sequence, length in self.lengths.items()), default=0)
            computed = self.machine.step(min(drafts, room), standing)
            assert computed or not self.lengths or self.delegated(), "it has work, and does none"
            for sequence in [s for s, length in self.lengths.items() if len(s.tokens) >= length]:
                self.end(sequence)

    @precondition(lambda self: self.delegated())
    @rule(data=st.data())
    def hand_off(self, data):
        self.machine.hand_off(data.draw(st.sampled_from(self.delegated())))

    @invariant()
    def every_hold_has_an_owner(self):
        space, running, entries = self.scheduler.space, self.scheduler.running, self.scheduler.cache.entries
        assert space.blocks.holders == Counter(block for owner in (*running, *entries) for block in owner.blocks)
        rows = [row for sequence in running for row in (sequence.row, sequence.saved_row) if row is not None]
        assert space.rows.holders == Counter([*rows, *(row for entry in entries for row in entry.rows)])
        assert ZERO_ROW not in space.rows.holders and space.has_room(0, 0) and not self.scheduler.leaks()
        assert {*running, *self.scheduler.waiting} == set(self.lengths)

    def teardown(self):
        """Whatever has happened, the rest finish."""
        for _ in range(3000 if hasattr(self, "lengths") else 0):
            if not self.lengths:
                return
            self.step(1, 0, 0)
            for sequence in self.delegated():
                self.machine.hand_off(sequence)
        assert not getattr(self, "lengths", None)

    def delegated(self):
        return [sequence for sequence in self.scheduler.running if sequence.delegated]

    def end(self, sequence):
        self.scheduler.remove(sequence)
        del self.lengths[sequence]


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(deadline=None, max_examples=100, stateful_step_count=40, derandomize=True)


def test_a_leak_is_counted():
    scheduler = Machine().scheduler
    scheduler.space.blocks.take(), scheduler.space.rows.take()
    assert scheduler.leaks() == 2
