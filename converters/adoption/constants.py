"""The constants of an export's file: how a weight is compressed, and the values of small expressions."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from ovserve.converters.adoption.graph import UnknownPatternError
from ovserve.converters.prefetch import Span
from ovserve.converters.source import Source
from ovserve.graphs.ir import Node
from ovserve.graphs.weights import DTYPES

_OTHER_DTYPES = {"bf16": ml_dtypes.bfloat16, "i32": np.int32, "i64": np.int64}
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "Negative": operator.neg,
    "Exp": np.exp,
}


@dataclass(frozen=True)
class Compressed:
    values: Node
    scales: Node | None = None
    zeros: Node | None = None


def decompression(node: Node) -> Compressed:
    """The parts of (values - zeros) * scales."""
    node = _bare(node)
    if node.op == "Const" and node.outline.element in ("f16", "bf16", "f32"):
        return Compressed(node)
    if node.op == "Multiply":
        values, scales = map(_bare, node.inputs)
        values, zeros = map(_bare, values.inputs) if values.op == "Subtract" else (values, None)
        if all(part.op == "Const" for part in (values, scales, zeros) if part):
            if values.outline.element in (("u4", "u8") if zeros else ("i4", "i8")):
                return Compressed(values, scales, zeros)
            raise UnknownPatternError(f"weights of type {values.outline.element}")
    raise UnknownPatternError(f"a weight that comes from a {node.op}")


class Constants:
    def __init__(self, source: Source, file: str) -> None:
        self._source, self._file = source, file

    def check(self, node: Node) -> None:
        self._source.require(self._file, node.offset + int(node.attributes["size"]))

    def raw(self, node: Node, first: int, count: int) -> np.ndarray:
        """Some of a constant's values as they are stored. 4-bit values start on a byte, and stay packed."""
        return np.frombuffer(self._source.read(*self.span(node, first, count)), _dtype(node))

    def span(self, node: Node, first: int, count: int) -> Span:
        bits = 4 if node.outline.element in ("i4", "u4") else 8 * _dtype(node).itemsize
        return Span(self._file, node.offset + first * bits // 8, -(-count * bits // 8))

    def spans(self, node: Node) -> list[Span]:
        """What `evaluate` reads."""
        if (node := _bare(node)).op in _FUNCTIONS:
            return [span for operand in node.inputs for span in self.spans(operand)]
        if node.op != "Const":
            return []
        self.check(node)
        return [self.span(node, 0, node.outline.size)]

    def evaluate(self, node: Node) -> np.ndarray:
        node = _bare(node)
        if node.op in _FUNCTIONS:
            return _FUNCTIONS[node.op](*map(self.evaluate, node.inputs))
        if node.op != "Const":
            raise UnknownPatternError(f"a constant that comes from a {node.op}")
        outline, values = node.outline, self.raw(node, 0, node.outline.size)
        if outline.element in ("i4", "u4"):
            values = replace(outline, shape=(1, outline.size), data=values).unpacked()
        return values.astype(np.float32).reshape(outline.shape)


def _dtype(node: Node) -> np.dtype:
    if (element := node.outline.element) not in DTYPES | _OTHER_DTYPES:
        raise UnknownPatternError(f"a constant of type {element}")
    return np.dtype((DTYPES | _OTHER_DTYPES)[element])


def _bare(node: Node) -> Node:
    while node.op in ("Convert", "Reshape", "Unsqueeze"):
        node = node.inputs[0]
    return node
