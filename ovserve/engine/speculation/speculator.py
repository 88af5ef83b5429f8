"""Chooses, for each sequence, where its drafts come from and how many there are, and learns from how they fare."""

import time
from dataclasses import dataclass, field, replace

from ovserve.engine.sequence import Chunk, Sequence
from ovserve.engine.speculation.lookup import MATCH_LENGTHS, Lookup
from ovserve.engine.speculation.mtp import Backlog, MtpHead
from ovserve.engine.speculation.pacing import AcceptanceRate, Pacer

# Each draft of a model with recurrent state takes a slot of it.
MOST_DRAFTS, _MOST_STATELESS_DRAFTS, _MOST_MTP_DRAFTS = 7, 15, 4
_MOST_IN_A_STEP, _MOST_SEQUENCES = 32, 24
# A head whose drafts don't pay still makes a guess this often, unverified, to learn whether they now would.
_PROBE_EVERY = 12
_LOOKUP_RATES = dict(zip(MATCH_LENGTHS, (0.9, 0.65, 0.35, 0.15), strict=True))


@dataclass
class _Drafting:
    mtp_rate: AcceptanceRate
    lookup_rates: dict[int, AcceptanceRate] = field(
        default_factory=lambda: {n: AcceptanceRate(3 * p) for n, p in _LOOKUP_RATES.items()}
    )
    lookup: Lookup = field(default_factory=Lookup)
    backlog: Backlog = field(default_factory=Backlog)
    found: list[int] = field(default_factory=list)  # by lookup, for this step
    uses_mtp: bool = False
    guesses: list[tuple[AcceptanceRate, list[int]]] = field(default_factory=list)  # verified in this step or not


class Speculator:
    def __init__(self, head: MtpHead | None, *, recurrent: bool) -> None:
        self.head, self.pacer = head, Pacer()
        self.drafted = self.accepted = 0
        self._most = MOST_DRAFTS if recurrent else _MOST_STATELESS_DRAFTS
        self._sequences: dict[Sequence, _Drafting] = {}
        self._mtp_rate, self._steps = AcceptanceRate(2.1), 0  # over all sequences; a new one starts from these

    def plan(self, room: dict[Sequence, int]) -> dict[Sequence, int]:
        """How many drafts each sequence should have, of the most that it has `room` for. They must all be decoding."""
        if len(room) > _MOST_SEQUENCES:
            return {}
        offers = []
        for sequence, most in room.items():
            drafting = self._of(sequence)
            length, drafting.found = drafting.lookup.find(sequence.tokens, min(most, self._most))
            drafting.guesses = [(drafting.lookup_rates[length], drafting.found)] if drafting.found else []
            chance = drafting.lookup_rates[length].chance if drafting.found else 0
            drafting.uses_mtp = self._can_draft(sequence) and drafting.mtp_rate.chance > chance
            by_mtp = drafting.mtp_rate.chance, min(most, _MOST_MTP_DRAFTS), True
            offers.append(by_mtp if drafting.uses_mtp else (chance, len(drafting.found), False))
        return dict(zip(room, self.pacer.lengths(offers, len(room), _MOST_IN_A_STEP), strict=True))

    def draft(self, chunks: list[Chunk]) -> None:
        """Gives each sequence the drafts that its chunk has room for."""
        self._steps += 1
        probing = self._steps % _PROBE_EVERY == 0 and len(chunks) <= _MOST_SEQUENCES
        wanted = []
        for chunk in chunks:
            drafting = self._of(sequence := chunk.sequence)
            sequence.drafts = drafting.found[: chunk.drafts]
            if drafting.uses_mtp and chunk.drafts:
                wanted.append((sequence, drafting.backlog, chunk.drafts))
            elif probing and self._can_draft(sequence):
                drafting.uses_mtp = False
                wanted.append((sequence, drafting.backlog, 1))
        if wanted and self.head:
            started, drafts = time.perf_counter(), self.head.draft(wanted)
            self.pacer.timed_head(len(chunks), (time.perf_counter() - started) / max(map(len, drafts)))
            for (sequence, *_), tokens in zip(wanted, drafts, strict=True):
                drafting = self._sequences[sequence]
                drafting.guesses += (drafting.mtp_rate, tokens), (self._mtp_rate, tokens)
                sequence.drafts = tokens if drafting.uses_mtp else sequence.drafts

    def observe(self, chunks: list[Chunk], ended: set[Sequence]) -> None:
        """After the step's tokens have been sampled."""
        steps, row, residual = [], 0, self.head.residual if self.head else None
        for chunk in chunks:
            drafting, sequence = self._of(chunk.sequence), chunk.sequence
            sampled = sequence.tokens[chunk.end - chunk.drafts :]
            for rate, guess in drafting.guesses:
                accepted = _agreement(guess, sampled)
                rate.observe(accepted, rejected=accepted < min(len(guess), len(sampled)))
            drafting.guesses, drafting.uses_mtp = [], False
            self.drafted += chunk.drafts
            self.accepted += _agreement(sequence.drafts[: chunk.drafts], sampled)
            if residual is not None:
                steps.append(
                    (sequence, drafting.backlog, residual[row:][: sequence.computed - chunk.start], sequence in ended)
                )
            row += chunk.count
        if self.head:
            self.head.observe(steps)

    def forget(self, sequence: Sequence) -> None:
        self._sequences.pop(sequence, None)

    def _can_draft(self, sequence: Sequence) -> bool:
        backlog = self._of(sequence).backlog
        return len(backlog.states) > 0 and backlog.end == len(sequence.tokens) - 1

    def _of(self, sequence: Sequence) -> _Drafting:
        if sequence not in self._sequences:
            self._sequences[sequence] = _Drafting(replace(self._mtp_rate, accepted=6 * self._mtp_rate.chance, tried=6))
        return self._sequences[sequence]


def _agreement(guess: list[int], sampled: list[int]) -> int:
    pairs = list(zip(guess, sampled, strict=False))
    return next((index for index, (guessed, drawn) in enumerate(pairs) if guessed != drawn), len(pairs))
