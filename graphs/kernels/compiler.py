"""Compiles a Python function into a kernel, and keeps the machine code on disk."""

import ctypes
import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import numba
import numpy as np
from numba.core import types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from ovserve.graphs.kernels.code_cache import CodeCache, digest

# A kernel's parameters are integers or these pointers. Anything else is a constant of its closure.
Floats: TypeAlias = Annotated[Any, types.float32]
Ints: TypeAlias = Annotated[Any, types.int32]
Longs: TypeAlias = Annotated[Any, types.int64]
Bytes: TypeAlias = Annotated[Any, types.int8]

Kernel: TypeAlias = Any

# Sums may be reordered so that loops vectorise, but infinities and NaNs keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "arcp", "nsz"}, "error_model": "numpy"}


def kernel(function: Callable[..., Any]) -> Kernel:
    """Compile `function` to a C function, or load it from the cache."""
    signature = inspect.signature(function)
    parameters = [_numba_type(parameter.annotation) for parameter in signature.parameters.values()]
    result = _numba_type(signature.return_annotation)
    # Two specialisations of one name would share a symbol when both are loaded from the cache.
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    function.__qualname__ = f"{function.__name__}_{digest(repr(constants).encode())}"
    compiled = CFunc(function, (parameters, result), {}, _OPTIONS)
    compiled._cache = CodeCache(function)
    compiled.compile()
    return compiled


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
