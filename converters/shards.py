"""The tensors of a checkpoint's safetensors files, read a few rows at a time as float32."""

import math
from dataclasses import dataclass
from pathlib import PurePath

import ml_dtypes
import msgspec
import numpy as np

from ovserve.converters.readahead import read_ahead
from ovserve.converters.source import Source
from ovserve.graphs.errors import ModelError

_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_MAX_HEADER_BYTES = 100 << 20
_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F8_E4M3": np.uint8}
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


class _Entry(msgspec.Struct):
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class _Place:
    file: str
    offset: int
    size: int
    dtype: str
    shape: tuple[int, ...]


def has_safetensors(source: Source) -> bool:
    return source.has(_INDEX) or source.has(_SINGLE_FILE)


class Shards:
    def __init__(self, source: Source, fp8_block: tuple[int, int] | None) -> None:
        """An FP8 checkpoint has one scale for each block of `fp8_block` rows and columns."""
        self._source, self._fp8_block = source, fp8_block
        headers = read_ahead(self._read_header, self._file_names())
        self._places = {key: place for header in headers for key, place in header.items()}

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def check(self, key: str, shape: tuple[int, ...]) -> _Place:
        if (place := self._places.get(key)) is None:
            raise ModelError(f"{self._source.name} lacks the tensor {key}.")
        if place.shape != shape:
            raise ModelError(f"The tensor {key} has the shape {place.shape}, but config.json implies {shape}.")
        if place.dtype not in _DTYPES or (place.dtype == "F8_E4M3" and not (self._fp8_block and len(shape) == 2)):
            raise ModelError(f"The tensor {key} is {place.dtype}, which is not supported.")
        if place.size != math.prod(shape) * np.dtype(_DTYPES[place.dtype]).itemsize:
            raise ModelError(f"{place.file} of {self._source.name} is truncated or damaged.")
        return place

    def read(self, key: str, shape: tuple[int, ...], rows: range | None = None) -> np.ndarray:
        """The whole tensor, or some rows of it with all but its last dimension counted as rows."""
        place, columns = self.check(key, shape), shape[-1]
        wanted, dtype = rows or range(math.prod(shape[:-1])), np.dtype(_DTYPES[place.dtype])
        row_bytes = columns * dtype.itemsize
        data = self._source.read(place.file, place.offset + wanted.start * row_bytes, len(wanted) * row_bytes)
        raw = np.frombuffer(data, dtype).reshape(-1, columns)
        if self._fp8_block and place.dtype == "F8_E4M3":
            height, width = self._fp8_block
            scales = self.read(f"{key}_scale_inv", (math.ceil(shape[0] / height), math.ceil(columns / width)))
            values = _FP8_VALUES[raw] * np.repeat(scales[np.array(wanted) // height], width, axis=1)[:, :columns]
        else:
            values = raw.astype(np.float32)
        if not np.isfinite(values).all():
            raise ModelError(f"The tensor {key} holds NaN or infinity.")
        return values if rows else values.reshape(shape)

    def _file_names(self) -> list[str]:
        index = self._source.read_json(_INDEX, optional=True)
        if not index:
            if not self._source.has(_SINGLE_FILE):
                raise ModelError(f"{self._source.name} has no safetensors weights, and is no OpenVINO export.")
            return [_SINGLE_FILE]
        weight_map = index.get("weight_map")
        names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
        if not names or any(PurePath(name).name != name for name in names):
            raise ModelError(f"{_INDEX} of {self._source.name} must map tensors to files beside it.")
        return names

    def _read_header(self, file: str) -> dict[str, _Place]:
        length = min(int.from_bytes(self._source.read(file, 0, 8), "little"), _MAX_HEADER_BYTES)
        try:
            entries = msgspec.json.decode(self._source.read(file, 8, length), type=dict[str, _Entry | None])
        except msgspec.DecodeError as error:
            raise ModelError(f"{file} of {self._source.name} is truncated or damaged.") from error
        places = {}
        for key, entry in entries.items():
            if entry and key != "__metadata__":
                begin, end = (8 + length + offset for offset in entry.data_offsets)
                self._source.require(file, end)
                places[key] = _Place(file, begin, end - begin, entry.dtype, entry.shape)
        return places
