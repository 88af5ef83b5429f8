"""Keeps a kernel's machine code on disk, after its checksum. Numba's own cache would run whatever a file holds."""

import hashlib
import inspect
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from platformdirs import user_cache_path

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CodeCache:
    """It stands in for the cache of one Numba function, whose qualified name must tell its specialisations apart."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"
        self._source = Path(inspect.getfile(function)).read_bytes()

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        context.refresh()
        path = self._path(signature, context.codegen())
        try:
            content = path.read_bytes()
        except OSError:
            return None
        checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        return CompileResult._rebuild(context, *pickle.loads(code)) if checksum == _checksum(path, code) else None

    def save_overload(self, signature: Any, result: CompileResult) -> None:
        assert not result.library.has_dynamic_globals, "its code holds addresses of this process"
        path, code = self._path(signature, result.codegen), dumps(result._reduce())
        unfinished = path.with_name(uuid.uuid4().hex)
        with suppress(OSError):  # then the next start compiles it again
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                unfinished.write_bytes(_checksum(path, code) + code)
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)

    def _path(self, signature: Any, codegen: Any) -> Path:
        build = signature, codegen.magic_tuple(), numba.__version__, llvmlite.__version__, sys.version
        return _folder() / f"{self._name}-{digest(repr(build).encode() + self._source)}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


@cache
def _folder() -> Path:
    # A kernel's code also depends on the tiles and helpers that it calls, and on the size of a block.
    kernels = Path(__file__).parent
    sources = b"".join(path.read_bytes() for path in [*sorted(kernels.glob("*.py")), kernels.parent / "batch.py"])
    return user_cache_path("ovserve") / "kernels" / digest(sources)
