"""The tensors of a checkpoint's safetensors files, read a few rows at a time as float32."""

import logging
import math
import re
from dataclasses import dataclass

import ml_dtypes
import msgspec
import numpy as np

from ovserve.converters.prefetch import CONNECTIONS, Span
from ovserve.converters.readahead import read_ahead
from ovserve.converters.shard_files import FOREIGN, listed_safetensors, main_files, read_index
from ovserve.converters.source import InterruptedPullError, Source
from ovserve.errors import ModelError

logger = logging.getLogger(__name__)
# What torch.compile, FSDP, activation checkpointing and PEFT put in the middle of a key
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\.")
_MAX_HEADER_BYTES = 100 << 20
_DTYPES = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F8_E4M3": np.uint8}
_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


class _Entry(msgspec.Struct):
    dtype: str = ""
    shape: tuple[int, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)
    format: str = ""  # in the metadata


@dataclass(frozen=True)
class _Place:
    file: str
    offset: int
    size: int
    dtype: str
    shape: tuple[int, ...]


class Shards:
    def __init__(self, source: Source, fp8_block: tuple[int, int] | None) -> None:
        """An FP8 checkpoint has one scale for each block of `fp8_block` rows and columns."""
        self._source, self._fp8_block = source, fp8_block
        self._places: dict[str, _Place] = {}
        self.keys, self.checked, self.saved_by_mlx = self._places.keys(), set[str](), False
        index = read_index(source)
        files, index = main_files(source, index), {_WRAPPERS.sub("", key): file for key, file in index.items()}
        for header in read_ahead(self._read_header, files, CONNECTIONS):
            for key, place in header.items():
                if (other := self._places.get(key)) and index.get(key) not in (place.file, other.file):
                    raise ModelError(f"{key} is in both {other.file} and {place.file} of {source.name}; delete one.")
                if not other or index[key] == place.file:
                    self._places[key] = place
        for file in listed_safetensors(source):
            if file not in files:
                self._add_unlisted(file)

    def check(self, key: str, shape: tuple[int, ...]) -> _Place:
        if (place := self._places.get(key)) is None:
            raise ModelError(f"{self._source.name} lacks the tensor {key}.")
        if place.shape != shape:
            raise ModelError(f"The tensor {key} has the shape {place.shape}, but config.json implies {shape}.")
        if place.dtype not in _DTYPES or (place.dtype == "F8_E4M3" and not (self._fp8_block and len(shape) == 2)):
            raise ModelError(f"The tensor {key} is {place.dtype}, which is not supported.")
        if place.size != math.prod(shape) * np.dtype(_DTYPES[place.dtype]).itemsize:
            raise ModelError(f"{place.file} of {self._source.name} is truncated or damaged.")
        self.checked.add(key)
        if scales := self._scales(key, place):
            self.check(*scales)
        return place

    def spans(self, key: str, shape: tuple[int, ...], rows: range | None = None) -> list[Span]:
        """What `read` reads."""
        place = self.check(key, shape)
        row_bytes = place.size // math.prod(shape[:-1])
        start, length = (rows.start * row_bytes, len(rows) * row_bytes) if rows else (0, place.size)
        scales = self._scales(key, place)
        return [Span(place.file, place.offset + start, length), *(self.spans(*scales) if scales else [])]

    def read(self, key: str, shape: tuple[int, ...], rows: range | None = None) -> np.ndarray:
        """The whole tensor, or some rows of it with all but its last dimension counted as rows."""
        place, columns = self.check(key, shape), shape[-1]
        data = self._source.read(*self.spans(key, shape, rows)[0])
        raw = np.frombuffer(data, _DTYPES[place.dtype]).reshape(-1, columns)
        if self._fp8_block and (named := self._scales(key, place)):
            (height, width), scales, wanted = self._fp8_block, self.read(*named), rows or range(len(raw))
            values = _FP8_VALUES[raw] * np.repeat(scales[np.array(wanted) // height], width, axis=1)[:, :columns]
        else:
            values = raw.astype(np.float32)
        if not np.isfinite(values).all():
            raise ModelError(f"The tensor {key} holds NaN or infinity.")
        return values if rows else values.reshape(shape)

    def _scales(self, key: str, place: _Place) -> tuple[str, tuple[int, ...]] | None:
        if not self._fp8_block or place.dtype != "F8_E4M3":
            return None
        blocks = (math.ceil(size / block) for size, block in zip(place.shape, self._fp8_block, strict=True))
        return f"{key}_scale_inv", tuple(blocks)

    def _add_unlisted(self, file: str) -> None:
        """A head or a tower is often added in a file of its own, which no index names."""
        if file.startswith(FOREIGN):
            return logger.warning(
                "%s of %s is an adapter or a second copy, so it is left out.", file, self._source.name
            )
        try:
            header = self._read_header(file)
        except InterruptedPullError:
            raise
        except ModelError as error:
            return logger.warning("%s It is left out, as no index names it.", error)
        if not self.keys.isdisjoint(header):
            return logger.warning("%s of %s repeats other files' tensors, so it is left out.", file, self._source.name)
        return self._places.update(header)

    def _read_header(self, file: str) -> dict[str, _Place]:
        length = min(int.from_bytes(self._source.read(file, 0, 8), "little"), _MAX_HEADER_BYTES)
        try:
            entries = msgspec.json.decode(self._source.read(file, 8, length), type=dict[str, _Entry | None])
        except msgspec.DecodeError as error:
            raise ModelError(f"{file} of {self._source.name} is truncated or damaged.") from error
        places = {}
        for key, entry in entries.items():
            if entry and key == "__metadata__":
                self.saved_by_mlx |= entry.format == "mlx"
            elif entry:
                begin, end = (8 + length + offset for offset in entry.data_offsets)
                places[_WRAPPERS.sub("", key)] = _Place(file, begin, end - begin, entry.dtype, entry.shape)
        self._source.require(file, max((place.offset + place.size for place in places.values()), default=0))
        return places
