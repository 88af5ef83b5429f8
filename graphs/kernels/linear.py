"""Matrix products: weights repacked into panels, and the kernels that stream them."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from ovserve.graphs.kernels.compiler import Bytes, Floats, Kernel, Longs, at, kernel
from ovserve.graphs.kernels.isa import ISAS, Isa
from ovserve.graphs.kernels.memory import Arena, round_up
from ovserve.graphs.kernels.tiles import (
    BLOCK_TRAILER,
    PREFETCH_BYTES,
    float_product,
    integer_product,
    quantise_block,
    weight_bias,
)
from ovserve.graphs.weights import Matrix

# Activations that share a scale. It is also the most that 16-bit sums can hold.
MAX_BLOCK = 64
# A job multiplies one band of this many tokens, which stays in the L2 cache, by one panel.
BAND = 64


@dataclass(frozen=True)
class Panels:
    """A matrix in the order that the tiles read it, padded with zeros to whole panels and blocks."""

    values: np.ndarray  # [panels, words or depth, panel]
    scales: np.ndarray | None  # [panels, groups, panel], with twice the rows if there are zero points
    bits: int
    depth: int
    block: int


def pack(matrix: Matrix, isa: Isa, arena: Arena, *, exact: bool) -> Panels:
    """In exact mode integer weights are decompressed, so that activations stay in float32."""
    if matrix.scales is None:
        return Panels(_interleave(matrix.values.values, isa, arena), None, 16, matrix.columns, 1)
    if exact:
        return Panels(_interleave(matrix.decompress(), isa, arena), None, 32, matrix.columns, 1)
    block = MAX_BLOCK if matrix.groups == 1 else math.gcd(MAX_BLOCK, matrix.columns // matrix.groups)
    depth = round_up(matrix.columns, block)
    values = matrix.values.values.reshape(matrix.rows, -1)
    if depth > matrix.columns:
        values = np.pad(values, [(0, 0), (0, (depth - matrix.columns) * matrix.bits // 8)])
    words = _interleave(values.view(np.uint32), isa, arena)
    words ^= np.uint32(sign_flips(isa, matrix.bits, matrix.zeros is not None))
    scales = matrix.scales.values
    if matrix.zeros:
        shifts = np.float16(2 ** (matrix.bits - 1)) - matrix.zeros.unpacked()
        scales = np.stack([scales, shifts], axis=-1).reshape(matrix.rows, -1)
    return Panels(words, _interleave(scales, isa, arena), matrix.bits, depth, block)


def sign_flips(isa: Isa, bits: int, asymmetric: bool) -> int:
    """The bits to invert in a word of stored weights. Adding half the range to a number flips its top bit."""
    stored_bias = 1 << (bits - 1) if asymmetric else 0
    return (weight_bias(isa, bits) ^ stored_bias) * (0xFFFFFFFF // ((1 << bits) - 1))


def quantised_shape(max_rows: int, panels: Panels) -> tuple[int, ...]:
    return math.ceil(max_rows / BAND), panels.depth // panels.block, BAND, panels.block + BLOCK_TRAILER


def _interleave(rows: np.ndarray, isa: Isa, arena: Arena) -> np.ndarray:
    panels = arena.take((math.ceil(len(rows) / isa.panel), rows.shape[1], isa.panel), rows.dtype)
    whole, rest = divmod(len(rows), isa.panel)
    panels[:whole] = rows[: whole * isa.panel].reshape(whole, isa.panel, rows.shape[1]).transpose(0, 2, 1)
    if rest:
        panels[whole, :, :rest] = rows[-rest:].T
    return panels


@cache
def quantise(isa: str, bits: int, block: int) -> Kernel:
    """One job for each token."""
    block_bytes = block + BLOCK_TRAILER

    def quantise(first: int, last: int, _scratch: Bytes, x: Floats, stride: int, blocks: int, out: Bytes) -> None:
        for token in range(first, last):
            band, row = token // BAND, token % BAND
            for index in range(blocks):
                target = at(out, ((band * blocks + index) * BAND + row) * block_bytes)
                quantise_block(isa, bits, block, at(x, token * stride + index * block), target)

    return kernel(quantise)


@cache
def integer_linear(isa: str, bits: int, block: int, asymmetric: bool) -> Kernel:
    """One job for each band and panel."""
    width, block_bytes = ISAS[isa].panel, block + BLOCK_TRAILER

    def integer_linear(
        first: int,
        last: int,
        _scratch: Bytes,
        tokens: Longs,
        x: Bytes,
        weights: Bytes,
        scales: Bytes,
        panels: int,
        depth: int,
        groups: int,
        out: Floats,
        out_stride: int,
        accumulate: int,
    ) -> None:
        blocks = depth // block
        blocks_per_group = blocks // groups
        for job in range(first, last):
            band, panel = job // panels, job % panels
            words = at(weights, panel * (depth * width * bits // 8))
            integer_product(
                isa,
                bits,
                block,
                asymmetric,
                min(BAND, tokens[0] - band * BAND),
                groups,
                blocks_per_group,
                at(x, band * blocks * BAND * block_bytes),
                BAND,
                words,
                at(words, PREFETCH_BYTES),
                1,
                at(scales, panel * groups * width * (4 if asymmetric else 2)),
                at(out, band * BAND * out_stride + panel * width),
                out_stride,
                accumulate,
            )

    return kernel(integer_linear)


@cache
def float_linear(isa: str, size: int) -> Kernel:
    """One job for each band and panel."""
    width = ISAS[isa].panel

    def float_linear(
        first: int,
        last: int,
        _scratch: Bytes,
        tokens: Longs,
        x: Floats,
        x_stride: int,
        weights: Bytes,
        panels: int,
        depth: int,
        out: Floats,
        out_stride: int,
        accumulate: int,
    ) -> None:
        for job in range(first, last):
            token, panel = job // panels * BAND, job % panels
            float_product(
                isa,
                size,
                min(BAND, tokens[0] - token),
                depth,
                at(x, token * x_stride),
                x_stride,
                at(weights, panel * depth * width * size),
                width,
                at(out, token * out_stride + panel * width),
                out_stride,
                accumulate,
            )

    return kernel(float_linear)
