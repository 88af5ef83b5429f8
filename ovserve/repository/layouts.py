"""Recognises models and their versions by what a folder holds."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ovserve.common.manifest import (
    CONFIG,
    DETOKENIZER,
    EXPORTED_LANGUAGE_MODEL,
    EXPORTED_MODEL,
    MANIFEST,
    ORIGIN,
    TOKENIZER,
    Manifest,
    Origin,
    read_manifest,
    read_record,
)
from ovserve.converters.formats import foreign_format
from ovserve.errors import ModelError
from ovserve.ovms.graph import GRAPH, read_graph
from ovserve.repository import names

# Ours; optimum-intel's, which OVMS also stores; and one IR or ONNX file.
Kind = Literal["converted", "export", "classic"]
_EXPORTS = {EXPORTED_MODEL, EXPORTED_LANGUAGE_MODEL}
_TOKENIZERS = {TOKENIZER, DETOKENIZER}
_UNFINISHED_VERSION = re.compile(r"\d+(\.\D.*)?")


@dataclass(frozen=True)
class Version:
    name: str
    number: int
    folder: Path  # or the model's only file
    graph: Path | None = None

    @property
    def files(self) -> Path:
        """A graph in the folder itself may point elsewhere."""
        return read_graph(self.graph).files if self.graph and not self._shares_graph else self.folder

    @property
    def kind(self) -> Kind:
        if kind := recognise(self.files):
            return kind
        raise ModelError(f"{self.files} holds no model; correct `models_path` in {self.graph}.")

    @property
    def settings(self) -> dict[str, Any]:
        """What its own files give for `ModelConfig.of`."""
        origin = {"task": read_record(self.folder / ORIGIN, Origin).task} if (self.folder / ORIGIN).is_file() else {}
        return origin | (read_graph(self.graph).settings if self.graph else {})

    @property
    def manifest(self) -> Manifest:
        return read_manifest(self.files)

    @property
    def origin(self) -> Origin | None:
        """None for a model that ovserve didn't pull."""
        if self.kind == "converted":
            return Origin(self.manifest.source, self.manifest.revision, self.manifest.precision, "generation")
        return read_record(self.folder / ORIGIN, Origin) if (self.folder / ORIGIN).is_file() else None

    @property
    def size(self) -> int:
        paths = self.files.iterdir() if self.files.is_dir() else [self.files]
        return sum(path.stat().st_size for path in paths if path.is_file())

    @property
    def numbered(self) -> bool:
        return self.folder.name == str(self.number)

    @property
    def _shares_graph(self) -> bool:
        return self.numbered and self.graph is not None and self.graph.parent != self.folder

    def __str__(self) -> str:
        return f"{self.name}@{self.number}"


def recognise(path: Path) -> Kind | None:
    if path.is_file():
        return "classic" if path.suffix in (".xml", ".onnx") else None
    files = set(_listing(path))
    models = {file.name for file in model_files(path)}
    if CONFIG in files and any(name.endswith(".safetensors") for name in files):  # a checkpoint, to be pulled
        return None
    if "layers_000.xml" in models or (
        MANIFEST in files and models <= {"embeddings.xml", "head.xml", "head_rows.xml", "vision.xml", "mtp.xml"}
    ):
        return "converted"
    if CONFIG in files and models & _EXPORTS:
        return "export"
    return "classic" if models else None


def model_files(path: Path) -> list[Path]:
    """The IR and ONNX files that a path stands for. A tokenizer counts only if it is alone."""
    if path.is_file():
        return [path]
    found = [name for name in _listing(path) if name.endswith((".xml", ".onnx"))]
    models = [name for name in found if name not in _TOKENIZERS]
    return [path / name for name in (models or (found if len(found) == 1 else []))]


def versions_in(home: Path, name: str, graph: Path | None = None) -> list[Version]:
    """Oldest first. Files beside the numbered folders are version 1, unless there is a folder of that number."""
    graph = graph or _graph_in(home)
    numbered = [
        Version(name, int(folder.name), folder, _graph_in(folder) or graph)
        for folder in _numbered(home)
        if recognise(folder) or _graph_in(folder)
    ]
    if all(version.number != 1 for version in numbered) and (recognise(home) or (graph and not numbered)):
        return [Version(name, 1, home, graph), *numbered]
    return numbered


def models_in(root: Path, under: str | None = None) -> Iterator[tuple[str, Path]]:
    """The names and folders that may be models: those like `model` and `org/model`."""
    for first in filter(names.is_name, _listing(root)):
        if under in (None, first) and (root / first).is_dir():
            yield first, root / first
            is_model = bool(versions_in(root / first, first))
            for second in _listing(root / first):
                name, home = f"{first}/{second}", root / first / second
                stray = _UNFINISHED_VERSION.fullmatch(second) or (is_model and not _numbered(home))
                if home.is_dir() and names.is_name(name) and not stray:
                    yield name, home


def problems_in(home: Path, *, expected: bool) -> list[str]:
    """Why a model, or one of its versions, isn't there. Unless one is `expected`, a stray folder is no problem."""
    found = versions_in(home, "")
    empty = [folder for folder in _numbered(home) if all(version.folder != folder for version in found)]
    if not (found or empty) and (expected or (home / CONFIG).is_file()):
        empty = [home]
    return [f"{path} {_remedy(path)}." for path in empty]


def check_complete(folder: Path) -> None:
    if folder.with_name(f"{folder.name}.lfswip").exists() or any(n.endswith(".lfs_part") for n in _listing(folder)):
        raise ModelError(f"{folder} holds an unfinished download; finish it, or pull the model again.")


def _remedy(path: Path) -> str:
    if not path.exists():
        return "doesn't exist; correct the path, or put a model there"
    files = [path.name] if path.is_file() else _listing(path)
    if any(name.endswith(".safetensors") and not name.startswith("adapter_") for name in files):
        return "is a checkpoint; convert it with `ovserve pull`"
    if verdict := foreign_format(files):
        return verdict
    return "holds no model that can be read; put an OpenVINO export, an IR or an ONNX file there, or in a folder `1`"


def _numbered(home: Path) -> list[Path]:
    return [home / name for name in sorted(filter(names.is_version, _listing(home)), key=int) if (home / name).is_dir()]


def _graph_in(folder: Path) -> Path | None:
    return folder / GRAPH if GRAPH in _listing(folder) else None


def _listing(folder: Path) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    return []
