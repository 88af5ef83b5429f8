"""Drives each form of a stored model, and gives the logits of every token."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from ovserve.engine.block_table import BlockTable
from ovserve.engine.execution.batching import build_batch
from ovserve.engine.execution.cpu_segment import CpuSegment
from ovserve.engine.execution.paged_segment import CompiledStage, PagedSegment
from ovserve.engine.sequence import Chunk, Sequence
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.batch import Capacity, PoolSize, blocks_for
from ovserve.graphs.forms.graph import angle_inputs
from ovserve.graphs.forms.paged import PagedForm
from ovserve.graphs.kernels.isa import ISAS, best_isa
from ovserve.graphs.runtime import ov
from ovserve.placement.devices.cpu import CpuDevice
from ovserve.placement.devices.gpu import GpuDevice
from ovserve.placement.gpus import find_gpu

# AVX-512 takes long to compile where it has to be emulated.
EACH_ISA = [
    pytest.param(name, marks=[pytest.mark.slow] * (isa.lanes > 8 and not isa.native)) for name, isa in ISAS.items()
]
BLOCKS = 64
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}


def stored_logits(folder, pieces):
    """The IR on disk, run by a plain Core with nothing of ours, one piece of the tokens after another."""
    core = ov.Core()
    names = ["embeddings", *(stage.name for stage in StoredModel(folder).stages)]
    embeddings, *stages, head = (core.compile_model(folder / f"{name}.xml", "CPU", EXACT) for name in names)
    model, values, logits, position = StoredModel(folder).architecture, {}, [], 0
    for piece in pieces:
        values["hidden"] = embeddings(np.array(piece, np.int32))[0]
        values |= angle_inputs(model, np.tile(np.arange(len(piece)) + position, (3, 1)))
        for stage in stages:
            zeros = {port.any_name: np.zeros(port.partial_shape.get_min_shape(), np.float32) for port in stage.inputs}
            outputs = stage({name: values.get(name, empty) for name, empty in zeros.items()})
            values |= {port.any_name.removeprefix("next_"): value for port, value in outputs.items()}
        logits.append(head(values["hidden"])["scores"])
        position += len(piece)
    return np.concatenate(logits)


class Driver:
    """`form` is "paged", "gather", "cpu", or the name of an instruction set."""

    def __init__(self, folder, form, *, exact=True, threads=2, blocks=BLOCKS, cache=None, device="CPU"):
        stored = StoredModel(folder)
        self.embeddings = stored.table("embeddings")
        self._windows = {layer.attention.window for layer in stored.architecture.layers if layer.attention}
        capacity = Capacity(400, 8, dict.fromkeys(self._windows, PoolSize(blocks)), PoolSize(16))
        if form in ("paged", "gather"):
            gpu = find_gpu(device)
            target = (GpuDevice(exact, gpu) if gpu else CpuDevice(exact)).target(cache)
            options = {"gather_experts": form == "gather"}
            stages = [
                CompiledStage(stored, s, target, PagedForm(stored.architecture, **options)) for s in stored.stages
            ]
            self.stages, self.runner = stages, PagedSegment(stored.architecture, stages, capacity)
        else:
            workspace = CpuDevice(exact, ISAS.get(form) or best_isa(), threads).workspace()
            self.runner = CpuSegment(stored, stored.stages, capacity, workspace)
        # Blocks are handed out backwards, so that nothing can rely on their order.
        self._blocks, self._slots = count(blocks - 1, -1), count(1)

    def sequence(self, tokens):
        blocks = [next(self._blocks) for _ in range(blocks_for(len(tokens)))]
        return Sequence(tokens, 0, {window: BlockTable(blocks) for window in self._windows}, next(self._slots))

    def step(self, *work, **overrides):
        """Advance each (sequence, count) in one batch."""
        chunks = [Chunk(sequence, sequence.computed, size) for sequence, size in work]
        batch = build_batch(chunks)
        arrays = {name: np.array(values, np.int32) for name, values in overrides.items()}
        batch = replace(batch, picked=np.arange(len(batch.tokens), dtype=np.int32), **arrays)
        self.final, logits = self.runner.forward(batch, self.embeddings.decompress(batch.tokens))
        for chunk in chunks:
            chunk.sequence.computed = chunk.end
        return np.split(logits.copy(), batch.begins[1:-1])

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
