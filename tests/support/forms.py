"""Drives each form of a stored model, and gives the logits of every token."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from ovserve.engine.batching import build_batch
from ovserve.engine.cpu_segment import CpuSegment
from ovserve.engine.paged_cache import Target
from ovserve.engine.paged_segment import CompiledStage, PagedSegment
from ovserve.engine.sequence import Chunk, Sequence
from ovserve.engine.space import blocks_for
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.batch import Capacity
from ovserve.graphs.forms.cpu_buffers import Workspace
from ovserve.graphs.forms.paged import PagedForm
from ovserve.graphs.kernels.isa import ISAS, best_isa
from ovserve.graphs.runtime import ov

# AVX-512 takes long to compile where it has to be emulated.
EACH_ISA = [
    pytest.param(name, marks=[pytest.mark.slow] * (isa.lanes > 8 and not isa.native)) for name, isa in ISAS.items()
]
CAPACITY = Capacity(step_tokens=400, sequences=8, blocks=64, rows=16)
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def stored_logits(folder, pieces):
    """The IR on disk, run by a plain Core with nothing of ours, one piece of the tokens after another."""
    core = ov.Core()
    names = ["embeddings", *(stage.name for stage in StoredModel(folder).stages)]
    embeddings, *stages, head = (core.compile_model(folder / f"{name}.xml", "CPU", EXACT) for name in names)
    model, values, logits, position = StoredModel(folder).architecture, {}, [], 0
    for piece in pieces:
        values["hidden"] = embeddings(np.array(piece, np.int32))[0]
        values["cos"], values["sin"] = model.attention.angles(np.tile(np.arange(len(piece)) + position, (3, 1)))
        for stage in stages:
            zeros = {port.any_name: np.zeros(port.partial_shape.get_min_shape(), np.float32) for port in stage.inputs}
            outputs = stage({name: values.get(name, empty) for name, empty in zeros.items()})
            values |= {port.any_name.removeprefix("next_"): value for port, value in outputs.items()}
        logits.append(head(values["hidden"])["scores"])
        position += len(piece)
    return np.concatenate(logits)


class Driver:
    """`form` is "paged", "gather", "cpu", or the name of an instruction set."""

    def __init__(self, folder, form, *, exact=True, threads=2, capacity=CAPACITY, cache=None, device="CPU"):
        stored = StoredModel(folder)
        self.embeddings = stored.table("embeddings")
        if form in ("paged", "gather"):
            target, options = Target(device, exact, cache=cache), {"gather_experts": form == "gather"}
            stages = [
                CompiledStage(stored, s, target, PagedForm(stored.architecture, **options)) for s in stored.stages
            ]
            self.stages, self.runner = stages, PagedSegment(stored.architecture, stages, capacity)
        else:
            workspace = Workspace(ISAS.get(form) or best_isa(), threads, exact=exact)
            self.runner = CpuSegment(stored, stored.stages, capacity, workspace)
        # Blocks are handed out backwards, so that nothing can rely on their order.
        self._blocks, self._rows = count(capacity.blocks - 1, -1), count(1)

    def sequence(self, tokens):
        blocks = [next(self._blocks) for _ in range(blocks_for(len(tokens)))]
        return Sequence(tokens, 0, blocks, next(self._rows))

    def step(self, *work, **overrides):
        """Advance each (sequence, count) in one batch."""
        chunks = [Chunk(sequence, sequence.computed, size) for sequence, size in work]
        batch = build_batch(chunks)
        arrays = {name: np.array(values, np.int32) for name, values in overrides.items()}
        batch = replace(batch, picked=np.arange(len(batch.tokens), dtype=np.int32), **arrays)
        self.final, scores = self.runner.forward(batch, self.embeddings.decompress(batch.tokens))
        for chunk in chunks:
            chunk.sequence.computed = chunk.end
        return np.split(scores.copy(), batch.begins[1:-1])

    def logits(self, pieces):
        sequence = self.sequence([token for piece in pieces for token in piece])
        return np.concatenate([self.step((sequence, len(piece)))[0] for piece in pieces])


def form_logits(folder, form, pieces, **options):
    return stored_logits(folder, pieces) if form == "stored" else Driver(folder, form, **options).logits(pieces)


def cut(tokens, *ends):
    return [tokens[start:end] for start, end in zip((0, *ends), (*ends, len(tokens)), strict=True)]


def max_error(a, b):
    return np.abs(a - b).max()


def typical_error(a, b):
    """For quantised activations, which send the odd token to another expert."""
    return np.median(np.abs(a - b).mean(axis=1))
