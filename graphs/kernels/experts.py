"""Routed experts, computed from their rows as they lie in the mapped IR.

Each token fills one slot for each expert that it chose. Slots are sorted by expert and cut into units of at
most a band. A job transposes one panel of an expert's rows into the L1 cache and multiplies a unit by it,
so experts are never copied or repacked, and a model may be larger than memory.
"""

from functools import cache

import numpy as np

from ovserve.graphs.kernels.compiler import Bytes, Floats, Ints, Kernel, Longs, at, kernel
from ovserve.graphs.kernels.isa import ISAS
from ovserve.graphs.kernels.linear import BAND, sign_flips
from ovserve.graphs.kernels.panels import decompress_panel, transpose_scales, transpose_words
from ovserve.graphs.kernels.scalar import copy, exp, f32, larger
from ovserve.graphs.kernels.tiles import BLOCK_TRAILER, float_product, integer_product, quantise_block

# The columns of the table of units.
_EXPERT, _FIRST, _COUNT = range(3)
UNIT_FIELDS = 3


def most_units(slots: int, experts: int) -> int:
    return min(slots, experts + slots // BAND)


@cache
def route(top: int, renormalise: bool) -> Kernel:
    """Choose each token's experts and their weights. One job for each token."""

    def route(
        first: int, last: int, left: Floats, logits: Floats, stride: int, experts: int, chosen: Ints, weights: Floats
    ) -> None:
        for token in range(first, last):
            row, peak, total = at(logits, token * stride), f32(-np.inf), f32(0)
            for i in range(experts):
                peak = larger(peak, row[i])
            for i in range(experts):
                left[i] = exp(row[i] - peak)
                total += left[i]
            kept = f32(0)
            for choice in range(token * top, (token + 1) * top):
                # With NaN nothing compares greater, and the choice is still a valid expert.
                best, weight = 0, left[0]
                for i in range(experts):
                    if left[i] > weight:
                        best, weight = i, left[i]
                chosen[choice], weights[choice], left[best] = best, weight, -1
                kept += weight
            for choice in range(token * top, (token + 1) * top):
                weights[choice] /= kept if renormalise else total

    return kernel(route)


@cache
def sort_slots(top: int) -> Kernel:
    """One job. Units are spread evenly over the table, whose length the host set without knowing the routing."""

    def sort_slots(
        _first: int,
        _last: int,
        counts: Longs,
        slot_count: Longs,
        table_length: Longs,
        experts: int,
        chosen: Ints,
        slots: Ints,
        tokens: Ints,
        units: Ints,
    ) -> None:
        for expert in range(experts):
            counts[expert] = 0
        for choice in range(slot_count[0]):
            counts[chosen[choice]] += 1
        used = 0
        for expert in range(experts):
            used += (counts[expert] + BAND - 1) // BAND
        for index in range(table_length[0]):
            units[index * UNIT_FIELDS + _COUNT] = 0

        index = first = 0
        for expert in range(experts):
            count, counts[expert] = counts[expert], first
            for done in range(0, count, BAND):
                unit = at(units, index * table_length[0] // used * UNIT_FIELDS)
                unit[_EXPERT], unit[_FIRST], unit[_COUNT] = expert, first + done, min(BAND, count - done)
                index += 1
            first += count
        for choice in range(slot_count[0]):
            slot = counts[chosen[choice]]
            slots[choice], tokens[slot], counts[chosen[choice]] = slot, choice // top, slot + 1

    return kernel(sort_slots)


@cache
def prepare(isa: str, bits: int, block: int) -> Kernel:
    """Gather and quantise the inputs of the units. One job for each. With a block of 0 they stay float."""
    block_bytes = block + BLOCK_TRAILER

    def prepare(
        first: int,
        last: int,
        _scratch: Bytes,
        units: Ints,
        x: Floats,
        stride: int,
        rows: Ints,
        depth: int,
        out_bytes: Bytes,
        out_floats: Floats,
    ) -> None:
        for job in range(first, last):
            unit = at(units, job * UNIT_FIELDS)
            for row in range(unit[_COUNT]):
                source = at(x, rows[unit[_FIRST] + row] * stride)
                if block:
                    blocks = depth // block
                    for index in range(blocks):
                        target = at(out_bytes, (unit[_FIRST] * blocks + index * unit[_COUNT] + row) * block_bytes)
                        quantise_block(isa, bits, block, at(source, index * block), target)
                else:
                    copy(source, at(out_floats, (unit[_FIRST] + row) * depth), depth)

    return kernel(prepare)


@cache
def integer_experts(isa: str, bits: int, block: int, asymmetric: bool) -> Kernel:
    """One job for each unit and panel."""
    width, block_bytes, flips = ISAS[isa].panel, block + BLOCK_TRAILER, sign_flips(ISAS[isa], bits, asymmetric)

    def integer_experts(
        first: int,
        last: int,
        panel_words: Bytes,
        units: Ints,
        x: Bytes,
        values: Bytes,
        scales: Bytes,
        zeros: Bytes,
        panels: int,
        depth: int,
        groups: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        row_bytes, blocks = depth * bits // 8, depth // block
        panel_scales, blocks_per_group = at(panel_words, width * row_bytes), blocks // groups
        for job in range(first, last):
            unit, panel = at(units, job // panels * UNIT_FIELDS), job % panels
            count = np.int64(unit[_COUNT])
            if count:
                row = (unit[_EXPERT] * panels + panel) * width
                transpose_scales(isa, bits, asymmetric, scales, zeros, row, groups, panel_scales)
                transpose_words(isa, flips, at(values, row * row_bytes), row_bytes, panel_words)
                integer_product(
                    isa,
                    bits,
                    block,
                    asymmetric,
                    count,
                    groups,
                    blocks_per_group,
                    at(x, unit[_FIRST] * blocks * block_bytes),
                    count,
                    panel_words,
                    at(values, (row + width + width // 2) * row_bytes),
                    2,
                    panel_scales,
                    at(out, unit[_FIRST] * out_stride + panel * width),
                    out_stride,
                    0,
                )

    return kernel(integer_experts)


@cache
def float_experts(isa: str, bits: int, asymmetric: bool) -> Kernel:
    """For float16 experts, and for any in exact mode. One job for each unit and panel."""
    width = ISAS[isa].panel

    def float_experts(
        first: int,
        last: int,
        panel_words: Bytes,
        units: Ints,
        x: Floats,
        values: Bytes,
        scales: Bytes,
        zeros: Bytes,
        panels: int,
        depth: int,
        groups: int,
        out: Floats,
        out_stride: int,
    ) -> None:
        row_bytes = depth * bits // 8
        floats, panel_scales = at(panel_words, width * row_bytes), at(panel_words, width * (row_bytes + 4 * depth))
        for job in range(first, last):
            unit, panel = at(units, job // panels * UNIT_FIELDS), job % panels
            if unit[_COUNT]:
                row, slot = (unit[_EXPERT] * panels + panel) * width, np.int64(unit[_FIRST])
                if bits < 16:
                    transpose_scales(isa, bits, asymmetric, scales, zeros, row, groups, panel_scales)
                transpose_words(isa, 0, at(values, row * row_bytes), row_bytes, panel_words)
                decompress_panel(isa, bits, asymmetric, panel_words, panel_scales, groups, depth // groups, floats)
                inputs, target = at(x, slot * depth), at(out, slot * out_stride + panel * width)
                float_product(
                    isa, 4, np.int64(unit[_COUNT]), depth, inputs, depth, floats, width, target, out_stride, 0
                )

    return kernel(float_experts)


@cache
def combine(top: int) -> Kernel:
    """Add each token's weighted results to the residual stream. One job for each token."""

    def combine(
        first: int,
        last: int,
        _scratch: Bytes,
        slots: Ints,
        weights: Floats,
        results: Floats,
        out: Floats,
        stride: int,
        width: int,
    ) -> None:
        for token in range(first, last):
            target = at(out, token * stride)
            for choice in range(token * top, (token + 1) * top):
                result, weight = at(results, slots[choice] * stride), weights[choice]
                for i in range(width):
                    target[i] += weight * result[i]

    return kernel(combine)
