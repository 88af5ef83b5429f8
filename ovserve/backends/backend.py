"""What a worker needs of any kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from ovserve.common.events import LocalEngine
from ovserve.common.manifest import Task
from ovserve.common.status import Status
from ovserve.common.tensors import Signature, Tensor
from ovserve.placement.gpus import Gpu, find_gpu

Tensors = dict[str, Tensor]


class Needs(Struct, frozen=True):
    """Bytes of memory."""

    ram: int  # for the weights and one client
    most_ram: int  # with the caches full
    gpu: str | None = None  # one that has memory of its own
    on_gpu: int = 0
    gpu_size: int = 0
    more_on_gpu: int = 0  # that its caches could use
    whole_context: int = 0  # the least RAM to grant it, if its context is fixed

    @classmethod
    def of_weights(cls, size: int, gpu: Gpu | None, caches: int = 0) -> "Needs":
        """An estimate for a model that OpenVINO runs whole: it holds the file and its own copy."""
        runtime = 300 << 20
        if gpu and not gpu.shares_ram:
            return cls(runtime + size, runtime + size, gpu.device, size + caches, gpu.memory)
        return cls(runtime + 2 * size + caches, runtime + 2 * size + caches)


class TensorEngine(Protocol):
    signature: Signature

    def call(self, inputs: Mapping[str, Tensor]) -> Future[Tensors]:
        """The inputs must fit the signature. Cancelling the future drops what has not begun."""

    def status(self) -> Status: ...

    def close(self) -> None: ...


class GenerationBackend(ABC):
    """An LLM that is ready to load."""

    task: Task = "generation"
    text_folder: Path  # what the chat layer reads

    @abstractmethod
    def needs(self, ram: int) -> Needs: ...

    @abstractmethod
    def start(self, ram: int, *, on_gpu: int = 0) -> LocalEngine:
        """`on_gpu` is its share of a card, if it has been given one."""


class TensorBackend(ABC):
    """An encoder or a classic model that is ready to load. It has no caches, so it takes the same memory anywhere."""

    task: Task

    @abstractmethod
    def needs(self, ram: int) -> Needs: ...

    @abstractmethod
    def start(self) -> TensorEngine: ...


Backend = GenerationBackend | TensorBackend


def choose_device(setting: str) -> tuple[str, Gpu | None]:
    """OpenVINO's name for it. A name such as NPU or HETERO:GPU,CPU is OpenVINO's to judge."""
    if setting not in ("AUTO", "CPU") and not setting.startswith("GPU"):
        return setting, None
    gpu = find_gpu(setting)
    return gpu.device if gpu else "CPU", gpu
