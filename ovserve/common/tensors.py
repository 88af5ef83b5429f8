"""Tensors as KServe sends them. The server hands their bytes to a worker unchanged."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct

from ovserve.errors import RequestError

TEXT = "BYTES"
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{bits}": np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")


class Tensor(Struct, frozen=True):
    datatype: str
    shape: tuple[int, ...]
    data: bytes  # little-endian; for BYTES, each element follows its length

    @classmethod
    def of(cls, array: np.ndarray) -> "Tensor":
        return cls(DATATYPES[array.dtype], array.shape, array.tobytes())

    @classmethod
    def of_texts(cls, texts: Iterable[str | bytes], shape: Sequence[int] | None = None) -> "Tensor":
        items = [text.encode() if isinstance(text, str) else text for text in texts]
        data = b"".join(_LENGTH.pack(len(item)) + item for item in items)
        return cls(TEXT, (len(items),) if shape is None else tuple(shape), data)

    @classmethod
    def of_values(cls, name: str, datatype: str, shape: tuple[int, ...], values: list) -> "Tensor":
        """The values are flat or nested. One that would change on the way in is refused."""
        dtype = np.dtype(object) if datatype == TEXT else dtype_of(datatype)
        try:
            if datatype == TEXT:
                return cls.of_texts(np.array(values, dtype).ravel(), shape)
            given = np.array(values)
            with np.errstate(all="raise", under="ignore"):
                array = np.array(values, dtype) if datatype == "UINT64" else given.astype(dtype)
            if given.dtype.kind not in "biuf" or (dtype.kind != "f" and not np.array_equal(array, given)):
                raise ValueError
        except (ValueError, TypeError, OverflowError, FloatingPointError) as error:
            raise RequestError(f"The data of `{name}` must be an array of {datatype} values.", "inputs") from error
        return cls(datatype, shape, array.tobytes())

    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, DTYPES[self.datatype]).reshape(self.shape)

    def items(self) -> Iterator[bytes]:
        end = 0
        while end < len(self.data):
            start = end + _LENGTH.size
            end = start + int.from_bytes(self.data[end:start], "little")
            if end > len(self.data):
                raise RequestError("The last element of a BYTES tensor is cut short.", "inputs")
            yield self.data[start:end]

    def texts(self) -> list[str]:
        try:
            return [item.decode() for item in self.items()]
        except UnicodeDecodeError as error:
            raise RequestError("Text in a BYTES tensor must be UTF-8.", "inputs") from error

    def values(self) -> list:
        return self.texts() if self.datatype == TEXT else self.array().ravel().tolist()

    def check(self, name: str) -> None:
        """That the data fills the shape."""
        size = (
            sum(1 for _ in self.items()) if self.datatype == TEXT else len(self.data) / dtype_of(self.datatype).itemsize
        )
        if min(self.shape, default=0) < 0 or size != math.prod(self.shape):
            raise RequestError(f"`{name}` has {size:g} elements, but the shape {list(self.shape)}.", "inputs")


class Port(Struct, frozen=True):
    name: str
    datatype: str
    shape: tuple[int, ...]  # -1 is any size
    optional: bool = False


class Signature(Struct, frozen=True):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    def check(self, given: Mapping[str, Tensor]) -> None:
        ports = {port.name: port for port in self.inputs}
        for name, tensor in given.items():
            if not (port := ports.get(name)):
                raise RequestError(f"The model has no input `{name}`; it has {', '.join(ports)}.", "inputs")
            sizes = zip(port.shape, tensor.shape, strict=False)
            fits = len(port.shape) == len(tensor.shape) and all(wanted in (-1, size) for wanted, size in sizes)
            if tensor.datatype != port.datatype or not fits:
                found, wanted = (f"{side.datatype} {list(side.shape)}" for side in (tensor, port))
                raise RequestError(f"`{name}` is {found}, but the model takes {wanted}.", "inputs")
        if missing := [name for name, port in ports.items() if name not in given and not port.optional]:
            raise RequestError(f"The input `{missing[0]}` is missing.", "inputs")


def dtype_of(datatype: str) -> np.dtype:
    if datatype not in DTYPES:
        raise RequestError(f"'{datatype}' is not a datatype; they are {', '.join([*DTYPES, TEXT])}.", "inputs")
    return DTYPES[datatype]
