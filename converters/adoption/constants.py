"""The constants of an export's file: how a weight is compressed, and the values of small expressions."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from ovserve.converters.adoption.graph import UnknownPatternError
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
        element = node.outline.element
        if element not in DTYPES | _OTHER_DTYPES:
            raise UnknownPatternError(f"a constant of type {element}")
        dtype = np.dtype((DTYPES | _OTHER_DTYPES)[element])
        bits = 4 if element in ("i4", "u4") else 8 * dtype.itemsize
        return np.frombuffer(
            self._source.read(self._file, node.offset + first * bits // 8, -(-count * bits // 8)), dtype
        )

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


def _bare(node: Node) -> Node:
    while node.op in ("Convert", "Reshape", "Unsqueeze"):
        node = node.inputs[0]
    return node
