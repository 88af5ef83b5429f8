"""Chooses the device and the runner for a model, and sizes its caches."""

from dataclasses import dataclass

from ovserve.engine import machine
from ovserve.engine.capacity import plan_capacity
from ovserve.engine.cpu_runner import CpuRunner
from ovserve.engine.paged_runner import PagedRunner
from ovserve.engine.runner import Runner
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import ModelError
from ovserve.graphs.batch import Capacity
from ovserve.graphs.kernels.isa import best_isa
from ovserve.graphs.runtime import core
from ovserve.settings import Settings

# A GPU's caches are allocated whole at the start, so by default they get no more than this.
_GPU_CACHE_BYTES = 2 << 30


@dataclass(frozen=True)
class Placement:
    runner: Runner
    capacity: Capacity
    context_length: int
    description: str


def place(stored: StoredModel, settings: Settings) -> Placement:
    device, weights = _device(settings.device), stored.loaded_bytes
    memory = machine.available_memory()
    if device != "CPU":
        memory = core().get_property(device, "GPU_DEVICE_TOTAL_MEM_SIZE")
        if not (settings.memory_limit or settings.context_length):
            memory = min(memory, weights + _GPU_CACHE_BYTES)
    capacity, context = plan_capacity(
        stored.architecture, settings, min(memory, settings.memory_limit or memory), weights
    )

    threads = settings.threads or machine.available_cores()
    if device == "CPU" and (isa := best_isa()):
        runner = CpuRunner(stored, capacity, isa, threads, exact=settings.exact)
        return Placement(runner, capacity, context, f"CPU ({isa.name} kernels, {threads} threads)")
    paged = PagedRunner(stored, capacity, device, threads, exact=settings.exact)
    return Placement(paged, capacity, context, f"{device} (OpenVINO's paged ops)")


def _device(name: str) -> str:
    device = name.strip().upper()
    if device in ("AUTO", "CPU"):
        return "CPU"
    gpus = [found for found in core().available_devices if found.startswith("GPU")]
    if not (device in gpus or (gpus and device in ("GPU", "GPU.0"))):
        raise ModelError(f"There is no device '{name}' here; choose from {', '.join(['AUTO', 'CPU', *gpus])}.")
    return device
