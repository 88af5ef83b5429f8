"""Chooses what runs a model. Each backend is imported only if it is the one.

Opening may take long: the first time, the files are hashed and an export is prepared.
"""

from typing import TYPE_CHECKING

from ovserve.backends.backend import Backend, GenerationBackend
from ovserve.common.config import EngineConfig, ModelConfig
from ovserve.common.manifest import CONFIG, Task
from ovserve.converters.source import FolderSource
from ovserve.converters.tasks import read_task
from ovserve.errors import ModelError
from ovserve.graphs.families import adopts_export
from ovserve.repository.layouts import Version, check_complete
from ovserve.repository.verification import verify

if TYPE_CHECKING:
    from ovserve.backends.native import NativeBackend


def open_backend(version: Version, config: ModelConfig) -> Backend:
    files, kind = version.files, version.kind
    check_complete(files)
    task = task_of(version, config)
    if kind != "export" and config.task not in (None, "tensors" if kind == "classic" else "generation"):
        remedy = "it lacks config.json" if kind == "classic" else f"pull it again with --task {config.task}"
        raise ModelError(f"{files} can't be served for {config.task}: {remedy}.")
    if task == "generation":
        return (open_native if is_native(version, config.generation) else open_genai)(version, config.generation)

    verify(version)
    if task == "tensors":
        from ovserve.backends.classic import ClassicBackend

        return ClassicBackend(files, config.classic)
    from ovserve.backends.encoder import EncoderBackend

    return EncoderBackend(files, task, config.encoder)


def open_native(version: Version, config: EngineConfig) -> "NativeBackend":
    """For an LLM that `is_native`."""
    from ovserve.backends.native import NativeBackend, adopted

    verify(version)
    return NativeBackend(version.files if version.kind == "converted" else adopted(FolderSource(version.files)), config)


def open_genai(version: Version, config: EngineConfig) -> GenerationBackend:
    """For any other LLM."""
    if version.kind == "converted":
        raise ModelError(f"{version} is stored for ovserve's own engine; pull it again with --engine genai.")
    from ovserve.backends.genai import GenaiBackend

    verify(version)
    return GenaiBackend(version.files, config)


def task_of(version: Version, config: ModelConfig) -> Task:
    if version.kind == "classic":
        return "tensors"
    stated = config.task or version.settings.get("task")
    return stated or ("generation" if version.kind == "converted" else read_task(FolderSource(version.files)))


def is_native(version: Version, config: EngineConfig) -> bool:
    """Whether an LLM runs on our own engine."""
    return config.engine == "auto" and (
        version.kind == "converted" or adopts_export(FolderSource(version.files).read_json(CONFIG))
    )
