"""Chooses what runs a model. Each backend is imported only if it is the one."""

from ovserve.backends.backend import Backend
from ovserve.common.config import EngineConfig
from ovserve.common.manifest import CONFIG, Task
from ovserve.converters.source import FolderSource
from ovserve.converters.tasks import read_task
from ovserve.errors import ModelError
from ovserve.graphs.families import has_graph
from ovserve.repository.layouts import Version, check_complete
from ovserve.repository.verification import verify


def open_backend(version: Version, settings: EngineConfig) -> Backend:
    """This may take long: the first time, the files are hashed and an export is prepared."""
    files, kind = version.files, version.kind
    check_complete(files)
    verify(version)
    task = task_of(version, settings)
    if kind != "export" and settings.task not in (None, "tensors" if kind == "classic" else "generation"):
        remedy = "it lacks config.json" if kind == "classic" else f"pull it again with --task {settings.task}"
        raise ModelError(f"{files} can't be served for {settings.task}: {remedy}.")

    if task == "tensors":
        from ovserve.backends.classic import ClassicBackend

        return ClassicBackend(files, settings)
    if task in ("embeddings", "rerank"):
        from ovserve.backends.encoder import EncoderBackend

        return EncoderBackend(files, task, settings)
    if is_native(version, settings):
        from ovserve.backends.native import NativeBackend, adopted

        return NativeBackend(files if kind == "converted" else adopted(FolderSource(files)), settings)
    if kind == "converted":
        raise ModelError(f"{version} is stored for ovserve's own engine; pull it again with --engine genai.")
    from ovserve.backends.genai import GenaiBackend

    return GenaiBackend(files, settings)


def task_of(version: Version, settings: EngineConfig) -> Task:
    if version.kind == "classic":
        return "tensors"
    stated = settings.task or version.settings.get("task")
    return stated or ("generation" if version.kind == "converted" else read_task(FolderSource(version.files)))


def is_native(version: Version, settings: EngineConfig) -> bool:
    """Whether an LLM runs on our own engine."""
    return settings.engine == "auto" and (
        version.kind == "converted" or has_graph(FolderSource(version.files).read_json(CONFIG))
    )
