"""Turns the scheduler's chunks into the arrays that a model takes."""

from collections.abc import Iterable
from itertools import accumulate, chain

import numpy as np

from ovserve.engine.sequence import Chunk
from ovserve.graphs.batch import BLOCK_TOKENS, ZERO_SLOT, Batch, BlockTables, first_block


def build_batch(chunks: list[Chunk]) -> Batch:
    begins = _offsets(chunk.count for chunk in chunks)
    positions = np.empty((3, begins[-1]), np.int32)
    for chunk, begin in zip(chunks, begins.tolist(), strict=False):
        positions[:, begin : begin + chunk.count] = chunk.sequence.positions(chunk.start, chunk.end)
    slots = [c.slots or (c.sequence.slot if c.start else ZERO_SLOT, c.sequence.slot) for c in chunks]
    return Batch(
        tokens=_joined(chunk.tokens for chunk in chunks),
        positions=positions,
        begins=begins,
        past=_array(chunk.start for chunk in chunks),
        tables={window: _block_tables(window, chunks) for window in chunks[0].sequence.tables},
        slots=_joined(slots),
        slot_begins=_offsets(map(len, slots)),
        intervals=_array(chunk.interval for chunk in chunks),
        picked=_joined(range(end - chunk.picks, end) for end, chunk in zip(begins[1:].tolist(), chunks, strict=True)),
    )


def _block_tables(window: int, chunks: list[Chunk]) -> BlockTables:
    tables = [chunk.sequence.tables[window].cut(first_block(window, chunk.start), chunk.end) for chunk in chunks]
    return BlockTables(
        blocks=_joined(table.blocks for table in tables),
        begins=_offsets(len(table.blocks) for table in tables),
        past=_array(chunk.start - table.first * BLOCK_TOKENS for chunk, table in zip(chunks, tables, strict=True)),
    )


def _array(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int32)


def _joined(parts: Iterable[Iterable[int]]) -> np.ndarray:
    return _array(chain.from_iterable(parts))


def _offsets(lengths: Iterable[int]) -> np.ndarray:
    return _array(accumulate(lengths, initial=0))
