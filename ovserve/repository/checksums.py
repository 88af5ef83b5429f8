"""Checks files against their SHA-256, when they have changed or have not been checked for a day."""

import hashlib
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from platformdirs import user_cache_path

from ovserve.common.manifest import File, describe_file, read_record
from ovserve.errors import DamagedError, ModelError
from ovserve.system import posix

# For a folder that ovserve has made, and that has no manifest of all its files.
CHECKSUMS = "ovserve_checksums.json"
# A failing disk changes a file without a trace, so a verdict lapses.
_VERDICT_SECONDS = 24 * 3600
_passed: dict[str, float] = {}  # this process's own verdicts and their times, as the cache may be read-only


class State(NamedTuple):
    """A copy may keep a file's size and time, but it can't choose when its inode last changed."""

    size: int
    modified: int
    changed: int
    inode: int
    links: int

    @classmethod
    def of(cls, descriptor: int) -> "State":
        status = os.fstat(descriptor)
        changed = posix.change_time(descriptor, status)
        return cls(status.st_size, status.st_mtime_ns, changed, status.st_ino, status.st_nlink)


def last_change(path: Path) -> int:
    """Of a file, or of any in a folder. Windows gives the time of creation, unless each is opened."""
    files = [file for file in path.glob("*") if file.suffix in (".bin", ".xml", ".json", ".jinja") and file.is_file()]
    return max(file.stat().st_ctime_ns for file in files or [path])


def records_of(folder: Path) -> Path:
    """Where the cache keeps what is known of a folder's files."""
    return user_cache_path("ovserve") / "checked" / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:24]


def forget_records(folder: Path) -> None:
    shutil.rmtree(records_of(folder), ignore_errors=True)


def record_checksums(folder: Path, *patterns: str) -> None:
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    files = {path.relative_to(folder).as_posix(): describe_file(path) for path in paths if path.name != CHECKSUMS}
    (folder / CHECKSUMS).write_bytes(msgspec.json.encode(files))


def read_checksums(folder: Path) -> dict[str, File]:
    return read_record(folder / CHECKSUMS, dict[str, File])


def verify_files(folder: Path, files: Mapping[str, File]) -> None:
    opened = [OpenFile(folder / name, file) for name, file in files.items()]
    try:
        for file in opened:
            file.verify()
    finally:
        for file in opened:
            file.close()


def check_sizes(folder: Path, files: Mapping[str, File]) -> None:
    for name, file in files.items():
        OpenFile(folder / name, file).close()


class OpenFile:
    """It stays the same file, as a mapping does, whatever becomes of its path."""

    _descriptor = -1

    def __init__(self, path: Path, expected: File) -> None:
        self.path, self._expected, self._verified = path, expected, State(-1, 0, 0, 0, 0)
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise self._incomplete() from None
        except OSError as error:
            raise ModelError(f"{path} can't be read: {error.strerror}.") from error
        if State.of(self._descriptor).size != expected.size:
            self.close()
            raise self._incomplete()

    def verify(self) -> None:
        while (state := State.of(self._descriptor)) != self._verified:
            if state.size != self._expected.size:
                raise self._incomplete()
            # Deleting a file, or putting another in its place, leaves what it holds alone.
            if state.links or state[:2] != self._verified[:2]:
                self._hash(state)
            self._verified = state

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close

    def _hash(self, state: State) -> None:
        path = records_of(self.path.parent) / self.path.name
        verdict = f"{path.parent.name}/{path.name} {state} {self._expected.sha256}"
        with suppress(OSError):
            if _is_recent(_passed.get(verdict, 0)) or (
                _is_recent(path.stat().st_mtime) and path.read_bytes() == os.fsencode(verdict)
            ):
                return
        try:
            with os.fdopen(self._descriptor, "rb", closefd=False) as file:
                file.seek(0)
                found = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise ModelError(f"{self.path} can't be read: {error.strerror}.") from error
        if found != self._expected.sha256:
            raise DamagedError(f"{self.path} is corrupt; copy or pull the model again.")
        _passed[verdict] = time.time()
        with suppress(OSError):  # then the next process checks again
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.fsencode(verdict))

    def _incomplete(self) -> DamagedError:
        return DamagedError(f"{self.path} is missing, truncated or edited; pull the model again.")


def _is_recent(moment: float) -> bool:
    return abs(time.time() - moment) < _VERDICT_SECONDS
