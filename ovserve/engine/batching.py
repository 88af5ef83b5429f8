"""Turns the scheduler's chunks into the arrays that a model takes."""

from collections.abc import Iterable
from itertools import accumulate, chain

import numpy as np

from ovserve.engine.sequence import Chunk
from ovserve.engine.space import blocks_for
from ovserve.graphs.batch import ZERO_ROW, Batch


def build_batch(chunks: list[Chunk]) -> Batch:
    begins = _offsets(chunk.count for chunk in chunks)
    positions = np.empty((3, begins[-1]), np.int32)
    for chunk, begin in zip(chunks, begins.tolist(), strict=False):
        positions[:, begin : begin + chunk.count] = chunk.sequence.positions(chunk.start, chunk.end)
    rows = [chunk.rows or (chunk.sequence.row if chunk.start else ZERO_ROW, chunk.sequence.row) for chunk in chunks]
    return Batch(
        tokens=_joined(chunk.tokens for chunk in chunks),
        positions=positions,
        begins=begins,
        past=_array(chunk.start for chunk in chunks),
        blocks=_joined(chunk.sequence.blocks[: blocks_for(chunk.end)] for chunk in chunks),
        block_begins=_offsets(blocks_for(chunk.end) for chunk in chunks),
        rows=_joined(rows),
        row_begins=_offsets(map(len, rows)),
        intervals=_array(chunk.interval for chunk in chunks),
        picked=_joined(range(end - chunk.picks, end) for end, chunk in zip(begins[1:].tolist(), chunks, strict=True)),
    )


def _array(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int32)


def _joined(parts: Iterable[Iterable[int]]) -> np.ndarray:
    return _array(chain.from_iterable(parts))


def _offsets(lengths: Iterable[int]) -> np.ndarray:
    return _array(accumulate(lengths, initial=0))
