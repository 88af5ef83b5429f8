"""Reads a safetensors checkpoint by the names that the decoder uses, a slice at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy, and so safetensors, about bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from ovserve.converters.source import Source
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.errors import ModelError

_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_ROOTS = ("model.language_model.", "model.", "")
_SLICE_VALUES = 4 << 20


class Checkpoint:
    def __init__(self, source: Source, architecture: Architecture) -> None:
        self._source, self._model = source, architecture
        self._files: dict[str, Path] = {}
        for name in self._shard_names():
            path = source.require(name)
            with self._open(path) as shard:
                self._files |= dict.fromkeys(shard.keys(), path)
        self._root = next((root for root in _ROOTS if f"{root}embed_tokens.weight" in self._files), "model.")

    def matrix_slices(self, name: str, rows: int, columns: int) -> Iterator[np.ndarray]:
        """A matrix in float32, some rows at a time."""
        block, _, leaf = name.rpartition(".")
        if leaf == "in_proj_ab":
            yield np.concatenate([self._read(self._key(f"{block}.in_proj_{x}"), (rows // 2, columns)) for x in "ab"])
        elif self._model.attention.gated and leaf in ("q_proj", "output_gate"):
            yield self._half_of_queries(leaf, self._key(f"{block}.q_proj"), (rows, columns))
        else:
            key, step = self._key(name), max(1, _SLICE_VALUES // columns)
            for first in range(0, rows, step):
                yield self._read(key, (rows, columns), slice(first, min(first + step, rows)))

    def floats(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        block, _, leaf = name.rpartition(".")
        if leaf == "decay_rate":
            return -np.exp(self._read(f"{self._root}{block}.A_log", shape))
        if self._model.attention.gated and name.endswith(("q_proj.bias", "output_gate.bias")):
            attention, _, half = block.rpartition(".")
            return self._half_of_queries(half, f"{self._root}{attention}.q_proj.bias", shape)
        if leaf.endswith("bias"):
            return self._read(self._root + name, shape)
        values = self._read(self._key(name), shape)
        # DeltaNet's own norm is the one that is never zero-centred.
        centred = self._model.zero_centred_norms and leaf.endswith("norm") and not block.endswith("linear_attn")
        return values + 1 if centred else values

    def _half_of_queries(self, half: str, key: str, shape: tuple[int, ...]) -> np.ndarray:
        """In a gated `q_proj`, each head has its query rows and then its gate rows."""
        both = self._read(key, (2 * shape[0], *shape[1:]))
        return both.reshape(self._model.attention.heads, 2, -1)[:, int(half == "output_gate")].reshape(shape)

    def _key(self, name: str) -> str:
        if name in ("head", "head_rows") and not self._model.tied:
            return "lm_head.weight"
        return f"{self._root}{'embed_tokens' if name in ('embeddings', 'head') else name}.weight"

    def _read(self, key: str, shape: tuple[int, ...], rows: slice = slice(None)) -> np.ndarray:
        if key not in self._files:
            raise ModelError(f"{self._source.name} lacks the tensor {key}.")
        # Opened for each read, so that the mapped pages don't pile up.
        with self._open(self._files[key]) as shard:
            tensor = shard.get_slice(key)
            if (found := tuple(tensor.get_shape())) != shape:
                raise ModelError(f"The tensor {key} has the shape {found}, but config.json implies {shape}.")
            if tensor.get_dtype() not in ("BF16", "F16", "F32"):
                raise ModelError(f"The tensor {key} is {tensor.get_dtype()}; only BF16, F16 and F32 are supported.")
            values: np.ndarray = tensor[rows].astype(np.float32)
        if not np.isfinite(values).all():
            raise ModelError(f"The tensor {key} holds NaN or infinity.")
        return values

    def _shard_names(self) -> list[str]:
        index = self._source.read_json(_INDEX, optional=True)
        if not index:
            if self._source.find(_SINGLE_FILE) is None:
                raise ModelError(f"{self._source.name} has no safetensors weights, and no other format is read.")
            return [_SINGLE_FILE]
        weight_map = index.get("weight_map")
        names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
        if not names or any(Path(name).name != name for name in names):
            raise ModelError(f"{_INDEX} of {self._source.name} must map tensors to files beside it.")
        return names

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        try:
            with safe_open(path, framework="np") as shard:
                yield shard
        except SafetensorError as error:
            raise ModelError(f"{path.name} of {self._source.name} is truncated or damaged.") from error
