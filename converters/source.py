"""Where a checkpoint's files come from."""

import hashlib
import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from ovserve.graphs.errors import ModelError


class Source(ABC):
    name: str
    revision: str

    @abstractmethod
    def find(self, file: str) -> Path | None:
        """The local path of a file, fetched if need be. None if the model has no such file."""

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise ModelError(f"{self.name} has no {file}.")
        return path

    def read_text(self, file: str) -> str:
        try:
            return self.require(file).read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"{file} of {self.name} is not UTF-8 text.") from error

    def read_json(self, file: str, *, optional: bool = False) -> dict[str, Any]:
        if optional and self.find(file) is None:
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
        self._folder = folder
        self.name = str(folder.resolve())
        # A folder has no commit, so its revision changes whenever a file that we read does.
        inputs = sorted(path for kind in ("json", "jinja", "safetensors") for path in folder.glob(f"*.{kind}"))
        stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in inputs if path.is_file()]
        self.revision = hashlib.sha256(repr(stamps).encode()).hexdigest()[:40]

    def find(self, file: str) -> Path | None:
        return self._folder / file if (self._folder / file).is_file() else None
