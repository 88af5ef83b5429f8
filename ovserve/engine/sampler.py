"""Chooses one sequence's next token. Nothing here sorts the vocabulary."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ovserve.common.events import Choice, Prompt
from ovserve.common.request import GREEDY_BELOW, SamplingParams
from ovserve.engine.adjustments import Adjustments
from ovserve.engine.rules import Rules
from ovserve.errors import EngineError
from ovserve.graphs.kernels.rescoring import rescore
from ovserve.graphs.weights import Matrix

# How many of a 4-bit head's best tokens have their logits computed again at 8 bits.
RESCORED = 256
_LANES = 2048


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        prompt: Prompt,
        index: int,
        table: Matrix | None,
        ends: frozenset[int] = frozenset(),
    ) -> None:
        """`index` tells apart the replies that share a seed. `table` refines a 4-bit head's logits."""
        self._params, self._table = params, table
        self._adjustments, self._rules = Adjustments(params, prompt.tokens), Rules(prompt, params.min_tokens, ends)
        self._random = np.random.default_rng(None if params.seed is None else [params.seed % 2**64, index])

    def sample(
        self, logits: np.ndarray, hidden: np.ndarray, allowed: np.ndarray | None = None, banned: Sequence[int] = ()
    ) -> Choice:
        """`logits` has one entry for each real token, and is overwritten. `allowed` lists the ids to choose from."""
        _check_finite(logits, hidden)
        params, banned = self._params, [*self._rules.banned(), *banned]
        allowed = allowed if self._rules.forced is None else np.array([self._rules.forced])
        count = max(RESCORED, params.top_k if params.top_k < len(logits) else 0)
        with self._adjustments.applied(logits, banned):
            candidates = best(logits, count) if allowed is None else allowed[best(logits[allowed], count)]
        # Logprobs describe the model itself, so they need its own best tokens too.
        refined = candidates if params.logprobs is None else np.union1d(candidates, best(logits, RESCORED))
        if self._table is not None:
            logits[refined] = rescore(self._table, refined, hidden)
        with self._adjustments.applied(logits, banned):
            token = self._choose(logits, candidates, allowed)
        self._adjustments.count(token)
        self._rules.count(token)
        return Choice(token) if params.logprobs is None else _with_logprobs(token, logits, refined, params.logprobs)

    def score(self, token: int, logits: np.ndarray, hidden: np.ndarray) -> Choice:
        """How likely a token of the prompt was, given the logits before it."""
        _check_finite(logits, hidden)
        refined = np.union1d(best(logits, RESCORED), [token])
        if self._table is not None:
            logits[refined] = rescore(self._table, refined, hidden)
        choice = _with_logprobs(token, logits, refined, self._params.prompt_logprobs or 0)
        return replace(choice, rank=1 + int(np.count_nonzero(logits > logits[token])))

    def _choose(self, logits: np.ndarray, candidates: np.ndarray, allowed: np.ndarray | None) -> int:
        top_k = self._params.top_k
        if self._params.temperature < GREEDY_BELOW:
            return int(candidates[logits[candidates].argmax()])
        if not 0 < top_k < len(logits):
            return self._draw(logits) if allowed is None else int(allowed[self._draw(logits[allowed])])
        kept = candidates[best(logits[candidates], top_k)]
        return int(kept[self._draw(logits[kept])])

    def _draw(self, logits: np.ndarray) -> int:
        """Top-p by rejection: a draw is accepted if the tokens likelier than it weigh less than the nucleus."""
        params = self._params
        weights = logits - logits.max()
        weights /= params.temperature
        np.exp(weights, out=weights)
        nucleus = params.top_p * weights.sum()
        if params.min_p:
            weights *= weights >= params.min_p
        while True:
            index = _weighted_index(weights, self._random)
            if params.top_p == 1:
                return index
            weights *= weights > weights[index]
            likelier = weights.sum()
            if likelier < nucleus or not likelier:
                return index


def best(logits: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest logits, in ascending order of index."""
    if count <= _LANES // 4 and len(logits) >= 4 * _LANES:
        # The best of each lane is a different token, so the count-th of those is a floor for the winners.
        peaks = logits[: len(logits) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
        indices = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    else:
        indices = np.arange(len(logits))
    return np.sort(indices[np.argpartition(logits[indices], -count)[-count:]]) if len(indices) > count else indices


def _check_finite(logits: np.ndarray, hidden: np.ndarray) -> None:
    if not (np.isfinite(hidden).all() and np.isfinite(logits.max())):
        raise EngineError("The model produced a value that is not finite.")


def _weighted_index(weights: np.ndarray, random: np.random.Generator) -> int:
    """Draws a run of tokens and then one within it, as a running sum of the whole vocabulary is slow."""
    start = 0
    if len(weights) > _LANES:
        start = _LANES * _weighted_index(np.add.reduceat(weights, np.arange(0, len(weights), _LANES)), random)
    totals = weights[start : start + _LANES].cumsum(dtype=np.float64)
    return start + int(totals.searchsorted(random.random() * totals[-1], side="right"))


def _with_logprobs(token: int, logits: np.ndarray, candidates: np.ndarray, count: int) -> Choice:
    peak = logits.max()
    log_total = float(peak + np.log(np.exp(logits - peak).sum()))
    likeliest = candidates[np.argsort(-logits[candidates], kind="stable")[:count]]
    alternatives = tuple((int(other), float(logits[other]) - log_total) for other in likeliest)
    return Choice(token, float(logits[token]) - log_total, alternatives)
