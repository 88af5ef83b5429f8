"""Drafts with a model's own MTP head, on the CPU's kernels.

At each position the head takes the model's final state and the next token, and predicts the one after. Its keys and
values lie in blocks of the same numbers as the model's, so the prefix cache covers them too.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from ovserve.engine.execution.batching import build_batch
from ovserve.engine.execution.cpu_segment import CpuSegment, caches_of
from ovserve.engine.sequence import Chunk, Sequence
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.batch import Capacity
from ovserve.graphs.extras import FREQUENT_TOKENS, MTP
from ovserve.graphs.forms.cpu import CpuForm
from ovserve.graphs.forms.cpu_buffers import Workspace
from ovserve.graphs.stages import MtpStage

# Other languages' tokens are beyond the frequent ones, so a sequence's latest such tokens get logits too.
_RARE_TOKENS = 192
_LONGEST_BACKLOG = 8


@dataclass
class Backlog:
    """The model's states that the head has yet to see, and the rare tokens of one sequence."""

    start: int = 0
    states: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    rare: dict[int, np.ndarray] = field(default_factory=dict)  # each one's row of the model's head, oldest first
    rare_table: tuple[list[int], np.ndarray] | None = None
    searched: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.states)


class MtpHead:
    def __init__(self, stored: StoredModel, capacity: Capacity, workspace: Workspace, last: CpuSegment) -> None:
        """`last` is the segment that ends the model."""
        model, weights, self._last = stored.architecture, stored.weights(MTP), last
        assert model.mtp and model.mtp.layer.attention
        self._embeddings, self._epsilon = stored.table("embeddings"), model.epsilon
        self._head = stored.weights("head").matrix("head", model.vocabulary, model.hidden)
        self._input_scales = self._head.input_scales.values[0].copy() if self._head.input_scales else np.float32(1)
        self._final_gain = stored.weights("head").floats("norm", (model.hidden,)).values
        self._frequent = min(FREQUENT_TOKENS, stored.manifest.vocabulary.size)
        capacity = replace(capacity, step_tokens=capacity.step_tokens + (_LONGEST_BACKLOG + 1) * capacity.sequences)

        # Prefill needs only its keys and values, which is a small part of the layer.
        self._drafting = form = CpuForm(model, capacity, workspace)
        self._final = form.pick(MtpStage().build(model, weights, form, form.hidden)["final"])
        self._logits = form.linear(self._final, self._head.first_rows(self._frequent), None)
        form.end_block()
        self._filling = form = CpuForm(model, capacity, workspace, form.kv_caches)
        net = model.net(weights, form)
        keys, values = model.mtp.keys_and_values(net, model.mtp.input(net, form.hidden, form.embedded))
        form.store_kv(keys, values, model.mtp.layer.attention, len(model.layers))
        form.end_block()
        self.caches = caches_of(form, model)
        for stage in (MTP, "head"):
            stored.weights(stage).release()
        specials = [token.id for token in stored.manifest.vocabulary.added if token.id >= self._frequent]
        self._specials = dict(zip(specials, self._head.decompress(np.array(specials)), strict=True)) if specials else {}

    @property
    def residual(self) -> np.ndarray:
        """The model's, for each token of its last step."""
        return self._last.residual

    def observe(self, steps: list[tuple[Sequence, Backlog, np.ndarray, bool]]) -> None:
        """For each sequence, the residual stream of the tokens just computed, and whether it has ended."""
        due = []
        for sequence, backlog, residual, ended in steps:
            squares = np.einsum("tw,tw->t", residual, residual)[:, None]
            final, start = (
                residual * self._final_gain / np.sqrt(squares / residual.shape[1] + self._epsilon),
                sequence.computed - len(residual),
            )
            follows = backlog.end == start and len(backlog.states)
            backlog.start, backlog.states = (
                (backlog.start, np.concatenate([backlog.states, final])) if follows else (start, final)
            )
            # The last state stays for the next draft.
            if (
                count := len(backlog.states)
                if ended
                else (len(backlog.states) > _LONGEST_BACKLOG) * (len(backlog.states) - 1)
            ):
                due.append((sequence, backlog, count))
        if due:
            self._run(self._filling, [(s, b.start, b.states[:n], s.tokens[b.start + 1 :][:n]) for s, b, n in due])
            for _, backlog, count in due:
                backlog.start, backlog.states = backlog.start + count, backlog.states[count:]

    def draft(self, wanted: list[tuple[Sequence, Backlog, int]]) -> list[list[int]]:
        """Each sequence must have blocks for all but the last of its drafts."""
        drafts: list[list[int]] = [[] for _ in wanted]
        work = {n: (s, b.start, b.states, s.tokens[b.start + 1 :]) for n, (s, b, _) in enumerate(wanted)}
        while work:
            self._run(self._drafting, list(work.values()))
            rows = zip(list(work.items()), self._final.values.copy(), self._logits.values, strict=True)
            for (index, (sequence, start, states, _)), final, logits in rows:
                drafts[index].append(token := self._choose(sequence, wanted[index][1], final, logits))
                work[index] = sequence, start + len(states), final[None], [token]
                if len(drafts[index]) == wanted[index][2]:
                    del work[index]
        for _, backlog, _ in wanted:
            backlog.start, backlog.states = backlog.end, backlog.states[:0]
        return drafts

    def _run(self, form: CpuForm, work: list[tuple[Sequence, int, np.ndarray, list[int]]]) -> None:
        batch = build_batch([Chunk(sequence, start, len(states)) for sequence, start, states, _ in work])
        tokens = np.array([token for *_, following in work for token in following])
        form.feed(
            replace(batch, tokens=tokens, picked=batch.begins[1:] - 1), np.concatenate([item[2] for item in work])
        )
        form.embedded.values[:] = self._embeddings.decompress(tokens)
        form.program.run()

    def _choose(self, sequence: Sequence, backlog: Backlog, final: np.ndarray, logits: np.ndarray) -> int:
        best, (tokens, rows) = int(logits.argmax()), self._rare_table(sequence, backlog)
        final = final * self._input_scales
        rare_logits = np.einsum("tw,w->t", rows, final) if tokens else logits[:1]
        return tokens[rare_logits.argmax()] if rare_logits.max() > logits[best] else best

    def _rare_table(self, sequence: Sequence, backlog: Backlog) -> tuple[list[int], np.ndarray]:
        unseen = (
            t for t in reversed(sequence.tokens[backlog.searched :]) if t >= self._frequent and t not in backlog.rare
        )
        new, backlog.searched = list(dict.fromkeys(unseen))[:_RARE_TOKENS][::-1], len(sequence.tokens)
        if new:
            kept = [*backlog.rare.items(), *zip(new, self._head.decompress(np.array(new)), strict=True)]
            backlog.rare = dict(kept[-_RARE_TOKENS:])
        if new or backlog.rare_table is None:
            rows = self._specials | backlog.rare
            backlog.rare_table = list(rows), np.array(list(rows.values()))
        return backlog.rare_table
