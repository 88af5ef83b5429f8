"""What the GPU's fused MoE op asks of the experts' weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ovserve.graphs.forms.form import ExpertWeights
from ovserve.graphs.weights import Matrix, Tensor, pack_nibbles

# Twice the subgroup of Xe2.
_SMALLEST_GROUP = 64


def is_fusable(matrices: Sequence[Matrix]) -> bool:
    """The op also has one type for all the projections."""
    return len({matrix.values.element for matrix in matrices}) <= 1 and all(
        matrix.bits == 4 and matrix.columns // matrix.groups % _SMALLEST_GROUP == 0 for matrix in matrices
    )


def regrouped(weights: ExpertWeights, count: int) -> ExpertWeights:
    """The same function, with one size of group.

    The op reads that size from the down projection, and takes a single group there to mean that none has groups.
    """
    if not is_fusable([weights.gate, weights.up, weights.down]):
        return weights
    if weights.down.columns == _SMALLEST_GROUP:
        weights = _twice_as_wide(weights, count)
    matrices = weights.gate, weights.up, weights.down
    group = math.gcd(*(matrix.columns // matrix.groups for matrix in matrices))
    group = group if group < weights.down.columns else _SMALLEST_GROUP
    return ExpertWeights(*(_in_groups_of(group, matrix) for matrix in matrices))


def _in_groups_of(group: int, matrix: Matrix) -> Matrix:
    if (parts := matrix.columns // matrix.groups // group) == 1:
        return matrix
    return _edited(matrix, lambda table: np.repeat(table, parts, axis=1), values=False)


def _twice_as_wide(weights: ExpertWeights, count: int) -> ExpertWeights:
    """Each unit is there twice, and the second has a scale of zero on its way out."""

    def more_rows(table: np.ndarray) -> np.ndarray:
        return np.tile(table.reshape(count, -1), 2).reshape(-1, table.shape[1])

    down = _edited(weights.down, lambda table: np.tile(table, 2))
    assert down.scales
    down.scales.values[:, 1] = 0
    return ExpertWeights(_edited(weights.gate, more_rows), _edited(weights.up, more_rows), down)


def _edited(matrix: Matrix, edit: Callable[[np.ndarray], np.ndarray], *, values: bool = True) -> Matrix:
    def part(tensor: Tensor) -> Tensor:
        table = edit(tensor.unpacked())
        return replace(tensor, shape=table.shape, data=pack_nibbles(table.ravel()) if tensor.bits == 4 else table)

    scales, zeros = (table and part(table) for table in (matrix.scales, matrix.zeros))
    return Matrix(part(matrix.values) if values else matrix.values, scales, zeros)
