"""The weights of one stored stage, mapped from its file and found by name."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from ovserve.errors import DamagedError
from ovserve.graphs.ir import read_nodes
from ovserve.graphs.weights import DTYPES, INPUT_SCALES, SCALES, ZEROS, Matrix, Tensor
from ovserve.system import posix
from ovserve.system.mapped_file import MappedFile


class StoredWeights:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._constants = {node.name: node for node in read_nodes(path.read_bytes()) if node.op == "Const"}
        except ValueError as error:
            raise self._damaged() from error
        self._pages = MappedFile.open(path.with_suffix(".bin"))

    @property
    def lost(self) -> bool:
        """It was read while its file was truncated."""
        return self._pages.lost

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        scales, zeros, input_scales = (self._find(name + suffix) for suffix in (SCALES, ZEROS, INPUT_SCALES))
        return Matrix(
            self._require(name, (rows, columns)),
            scales and scales.reshaped(rows, scales.size // rows),
            zeros and zeros.reshaped(rows, zeros.size // rows),
            input_scales and input_scales.reshaped(1, columns),
        )

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._require(name, shape)
        return replace(tensor, data=tensor.values.copy())

    def release(self) -> None:
        """Give back the pages read so far. Arrays stay valid, and read from the file again if they are used."""
        posix.drop_pages(self._pages, self._pages.address)

    def _require(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._find(name)
        if tensor is None or tensor.size != math.prod(shape):
            raise self._damaged()
        return tensor.reshaped(*shape)

    def _find(self, name: str) -> Tensor | None:
        if (node := self._constants.get(name)) is None:
            return None
        if node.outline.element not in DTYPES or node.offset + node.outline.nbytes > len(self._pages):
            raise self._damaged()
        return replace(node.outline, data=np.frombuffer(self._pages, np.uint8, node.outline.nbytes, node.offset))

    def _damaged(self) -> DamagedError:
        return DamagedError(f"{self._path} is damaged; pull the model again.")
