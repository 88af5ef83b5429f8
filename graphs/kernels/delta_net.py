"""Gated DeltaNet: a causal convolution, then the delta rule on a matrix of state for each value head.

Both kernels follow the contract of `Batch`: they read one slot of state and write one or more.
A slot of state is [value heads, strips, key size, STRIP]. The columns of the matrix don't interact,
so one strip of them stays in the L1 cache while all of a sequence's tokens pass over it.
"""

import math
from functools import cache

import numpy as np

from ovserve.graphs.kernels.compiler import Floats, Ints, Kernel, at, helper, kernel
from ovserve.graphs.kernels.emitter import F32, Emitter, Value, emitted, vector
from ovserve.graphs.kernels.memory import round_up
from ovserve.graphs.kernels.scalar import copy, f32, sigmoid, sum_of_squares

STRIP = 32
_STRIP_BYTES = 4 * STRIP
_COLUMNS = vector(F32, STRIP)
_L2_EPSILON = 1e-6


def head_pitch(key_size: int, value_size: int) -> int:
    """Floats kept for one token of one head, between the two kernels."""
    return round_up(max(key_size, value_size), STRIP)


def state_shape(value_heads: int, key_size: int, value_size: int) -> tuple[int, ...]:
    return value_heads, math.ceil(value_size / STRIP), key_size, STRIP


@helper
def _write_index(past: int, interval: int, token: int) -> int:
    """Which of a sequence's slots gets the state after its new token number `token`."""
    return 1 + (past % interval + token) // interval if interval else 1


@emitted()
def _recall(e: Emitter, state: Value, depth: Value, key: Value, recalled: Value) -> None:
    """recalled = key @ state"""
    total = e.variable(e.constant(_COLUMNS, 0.0))
    with e.loop(depth) as i:
        total.value += (state + i * _STRIP_BYTES).load(_COLUMNS) * (key + i * 4).load(F32).splat(STRIP)
    recalled.store(total.value)


@emitted()
def _update(
    e: Emitter,
    streams: bool,
    source: Value,
    target: Value,
    beyond: Value,
    depth: Value,
    decay: Value,
    beta: Value,
    query: Value,
    key: Value,
    next_key: Value,
    value: Value,
    recalled: Value,
) -> None:
    """One token of the delta rule. The output replaces `value`, and the same pass recalls the next key.

    If it `streams`, the state also goes to `beyond`, past the caches.
    """
    decays = decay.splat(STRIP)
    delta = (value.load(_COLUMNS) - recalled.load(_COLUMNS) * decays) * beta.splat(STRIP)
    output, recall = (e.variable(e.constant(_COLUMNS, 0.0)) for _ in range(2))
    with e.loop(depth) as i:
        # The next strip follows this one in memory.
        for line in (0, 64):
            e.prefetch(source + (depth + i) * _STRIP_BYTES + line)
        row = (source + i * _STRIP_BYTES).load(_COLUMNS) * decays + delta * (key + i * 4).load(F32).splat(STRIP)
        (target + i * _STRIP_BYTES).store(row)
        if streams:
            (beyond + i * _STRIP_BYTES).stream(row)
        output.value += row * (query + i * 4).load(F32).splat(STRIP)
        recall.value += row * (next_key + i * 4).load(F32).splat(STRIP)
    value.store(output.value)
    recalled.store(recall.value)


