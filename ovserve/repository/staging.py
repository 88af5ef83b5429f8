"""The hidden folder where a pull works, so that a version appears whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

_PREFIX = ".pull-"


class Staging:
    def __init__(self, folder: Path) -> None:
        self.downloads = folder / "downloads"  # outlives an interruption, for the next pull to resume
        self.output = folder / "output"

    def publish(self, target: Path) -> bool:
        """Move the output into place. False if another pull has taken that version."""
        for path in (*self.output.iterdir(), self.output):
            _flush(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.output.rename(target)
        except OSError:
            if target.exists():
                return False
            raise
        _flush(target.parent)
        return True

    def discard_downloads(self) -> None:
        shutil.rmtree(self.downloads, ignore_errors=True)


@contextmanager
def staging(root: Path, source: str) -> Iterator[Staging]:
    """Pulls of one source take turns."""
    for abandoned in root.glob(f"{_PREFIX}*/"):
        with suppress(Timeout), _locked(abandoned, timeout=0):
            pass
    with _locked(root / f"{_PREFIX}{hashlib.sha256(source.encode()).hexdigest()[:16]}", timeout=-1) as area:
        area.output.mkdir(parents=True)
        yield area


@contextmanager
def _locked(folder: Path, timeout: float) -> Iterator[Staging]:
    """The kernel drops the lock of a killed process, and the next holder clears what it left."""
    area, lock = Staging(folder), folder.with_suffix(".lock")
    with FileLock(lock, timeout=timeout):
        shutil.rmtree(area.output, ignore_errors=True)
        try:
            yield area
        finally:
            shutil.rmtree(area.output, ignore_errors=True)
            with suppress(OSError):  # it stays while it has downloads
                folder.rmdir()
            with suppress(OSError):
                lock.unlink()


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows can't open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
