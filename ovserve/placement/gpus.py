"""What the planner needs to know of a GPU, from the device itself or from a profile."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import msgspec

from ovserve.errors import ModelError
from ovserve.graphs.runtime import core
from ovserve.settings import read_toml

_PROFILES = files("ovserve.configs.profiles")
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    max_buffer: int
    hw_matmul: bool  # it has XMX, without which OpenVINO doesn't fuse experts
    shares_ram: bool
    device: str = "GPU"  # OpenVINO's name for it
    float_size: int = 2


class _Profile(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    hw_matmul: bool
    max_buffer_gib: _Positive
    memory_gib: _Positive | None = None
    ram_share: Annotated[float, msgspec.Meta(gt=0, le=1)] | None = None


def profile_names() -> list[str]:
    return sorted(file.name.removesuffix(".toml") for file in _PROFILES.iterdir() if file.name.endswith(".toml"))


def read_profile(name: str, ram: int) -> Gpu:
    """`name` is a file, or a profile that ships with ovserve."""
    file = Path(name) if Path(name).is_file() else _PROFILES / f"{name}.toml"
    if not file.is_file():
        raise ModelError(f"There is no profile '{name}'; give a file, or one of {', '.join(profile_names())}.")
    profile = read_toml(file, _Profile)
    if (profile.memory_gib is None) == (profile.ram_share is None):
        raise ModelError(f"The profile {name} needs either memory_gib or ram_share.")
    memory = ram * profile.ram_share if profile.ram_share else (profile.memory_gib or 0) * 2**30
    return Gpu(
        profile.name, int(memory), int(profile.max_buffer_gib * 2**30), profile.hw_matmul, bool(profile.ram_share)
    )


def find_gpu(device: str) -> Gpu | None:
    """The GPU that a device setting means. AUTO takes the best of Intel's, if there is one."""
    if device == "CPU":
        return None
    present = [_describe(number) for number in _gpu_numbers()]
    if device == "AUTO":
        intel = [gpu for gpu in present if "Intel" in gpu.name]
        return max(intel, key=lambda gpu: (not gpu.shares_ram, gpu.hw_matmul, gpu.memory), default=None)
    for gpu in present:
        if device in ("GPU", gpu.device):
            return gpu
    choices = ", ".join(["AUTO", "CPU", *(gpu.device for gpu in present)])
    raise ModelError(f"There is no device '{device}' here; choose from {choices}.")


def used_memory(gpu: Gpu) -> int:
    """What this process has allocated on the GPU."""
    return sum(core().get_property(gpu.device, "GPU_MEMORY_STATISTICS").values())


def _gpu_numbers() -> list[str]:
    """Listing every device would load every plugin, which costs time and memory."""
    try:
        return core().get_property("GPU", "AVAILABLE_DEVICES")
    except RuntimeError:  # no OpenCL
        return []


def _describe(number: str) -> Gpu:
    device = f"GPU.{number}"
    name, memory, max_buffer, abilities, kind = (
        core().get_property(device, key)
        for key in (
            "FULL_DEVICE_NAME",
            "GPU_DEVICE_TOTAL_MEM_SIZE",
            "GPU_DEVICE_MAX_ALLOC_MEM_SIZE",
            "OPTIMIZATION_CAPABILITIES",
            "DEVICE_TYPE",
        )
    )
    integrated, float_size = "INTEGRATED" in str(kind), 2 if "FP16" in abilities else 4
    return Gpu(name, memory, max_buffer, "GPU_HW_MATMUL" in abilities, integrated, device, float_size)