@cache
def convolve(key_size: int, value_size: int, taps: int) -> Kernel:
    """Convolution, SiLU and the norms of queries and keys. One job for each sequence and head of q, k or v."""
    pitch = head_pitch(key_size, value_size)

    def convolve(
        first: int,
        last: int,
        window: Floats,
        begins: Ints,
        past: Ints,
        slots: Ints,
        slot_begins: Ints,
        intervals: Ints,
        key_heads: int,
        value_heads: int,
        x: Floats,
        stride: int,
        weights: Floats,
        history: Floats,
        out: Floats,
        max_tokens: int,
    ) -> None:
        heads = 2 * key_heads + value_heads
        channels = 2 * key_heads * key_size + value_heads * value_size
        for job in range(first, last):
            sequence, head = job // heads, job % heads
            size = key_size if head < 2 * key_heads else value_size
            channel = head * key_size + max(0, head - 2 * key_heads) * (value_size - key_size)
            begin, count = begins[sequence], begins[sequence + 1] - begins[sequence]
            own_slots = at(slots, slot_begins[sequence])

            for i in range(taps - 1):
                copy(at(history, (own_slots[0] * (taps - 1) + i) * channels + channel), at(window, i * pitch), size)
            for token in range(count):
                copy(at(x, (begin + token) * stride + channel), at(window, (taps - 1 + token) * pitch), size)

            for token in range(count):
                inputs, target = at(window, token * pitch), at(out, (head * max_tokens + begin + token) * pitch)
                for j in range(size):
                    total = f32(0)
                    for i in range(taps):
                        total += inputs[i * pitch + j] * weights[i * channels + channel + j]
                    target[j] = total * sigmoid(total)
                if head < 2 * key_heads:
                    squares = sum_of_squares(target, size) + f32(_L2_EPSILON)
                    scale = f32(1) / np.sqrt(squares * f32(key_size if head < key_heads else 1))
                    for j in range(size):
                        target[j] *= scale

                index = _write_index(past[sequence], intervals[sequence], token)
                if token == count - 1 or index != _write_index(past[sequence], intervals[sequence], token + 1):
                    for i in range(taps - 1):
                        saved = at(history, (own_slots[index] * (taps - 1) + i) * channels + channel)
                        copy(at(inputs, (i + 1) * pitch), saved, size)

    return kernel(convolve)


@cache
def recur(key_size: int, value_size: int, epsilon: float) -> Kernel:
    """The gates, the delta rule and the gated norm. One job for each sequence and value head."""
    pitch = head_pitch(key_size, value_size)
    _, strips, _, _ = state_shape(1, key_size, value_size)

    def recur(
        first: int,
        last: int,
        scratch: Floats,
        begins: Ints,
        past: Ints,
        slots: Ints,
        slot_begins: Ints,
        intervals: Ints,
        key_heads: int,
        value_heads: int,
        mixed: Floats,
        max_tokens: int,
        a: Floats,
        b: Floats,
        rate_stride: int,
        decay_rate: Floats,
        decay_bias: Floats,
        gain: Floats,
        state: Floats,
        z: Floats,
        stride: int,
    ) -> None:
        recalled, decays, betas = scratch, at(scratch, STRIP), at(scratch, STRIP + max_tokens)
        working = at(scratch, (2 + 2 * max_tokens // STRIP) * STRIP)
        state_size = value_heads * strips * key_size * STRIP
        for job in range(first, last):
            sequence, head = job // value_heads, job % value_heads
            begin, count = begins[sequence], begins[sequence + 1] - begins[sequence]
            own_slots, key_head = at(slots, slot_begins[sequence]), head // (value_heads // key_heads)
            queries = at(mixed, (key_head * max_tokens + begin) * pitch)
            keys = at(queries, key_heads * max_tokens * pitch)
            values = at(mixed, ((2 * key_heads + head) * max_tokens + begin) * pitch)

            for token in range(count):
                rate = a[(begin + token) * rate_stride + head] + decay_bias[head]
                softplus = max(rate, f32(0)) + np.log1p(np.exp(-abs(rate)))
                decays[token] = np.exp(decay_rate[head] * softplus)
                betas[token] = sigmoid(b[(begin + token) * rate_stride + head])

            for strip in range(strips):
                table = at(state, (head * strips + strip) * key_size * STRIP)
                source = at(table, own_slots[0] * state_size)
                _recall(source, key_size, keys, recalled)
                for token in range(count):
                    target = at(table, own_slots[_write_index(past[sequence], intervals[sequence], token)] * state_size)
                    query, key = at(queries, token * pitch), at(keys, token * pitch)
                    next_key = at(keys, min(token + 1, count - 1) * pitch)
                    value = at(values, token * pitch + strip * STRIP)
                    decay, beta = decays[token], betas[token]
                    # Each draft's state goes to a slot of its own, and most of those are never read.
                    if intervals[sequence] == 1 and token:
                        _update(
                            True, source, working, target, key_size, decay, beta, query, key, next_key, value, recalled
                        )
                        source = working
                    else:
                        _update(
                            False, source, target, target, key_size, decay, beta, query, key, next_key, value, recalled
                        )
                        source = target

            for token in range(count):
                output, gates = at(values, token * pitch), at(z, (begin + token) * stride + head * value_size)
                scale = f32(1) / np.sqrt(sum_of_squares(output, value_size) / f32(value_size) + f32(epsilon))
                for j in range(value_size):
                    gates[j] *= sigmoid(gates[j]) * output[j] * scale * gain[j]

    return kernel(recur)
