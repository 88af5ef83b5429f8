"""How many drafts pay, from their acceptance rate and what they cost on this machine under this load."""

from dataclasses import dataclass

# An estimate forgets at this rate for each new observation.
_MEMORY = 0.94
_COST_MEMORY = 0.8
# A plain step is timed this often, to know what drafts are being compared with.
_PLAIN_EVERY = 64
# Drafts must win by this much, as their costs are measured with noise.
_MARGIN = 1.05


@dataclass
class AcceptanceRate:
    """The chance that a draft is accepted, given that those before it were."""

    accepted: float
    tried: float = 3

    @property
    def chance(self) -> float:
        return self.accepted / self.tried

    def observe(self, accepted: int, *, rejected: bool) -> None:
        for outcome in [1] * accepted + [0] * rejected:
            self.accepted, self.tried = self.accepted * _MEMORY + outcome, self.tried * _MEMORY + 1


@dataclass
class _Costs:
    """At one number of sequences."""

    verifying: float  # one more token, as a share of a plain step
    drafting: float = 0.08  # one run of the MTP head, likewise
    plain_seconds: float = 0
    since_plain: int = _PLAIN_EVERY


class Pacer:
    def __init__(self) -> None:
        self._costs: dict[int, _Costs] = {}

    def lengths(self, offers: list[tuple[float, int, bool]], sequences: int, most: int) -> list[int]:
        """Each offer is a sequence's acceptance rate, how many it can draft, and whether with the MTP head."""
        costs, lengths = self._at(sequences), [0] * len(offers)
        if costs.since_plain >= _PLAIN_EVERY:
            return lengths
        gains = [
            (chance**depth, -depth, n) for n, (chance, count, _) in enumerate(offers) for depth in range(1, count + 1)
        ]
        tokens, time, head_runs = float(sequences), 1.0, 0
        for gain, _, index in sorted(gains, reverse=True)[:most]:
            # One run of the head drafts a token for every sequence.
            new_run = offers[index][2] and lengths[index] == head_runs
            cost = (
                costs.verifying + costs.drafting * new_run / sum(offer[2] for offer in offers)
                if new_run
                else costs.verifying
            )
            if gain / cost < _MARGIN * tokens / time:
                break
            lengths[index], head_runs, tokens, time = (
                lengths[index] + 1,
                head_runs + new_run,
                tokens + gain,
                time + cost,
            )
        return lengths

    def timed_step(self, sequences: int, drafts: int, seconds: float) -> None:
        costs = self._at(sequences)
        if not drafts:
            stale = costs.since_plain > 0
            costs.plain_seconds, costs.since_plain = seconds if stale else _blend(costs.plain_seconds, seconds), 0
            # What was dear when it was last tried may have been so by chance.
            costs.verifying = min(costs.verifying, costs.verifying * 0.998 + _guess(sequences) * 0.002)
        elif costs.plain_seconds:
            costs.since_plain += 1
            measured = (seconds / costs.plain_seconds - 1) / drafts
            costs.verifying = _blend(costs.verifying, min(max(measured, _guess(sequences) / 4), 1 / sequences))

    def timed_head(self, sequences: int, seconds: float) -> None:
        if (costs := self._at(sequences)).plain_seconds:
            costs.drafting = _blend(costs.drafting, min(seconds / costs.plain_seconds, 1))

    def _at(self, sequences: int) -> _Costs:
        return self._costs.setdefault(sequences, _Costs(_guess(sequences)))


def _guess(sequences: int) -> float:
    """Reading the weights costs about as much as computing five tokens."""
    return 1 / (sequences + 5)


def _blend(old: float, new: float) -> float:
    return old * _COST_MEMORY + new * (1 - _COST_MEMORY)
