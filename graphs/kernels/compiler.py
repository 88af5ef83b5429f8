"""Compiles a Python function into a kernel, and keeps the machine code on disk."""

import ctypes
import hashlib
import inspect
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import numba
import numpy as np
from numba.core import types
from numba.extending import intrinsic
from platformdirs import user_cache_path

# A kernel's parameters are integers or these pointers. Anything else is a constant of its closure.
Floats: TypeAlias = Annotated[Any, types.float32]
Ints: TypeAlias = Annotated[Any, types.int32]
Longs: TypeAlias = Annotated[Any, types.int64]
Bytes: TypeAlias = Annotated[Any, types.int8]

Kernel: TypeAlias = Any

# Sums may be reordered so that loops vectorise, but infinities and NaNs keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy"}
_lock = threading.Lock()


def kernel(function: Callable[..., Any]) -> Kernel:
    """Compile `function` to a C function, or load it from the cache."""
    signature = inspect.signature(function)
    parameters = [_numba_type(parameter.annotation) for parameter in signature.parameters.values()]
    result = _numba_type(signature.return_annotation)
    # Two specialisations of one name would share a symbol when both are loaded from the cache.
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    function.__qualname__ = f"{function.__name__}_{_digest(repr(constants).encode())}"
    with _lock:
        shared_cache = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(_cache_folder())
        try:
            return numba.cfunc(result(*parameters), cache=True, **_OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = shared_cache


def callable_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `kernel`, for Python to call with arrays in place of pointers. It releases the GIL."""
    compiled = kernel(function)
    entry = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(compiled.ctypes.argtypes))(compiled.address)

    def call(*arguments: np.ndarray | int, _alive: Kernel = compiled) -> int:
        return entry(*[item.ctypes.data if isinstance(item, np.ndarray) else item for item in arguments])

    return call


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that kernels call. It is compiled into each of them."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


@intrinsic
def at(_context: Any, pointer: Any, offset: Any) -> Any:
    """`pointer` moved on by `offset` elements."""
    return pointer(pointer, types.int64), lambda _context, builder, _signature, args: builder.gep(args[0], [args[1]])


def _numba_type(annotation: Any) -> types.Type:
    if annotation is None:
        return types.void
    return types.int64 if annotation is int else types.CPointer(annotation.__metadata__[0])


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


@cache
def _cache_folder() -> Path:
    # Numba notices a change to a kernel's own file only, not to the tiles and helpers that it calls.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return user_cache_path("ovserve") / "kernels" / _digest(sources)
