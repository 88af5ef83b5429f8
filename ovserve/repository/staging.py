"""The hidden folder where a pull works, so that a version appears whole or not at all."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from ovserve.system import posix
from ovserve.system.held_files import delete_folder, retry_while_held

_PREFIX = ".pull-"
_ABANDONED_SECONDS = 7 * 24 * 3600


@contextmanager
def staging(root: Path, *identity: object) -> Iterator[Path]:
    """A folder that keeps what an interrupted pull of the same identity left. Such pulls take turns."""
    for other in root.glob(f"{_PREFIX}*/"):
        with suppress(Timeout, FileNotFoundError):
            if time.time() - other.stat().st_mtime > _ABANDONED_SECONDS:
                with locked(other, timeout=0):
                    delete_folder(other)
    folder = root / f"{_PREFIX}{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    with locked(folder):
        folder.mkdir(exist_ok=True)
        yield folder


def publish(folder: Path, target: Path) -> bool:
    """Move a finished folder into place. False if another pull has taken that version."""
    for path in (*folder.rglob("*"), folder):
        retry_while_held(partial(posix.flush, path))
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        retry_while_held(partial(folder.rename, target))
    except OSError:
        if target.exists():
            return False
        raise
    posix.flush(target.parent)
    return True


@contextmanager
def locked(path: Path, timeout: float = -1) -> Iterator[None]:
    """The kernel drops the lock of a killed process."""
    lock = path.with_name(f"{path.name}.lock")
    with FileLock(lock, timeout=timeout):
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()
