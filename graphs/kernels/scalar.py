"""Scalar functions in forms that LLVM can vectorise, which libm's are not."""

import numpy as np
from numba.core import types

from ovserve.graphs.kernels.compiler import Bytes, Floats, helper
from ovserve.graphs.kernels.emitter import F16, F32, I32, Emitter, Value, emitted

f32 = np.float32
_LOG2_E = 1.4426950408889634
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.12194440e-4


@emitted(types.float32)
def larger(e: Emitter, a: Value, b: Value) -> Value:
    """The maximum, without the care for NaN that would keep a loop scalar."""
    return e.call("llvm.maxnum.{}", F32, a, b, fast=True)


@emitted(types.float32)
def exp(e: Emitter, x: Value) -> Value:
    """e**x to about 2 ulp, for x clamped to the range where the result is a normal float."""
    for relation, bound in (("<", e.constant(F32, -87.0)), (">", e.constant(F32, 87.0))):
        x = Value(e, e.builder.select(e.builder.fcmp_ordered(relation, x.raw, bound.raw), bound.raw, x.raw))
    power = e.call("llvm.rint.{}", F32, x * _LOG2_E)
    rest = x - power * _LN2_HIGH - power * _LN2_LOW
    series = e.constant(F32, 1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + coefficient
    return series * ((power.convert("fptosi", I32) + 127) * (1 << 23)).view(F32)


@emitted()
def store_float(e: Emitter, size: int, target: Value, index: Value, x: Value) -> None:
    """Write `x` as element `index` of an array of floats that are `size` bytes each."""
    (target + index * size).store(x.convert("fptrunc", F16) if size == 2 else x)


@helper
def sigmoid(x: f32) -> f32:
    return f32(1) / (f32(1) + exp(-x))


@helper
def sum_of_squares(x: Floats, count: int) -> f32:
    total = f32(0)
    for i in range(count):
        total += x[i] * x[i]
    return total


@helper
def copy(source: Floats | Bytes, target: Floats | Bytes, count: int) -> None:
    for i in range(count):
        target[i] = source[i]
