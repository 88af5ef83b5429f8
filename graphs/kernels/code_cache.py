"""Keeps a kernel's machine code on disk, after its checksum. Numba's own cache would run whatever a file holds."""

import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from platformdirs import user_cache_path

from ovserve.system.sources import source_digest

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CodeCache:
    """It stands in for the cache of one Numba function, whose qualified name must tell its specialisations apart."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"
        # Its code also holds the helpers and constants that its module imports.
        self._source = source_digest(function.__module__)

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
        options = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
        compiler = codegen.magic_tuple(), options, numba.__version__, llvmlite.__version__, sys.version
        return _folder() / f"{self._name}-{digest(repr((self._source, signature, compiler)).encode())}"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _folder() -> Path:
    return user_cache_path("ovserve") / "kernels"
