"""Causal attention over paged keys and values, with or without a sliding window.

A block of the cache holds, for each key head, keys as [size, BLOCK] and values as [BLOCK, padded size],
so that both are panels for the float tile. Queries are cut into tiles of a few tokens, and all the query
heads of a key head go through together. When tiles are too few for the threads, the keys are split too.
"""

from functools import cache

import numpy as np

from ovserve.graphs.batch import BLOCK_TOKENS as BLOCK
from ovserve.graphs.batch import BlockTables
from ovserve.graphs.kernels.compiler import Bytes, Floats, Ints, Kernel, Longs, at, kernel
from ovserve.graphs.kernels.isa import ISAS
from ovserve.graphs.kernels.memory import round_up
from ovserve.graphs.kernels.scalar import exp, f32, larger, store_float
from ovserve.graphs.kernels.tiles import float_product

# The columns of the table of tiles.
_TOKEN, _LENGTH, _POSITION, _BLOCKS = range(4)
TILE_FIELDS = 4

_TILE_ROWS = 48
_SPAN = 8 * BLOCK  # keys scored between two updates of the running softmax
_STATISTICS = 16  # floats after a row of partial results, for its peak score and its sum of weights
_LOWEST = -1e30


def tile_tokens(group: int) -> int:
    return max(1, _TILE_ROWS // group)


def padded_size(size: int) -> int:
    return round_up(size, BLOCK)


def partial_shape(group: int, size: int) -> tuple[int, int]:
    """What one job leaves for `merge`."""
    return tile_tokens(group) * group, padded_size(size) + _STATISTICS


def plan_tiles(token_begins: np.ndarray, tables: BlockTables, group: int) -> list[tuple[int, int, int, int]]:
    step = tile_tokens(group)
    begins = token_begins.tolist()
    sequences = zip(begins, begins[1:], tables.past.tolist(), tables.begins.tolist(), strict=False)
    return [
        (token, min(step, end - token), past + token - begin, blocks)
        for begin, end, past, blocks in sequences
        for token in range(begin, end, step)
    ]


@cache
def store(size: int, float_size: int) -> Kernel:
    """Write new keys and values to the cache. One job for each tile and key head."""
    padded = padded_size(size)

    def store(
        first: int,
        last: int,
        _scratch: Bytes,
        tiles: Ints,
        blocks: Ints,
        heads: int,
        keys: Floats,
        values: Floats,
        stride: int,
        key_cache: Bytes,
        value_cache: Bytes,
    ) -> None:
        for job in range(first, last):
            tile, head = at(tiles, job // heads * TILE_FIELDS), job % heads
            for offset in range(tile[_LENGTH]):
                position = tile[_POSITION] + offset
                page = blocks[tile[_BLOCKS] + position // BLOCK] * heads + head
                source = (tile[_TOKEN] + offset) * stride + head * size
                for i in range(size):
                    store_float(float_size, key_cache, (page * size + i) * BLOCK + position % BLOCK, keys[source + i])
                row = (page * BLOCK + position % BLOCK) * padded
                for i in range(size):
                    store_float(float_size, value_cache, row + i, values[source + i])

    return kernel(store)


@cache
def attend(isa: str, size: int, group: int, float_size: int, scale: float, window: int) -> Kernel:
    """Unnormalised results of one share of the keys. One job for each tile, split and key head."""
    panel, padded = ISAS[isa].panel, padded_size(size)
    max_rows, row_size = partial_shape(group, size)

    def attend(
        first: int,
        last: int,
        scratch: Floats,
        tiles: Ints,
        blocks: Ints,
        heads: int,
        split_count: Longs,
        queries: Floats,
        stride: int,
        key_cache: Bytes,
        value_cache: Bytes,
        partials: Floats,
    ) -> None:
        splits = split_count[0]
        scores, scaled = scratch, at(scratch, max_rows * _SPAN)
        for job in range(first, last):
            tile, split, head = at(tiles, job // heads // splits * TILE_FIELDS), job // heads % splits, job % heads
            rows, results = tile[_LENGTH] * group, at(partials, job * max_rows * row_size)
            for row in range(rows):
                query = at(queries, (tile[_TOKEN] + row // group) * stride + (head * group + row % group) * size)
                for i in range(size):
                    scaled[row * size + i] = query[i] * f32(scale)
                for i in range(row_size):
                    results[row * row_size + i] = 0
                results[row * row_size + padded] = _LOWEST

            seen = tile[_POSITION] + tile[_LENGTH]
            skipped = max(0, tile[_POSITION] + 1 - window) // BLOCK * BLOCK if window else 0
            share = -(-(seen - skipped) // (splits * BLOCK)) * BLOCK
            stop = min(seen, skipped + (split + 1) * share)
            for start in range(skipped + split * share, stop, _SPAN):
                count = min(_SPAN, stop - start)
                pages = at(blocks, tile[_BLOCKS] + start // BLOCK)
                for key in range(0, count, panel):
                    page = pages[key // BLOCK] * heads + head
                    keys = at(key_cache, (page * size * BLOCK + key % BLOCK) * float_size)
                    float_product(isa, float_size, rows, size, scaled, size, keys, BLOCK, at(scores, key), _SPAN, 0)

                for row in range(rows):
                    weights, result = at(scores, row * _SPAN), at(results, row * row_size)
                    end = tile[_POSITION] + row // group + 1 - start
                    behind = max(0, min(count, end - window)) if window else 0
                    visible, scored = max(0, min(count, end)) - behind, at(weights, behind)
                    peak = result[padded]
                    for i in range(visible):
                        peak = larger(peak, scored[i])
                    total = f32(0)
                    for i in range(visible):
                        scored[i] = exp(scored[i] - peak)
                        total += scored[i]
                    for i in range(behind):
                        weights[i] = 0
                    for i in range(behind + visible, count):
                        weights[i] = 0
                    shrink = exp(result[padded] - peak)
                    for i in range(padded):
                        result[i] *= shrink
                    result[padded] = peak
                    result[padded + 1] = result[padded + 1] * shrink + total

                for key in range(0, count, BLOCK):
                    page, depth = pages[key // BLOCK] * heads + head, min(BLOCK, count - key)
                    for column in range(0, padded, panel):
                        values = at(value_cache, (page * BLOCK * padded + column) * float_size)
                        x, out = at(scores, key), at(results, column)
                        float_product(isa, float_size, rows, depth, x, _SPAN, values, padded, out, row_size, 1)

    return kernel(attend)


@cache
def merge(size: int, group: int) -> Kernel:
    """Join the splits and normalise. One job for each tile and key head."""
    padded = padded_size(size)
    max_rows, row_size = partial_shape(group, size)

    def merge(
        first: int,
        last: int,
        _scratch: Bytes,
        tiles: Ints,
        heads: int,
        split_count: Longs,
        partials: Floats,
        out: Floats,
        stride: int,
    ) -> None:
        splits, split_stride = split_count[0], heads * max_rows * row_size
        for job in range(first, last):
            index, head = job // heads, job % heads
            tile = at(tiles, index * TILE_FIELDS)
            for row in range(tile[_LENGTH] * group):
                results = at(partials, index * splits * split_stride + (head * max_rows + row) * row_size)
                target = at(out, (tile[_TOKEN] + row // group) * stride + (head * group + row % group) * size)
                peak, total = f32(_LOWEST), f32(0)
                for split in range(splits):
                    peak = larger(peak, results[split * split_stride + padded])
                for i in range(size):
                    target[i] = 0
                for split in range(splits):
                    result = at(results, split * split_stride)
                    weight = exp(result[padded] - peak)
                    total += weight * result[padded + 1]
                    for i in range(size):
                        target[i] += weight * result[i]
                for i in range(size):
                    target[i] /= total

    return kernel(merge)
