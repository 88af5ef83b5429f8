"""A thin layer over LLVM's IR builder, in which register tiles read like arithmetic.

Python loops in an emitting function unroll; `Emitter.loop` makes a loop in the compiled code.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
vector = ir.VectorType


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _suffix(kind: ir.Type) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name


class Value:
    """A scalar, vector or address in the emitted code. Addresses count bytes."""

    def __init__(self, emitter: "Emitter", raw: ir.Value) -> None:
        self._emitter = emitter
        self.raw = raw
        self.type = raw.type

    def _apply(self, other: "Value | float", integer: str, real: str = "") -> "Value":
        builder = self._emitter.builder
        right = other if isinstance(other, Value) else self._emitter.constant(self.type, other)
        if isinstance(_element(self.type), ir.IntType):
            return Value(self._emitter, getattr(builder, integer)(self.raw, right.raw))
        return Value(self._emitter, getattr(builder, real)(self.raw, right.raw, flags=["contract"]))

    def __add__(self, other: "Value | float") -> "Value":
        if isinstance(self.type, ir.PointerType):
            offset = other.raw if isinstance(other, Value) else I64(other)
            return Value(self._emitter, self._emitter.builder.gep(self.raw, [offset]))
        return self._apply(other, "add", "fadd")

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply(other, "sub", "fsub")

    def __mul__(self, other: "Value | float") -> "Value":
        return self._apply(other, "mul", "fmul")

    def __truediv__(self, other: "Value | float") -> "Value":
        """Integers divide to a whole, unsigned quotient."""
        return self._apply(other, "udiv", "fdiv")

    def __and__(self, other: "Value | int") -> "Value":
        return self._apply(other, "and_")

    def __xor__(self, other: "Value | int") -> "Value":
        return self._apply(other, "xor")

    def __rshift__(self, other: "Value | int") -> "Value":
        return self._apply(other, "lshr")

    def view(self, kind: ir.Type) -> "Value":
        """The same bits as another type."""
        return Value(self._emitter, self._emitter.builder.bitcast(self.raw, kind))

    def convert(self, instruction: str, element: ir.Type) -> "Value":
        kind = vector(element, self.type.count) if isinstance(self.type, ir.VectorType) else element
        return Value(self._emitter, getattr(self._emitter.builder, instruction)(self.raw, kind))

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The lanes of `other` are numbered after this vector's own."""
        mask = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return Value(self._emitter, self._emitter.builder.shuffle_vector(self.raw, (other or self).raw, mask))

    def splat(self, lanes: int) -> "Value":
        single = self._emitter.builder.insert_element(ir.Constant(vector(self.type, 1), None), self.raw, I32(0))
        return Value(self._emitter, single).pick([0] * lanes)

    def load(self, kind: ir.Type) -> "Value":
        builder = self._emitter.builder
        return Value(self._emitter, builder.load(builder.bitcast(self.raw, kind.as_pointer()), align=1))

    def store(self, value: "Value") -> None:
        builder = self._emitter.builder
        builder.store(value.raw, builder.bitcast(self.raw, value.type.as_pointer()), align=1)

    def stream(self, value: "Value") -> None:
        """Store to an aligned address without first reading its line into the cache."""
        builder = self._emitter.builder
        store = builder.store(value.raw, builder.bitcast(self.raw, value.type.as_pointer()), align=64)
        store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


class Variable:
    """A value that a loop carries. LLVM keeps it in registers."""

    def __init__(self, emitter: "Emitter", initial: Value) -> None:
        self._emitter = emitter
        self._slot = cgutils.alloca_once(emitter.builder, initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._emitter, self._emitter.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._emitter.builder.store(value.raw, self._slot)


class Emitter:
    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def constant(self, kind: ir.Type, number: float) -> Value:
        return Value(self, ir.Constant(kind, [number] * kind.count if isinstance(kind, ir.VectorType) else number))

    def variable(self, initial: Value) -> Variable:
        return Variable(self, initial)

    def call(self, name: str, result: ir.Type, *arguments: Value, fast: bool = False) -> Value:
        """Call an LLVM intrinsic or a C function. `{}` in the name stands for the first argument's type."""
        name = name.format(_suffix(arguments[0].type)) if "{}" in name else name
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        raw = [argument.raw for argument in arguments]
        return Value(self, self.builder.call(function, raw, fastmath=["fast"] if fast else []))

    def prefetch(self, address: Value) -> None:
        read, keep, data = (self.constant(I32, flag) for flag in (0, 3, 1))
        self.call("llvm.prefetch.p0", ir.VoidType(), address, read, keep, data)

    @contextmanager
    def loop(self, count: Value) -> Iterator[Value]:
        with cgutils.for_range(self.builder, count.raw) as loop:
            yield Value(self, loop.index)

    @contextmanager
    def when(self, left: Value, relation: str, right: int) -> Iterator[None]:
        with self.builder.if_then(self.builder.icmp_signed(relation, left.raw, left.type(right))):
            yield

    def cover_rows(self, rows: Value, tallest: int, tile: Callable[[Value, int], None]) -> None:
        """Emit `tile(first_row, height)` for as many of the tallest tiles as fit, and one for the rest."""
        whole = rows / tallest
        with self.loop(whole) as index:
            tile(index * tallest, tallest)
        for height in range(1, tallest):
            with self.when(rows - whole * tallest, "==", height):
                tile(whole * tallest, height)


def emitted(result: types.Type = types.void) -> Callable[[Callable[..., Value | None]], Callable[..., Any]]:
    """Make `emit(emitter, *arguments)` callable from a kernel, without the emitter.

    Arguments annotated `Value` arrive as emitted values. The others must be constants in the kernel,
    and arrive as Python values.
    """

    def decorate(emit: Callable[..., Value | None]) -> Callable[..., Any]:
        parameters = list(inspect.signature(emit).parameters.values())[1:]

        def typer(_context: Any, *arguments: types.Type) -> Any:
            def generate(context: Any, builder: ir.IRBuilder, _signature: Any, packed: Any) -> Any:
                emitter = Emitter(builder)
                values: list[Any] = []
                raws = cgutils.unpack_tuple(builder, packed[0])
                for parameter, kind, raw in zip(parameters, arguments, raws, strict=True):
                    if parameter.annotation is not Value:
                        values.append(kind.literal_value)
                    elif isinstance(kind, types.CPointer):
                        values.append(Value(emitter, raw).view(I8.as_pointer()))
                    else:
                        values.append(Value(emitter, raw))
                value = emit(emitter, *values)
                return context.get_dummy_value() if value is None else value.raw

            return result(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__ = typer.__qualname__ = emit.__name__
        return intrinsic(prefer_literal=True)(typer)

    return decorate
