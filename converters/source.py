"""Where a checkpoint's files come from. Weights are read by range, so no file is ever needed whole."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ovserve.converters.formats import LFS_POINTER, foreign_format, is_lfs_pointer
from ovserve.converters.prefetch import Prefetcher, Span
from ovserve.errors import ModelError

_MODEL_FILES = (".json", ".jinja", ".safetensors", ".xml", ".bin", ".onnx", "data")


class InterruptedPullError(ModelError):
    """Nothing is wrong with the model, so what has been converted is worth keeping."""


class Source(ABC):
    name: str
    revision: str

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._ahead: Prefetcher | None = None

    @abstractmethod
    def size(self, file: str) -> int | None:
        """None if the model has no such file."""

    @abstractmethod
    def files(self) -> list[str]:
        """Empty if they can't be listed."""

    @abstractmethod
    def _read(self, file: str, offset: int, length: int) -> bytes:
        """Called from several threads at once."""

    @abstractmethod
    def fetch(self, patterns: list[str], download: Path) -> Path:
        """A folder that holds the matching files, for a tool that needs them whole."""

    def close(self) -> None:  # noqa: B027  (only a hub has anything to end)
        """Ends the reads that are still under way."""

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_absolute()

    def refusal(self, otherwise: str) -> ModelError:
        """Names the format of its files, if that is a known one."""
        return ModelError(f"{self.name} {foreign_format(self.files()) or otherwise}.")

    def has(self, file: str) -> bool:
        return self.size(file) is not None

    def require(self, file: str, end: int = 0) -> int:
        """The size of a file that must exist, and reach at least to `end`."""
        size = self.size(file)
        if size is None:
            raise ModelError(f"{self.name} has no {file}.")
        if size < end:
            raise ModelError(f"{file} of {self.name} is truncated or damaged.")
        return size

    @contextmanager
    def reading_ahead(self, plan: Iterable[list[Span]]) -> Iterator[None]:
        with closing(Prefetcher(self._read, plan)) as self._ahead:
            try:
                yield
            finally:
                self._ahead = None

    def read(self, file: str, offset: int, length: int) -> memoryview:
        if (ahead := self._ahead) and (data := ahead.take(Span(file, offset, length))) is not None:
            return data
        self.require(file, offset + length)
        return memoryview(self._read(file, offset, length) if length else b"")

    def read_text(self, file: str) -> str:
        if file not in self._texts:
            try:
                self._texts[file] = str(self.read(file, 0, self.require(file)), "utf-8-sig")
            except UnicodeDecodeError as error:
                raise ModelError(f"{file} of {self.name} is not UTF-8 text.") from error
        return self._texts[file]

    def read_json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and not self.has(file):
            return {}
        try:
            content = json.loads(self.read_text(file))
        except json.JSONDecodeError as error:
            raise ModelError(f"{file} of {self.name} is truncated or not valid JSON: {error}.") from error
        if not isinstance(content, dict):
            raise ModelError(f"{file} of {self.name} must hold a JSON object.")
        return content


class FolderSource(Source):
    def __init__(self, folder: Path, name: str | None = None, revision: str | None = None) -> None:
        super().__init__()
        self._folder = folder
        self.name, self.revision = name or str(folder.resolve()), revision or stamp(folder)

    def size(self, file: str) -> int | None:
        return (self._folder / file).stat().st_size if (self._folder / file).is_file() else None

    def files(self) -> list[str]:
        return sorted(path.name for path in self._folder.iterdir() if not path.name.startswith(".") and path.is_file())

    def require(self, file: str, end: int = 0) -> int:
        if self.has(file) and is_lfs_pointer(self._folder / file):
            raise ModelError(f"{file} of {self.name} {LFS_POINTER}.")
        return super().require(file, end)

    def _read(self, file: str, offset: int, length: int) -> bytes:
        return read_range(self._folder / file, offset, length)

    def fetch(self, patterns: list[str], download: Path) -> Path:
        return self._folder


def stamp(path: Path) -> str:
    """A folder has no commit, so this stands for one: it changes whenever a file that we read does."""
    files = sorted([*path.iterdir(), *path.glob("[0-9]_*/config.json")]) if path.is_dir() else [path]
    stats = [(file.name, file.stat()) for file in files if file.name.endswith(_MODEL_FILES) and file.is_file()]
    marks = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:40]


def read_range(path: Path, offset: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)
