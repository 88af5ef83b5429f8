"""Weights as named constants of a graph, and found again by name in stored IR."""

from pathlib import Path

import numpy as np

from ovserve.graphs.errors import ModelError
from ovserve.graphs.runtime import core, ops, ov
from ovserve.graphs.weights import Matrix, Tensor

_TYPES = {4: ov.Type.i4, 8: ov.Type.i8, 16: ov.Type.f16}


def tensor(weight: Tensor) -> ov.Output:
    return _constant(weight.name, weight.values, weight.values.shape, ov.Type.f32)


def matrix(weight: Matrix) -> ov.Output:
    """The decompression pattern that NNCF writes, which OpenVINO's plugins keep compressed."""
    rows, columns, groups = weight.rows, weight.columns, weight.groups
    shape = (rows, columns) if groups == 1 else (rows, groups, columns // groups)
    values = _constant(weight.name, weight.values, shape, _TYPES[weight.bits])
    if weight.scales is not None:
        scales = _constant(f"{weight.name}/scales", weight.scales, (*shape[:-1], 1), ov.Type.f16)
        values = ops.multiply(ops.convert(values, ov.Type.f16), scales)
    if groups > 1:
        values = ops.reshape(values, np.array([rows, columns]), False)
    return ops.convert(values, ov.Type.f32).output(0)


def _constant(name: str, values: np.ndarray, shape: tuple[int, ...], element: ov.Type) -> ov.Output:
    data = ov.Tensor(element, ov.Shape(shape))
    data.data.reshape(-1).view(np.uint8)[:] = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    constant = ov.op.Constant(data, shared_memory=True)
    constant.friendly_name = name
    return constant.output(0)


class StoredWeights:
    """The weights of one stage, mapped from its file. The pages are released with the last array."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            nodes = core().read_model(path).get_ops()
        except RuntimeError as error:
            raise ModelError(f"{path} is damaged; pull the model again.") from error
        self._constants = {node.friendly_name: node for node in nodes if isinstance(node, ov.op.Constant)}

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        values = self._values(name, rows * columns).reshape(rows, -1)
        if values.dtype == np.float16:
            return Matrix(name, values)
        packed = self._constants[name].get_element_type() == ov.Type.i4
        scales = self._constants[f"{name}/scales"].data.reshape(rows, -1)
        return Matrix(name, values.view(np.uint8) if packed else values, scales)

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return Tensor(name, self._values(name, int(np.prod(shape))).reshape(shape).copy())

    def _values(self, name: str, count: int) -> np.ndarray:
        constant = self._constants.get(name)
        if constant is None or np.prod(list(constant.shape)) != count:
            raise ModelError(f"{self._path} doesn't hold the weight {name} that the manifest implies.")
        return constant.data
