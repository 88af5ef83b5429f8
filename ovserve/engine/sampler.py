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

# How many of a 4-bit head's best tokens are scored again at 8 bits.
RESCORED = 256
_LANES = 2048


class Sampler:
    def __init__(
        self,
        options: SamplingParams,
        prompt: Prompt,
        index: int,
        table: Matrix | None,
        ends: frozenset[int] = frozenset(),
    ) -> None:
        """`index` tells apart the replies that share a seed. `table` refines a 4-bit head's scores."""
        self._options, self._table = options, table
        self._adjustments, self._rules = Adjustments(options, prompt.tokens), Rules(prompt, options.min_tokens, ends)
        self._random = np.random.default_rng(None if options.seed is None else [options.seed % 2**64, index])

    def sample(
        self, scores: np.ndarray, hidden: np.ndarray, allowed: np.ndarray | None = None, banned: Sequence[int] = ()
    ) -> Choice:
        """`scores` has one entry for each real token, and is overwritten. `allowed` lists the ids to choose from."""
        _check_finite(scores, hidden)
        options, banned = self._options, [*self._rules.banned(), *banned]
        allowed = allowed if self._rules.forced is None else np.array([self._rules.forced])
        count = max(RESCORED, options.top_k if options.top_k < len(scores) else 0)
        with self._adjustments.applied(scores, banned):
            candidates = best(scores, count) if allowed is None else allowed[best(scores[allowed], count)]
        # Logprobs describe the model itself, so they need its own best tokens too.
        refined = candidates if options.logprobs is None else np.union1d(candidates, best(scores, RESCORED))
        if self._table is not None:
            scores[refined] = rescore(self._table, refined, hidden)
        with self._adjustments.applied(scores, banned):
            token = self._choose(scores, candidates, allowed)
        self._adjustments.count(token)
        self._rules.count(token)
        return Choice(token) if options.logprobs is None else _with_logprobs(token, scores, refined, options.logprobs)

    def score(self, token: int, scores: np.ndarray, hidden: np.ndarray) -> Choice:
        """How likely a token of the prompt was, given the scores before it."""
        _check_finite(scores, hidden)
        refined = np.union1d(best(scores, RESCORED), [token])
        if self._table is not None:
            scores[refined] = rescore(self._table, refined, hidden)
        choice = _with_logprobs(token, scores, refined, self._options.prompt_logprobs or 0)
        return replace(choice, rank=1 + int(np.count_nonzero(scores > scores[token])))

    def _choose(self, scores: np.ndarray, candidates: np.ndarray, allowed: np.ndarray | None) -> int:
        top_k = self._options.top_k
        if self._options.temperature < GREEDY_BELOW:
            return int(candidates[scores[candidates].argmax()])
        if not 0 < top_k < len(scores):
            return self._draw(scores) if allowed is None else int(allowed[self._draw(scores[allowed])])
        kept = candidates[best(scores[candidates], top_k)]
        return int(kept[self._draw(scores[kept])])

    def _draw(self, scores: np.ndarray) -> int:
        """Top-p by rejection: a draw stands if the tokens likelier than it weigh less than the nucleus."""
        options = self._options
        weights = scores - scores.max()
        weights /= options.temperature
        np.exp(weights, out=weights)
        nucleus = options.top_p * weights.sum()
        if options.min_p:
            weights *= weights >= options.min_p
        while True:
            index = _weighted_index(weights, self._random)
            if options.top_p == 1:
                return index
            weights *= weights > weights[index]
            likelier = weights.sum()
            if likelier < nucleus or not likelier:
                return index


def best(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores, in ascending order of index."""
    if count <= _LANES // 4 and len(scores) >= 4 * _LANES:
        # The best of each lane is a different token, so the count-th of those is a floor for the winners.
        peaks = scores[: len(scores) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
        indices = np.flatnonzero(scores >= np.partition(peaks, -count)[-count])
    else:
        indices = np.arange(len(scores))
    return np.sort(indices[np.argpartition(scores[indices], -count)[-count:]]) if len(indices) > count else indices


def _check_finite(scores: np.ndarray, hidden: np.ndarray) -> None:
    if not (np.isfinite(hidden).all() and np.isfinite(scores.max())):
        raise EngineError("The model produced a value that is not finite.")


def _weighted_index(weights: np.ndarray, random: np.random.Generator) -> int:
    """Draws a run of tokens and then one within it, as a running sum of the whole vocabulary is slow."""
    start = 0
    if len(weights) > _LANES:
        start = _LANES * _weighted_index(np.add.reduceat(weights, np.arange(0, len(weights), _LANES)), random)
    totals = weights[start : start + _LANES].cumsum(dtype=np.float64)
    return start + int(totals.searchsorted(random.random() * totals[-1], side="right"))


def _with_logprobs(token: int, scores: np.ndarray, candidates: np.ndarray, count: int) -> Choice:
    peak = scores.max()
    log_total = float(peak + np.log(np.exp(scores - peak).sum()))
    likeliest = candidates[np.argsort(-scores[candidates], kind="stable")[:count]]
    alternatives = tuple((int(other), float(scores[other]) - log_total) for other in likeliest)
    return Choice(token, float(scores[token]) - log_total, alternatives)
