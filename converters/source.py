"""Where a checkpoint's files come from. Weights are read by range, so no file is ever needed whole."""

import hashlib
import json
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from ovserve.graphs.errors import ModelError

_MODEL_FILES = (".json", ".jinja", ".safetensors", ".xml", ".bin", ".onnx", "data")
_HUB_URL = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/|hf://)(?P<id>[\w.-]+(?:/(?!tree/|blob/|resolve/)[\w.-]+)?)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)[^?#]*)?/?(?:[?#].*)?",
    re.IGNORECASE,
)


class InterruptedPullError(ModelError):
    """Nothing is wrong with the model, so what has been converted is worth keeping."""


class Source(ABC):
    name: str
    revision: str

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    @abstractmethod
    def size(self, file: str) -> int | None:
        """None if the model has no such file."""

    @abstractmethod
    def _read(self, file: str, offset: int, length: int) -> bytes:
        """Called from several threads at once."""

    @abstractmethod
    def fetch(self, patterns: list[str], download: Path) -> Path:
        """A folder that holds the matching files, for a tool that needs them whole."""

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

    def read(self, file: str, offset: int, length: int) -> bytes:
        self.require(file, offset + length)
        return self._read(file, offset, length) if length else b""

    def read_text(self, file: str) -> str:
        if file not in self._texts:
            try:
                self._texts[file] = self.read(file, 0, self.require(file)).decode("utf-8-sig")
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
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self.name = str(folder.resolve())
        self.revision = stamp(folder)

    def size(self, file: str) -> int | None:
        return (self._folder / file).stat().st_size if (self._folder / file).is_file() else None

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


def without_url(model: str) -> str:
    """The id in an address on the hub. Anything else stays as it is."""
    if not (match := _HUB_URL.fullmatch(model.strip())) or Path(model).exists():
        return model
    if match["revision"] not in (None, "main"):
        raise ModelError(f"Only a model's main branch is pulled; download '{match['revision']}', and pull that folder.")
    return match["id"]


def local_path(model: str) -> Path:
    """A model's folder in the hub's cache stands for the snapshot of its main branch."""
    path = Path(model).expanduser()
    return path / "snapshots" / (path / "refs/main").read_text().strip() if (path / "refs/main").is_file() else path


def open_source(source: str) -> Source:
    folder = local_path(source := without_url(source))
    if folder.is_dir():
        return FolderSource(folder)
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise ModelError(f"'{source}' is neither a folder nor a Hugging Face id, such as Qwen/Qwen3.5-4B.")
    from ovserve.converters.hub import HubSource  # slow to import

    return HubSource(source)
