"""What the planner needs to know of a GPU, from the device itself or from a profile."""

import re
import sys
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import msgspec

from ovserve.common.config import read_toml
from ovserve.errors import ModelError
from ovserve.graphs.runtime import core, ops, ov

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
    design: str = ""  # its architecture and size, by which the plugin chooses kernels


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
    """The GPU that a device setting means. A list, as in AUTO:GPU,CPU, means the first of them that is here."""
    mode, _, listed = device.partition(":")
    wanted = [name.strip() for name in listed.split(",")] if mode == "AUTO" and listed else [device]
    if wanted[0] == "CPU":
        return None
    present = sorted(map(_describe, _gpu_numbers()), key=_merit, reverse=True)
    if device == "AUTO":
        return next(filter(_is_intel, present), None)
    for name in wanted:
        if (gpu := next((gpu for gpu in present if name in ("GPU", gpu.device)), None)) or name == "CPU":
            return gpu
    choices = ", ".join(["AUTO", "CPU", *sorted(gpu.device for gpu in present)])
    raise ModelError(f"There is no device '{device}' here; choose from {choices}.")


def used_memory(gpu: Gpu) -> int:
    """What this process has allocated on the GPU."""
    return sum(core().get_property(gpu.device, "GPU_MEMORY_STATISTICS").values())


def driver_version(gpu: Gpu) -> str:
    """The plugin names it only in what a compiled model requires."""
    nothing = ops.parameter([1], ov.Type.f16)
    requirements = core().compile_model(ov.Model([nothing], [nothing]), gpu.device).get_property("RUNTIME_REQUIREMENTS")
    return next(iter(re.findall(r"driver=([^;\]]+)", requirements)), requirements)


def _is_intel(gpu: Gpu) -> bool:
    return "Intel" in gpu.name


def _merit(gpu: Gpu) -> tuple[int, ...]:
    return _is_intel(gpu), not gpu.shares_ram, gpu.hw_matmul, gpu.memory


def _gpu_numbers() -> list[str]:
    """Listing every device would load every plugin, which costs time and memory."""
    try:
        return core().get_property("GPU", "AVAILABLE_DEVICES")
    except RuntimeError:  # no OpenCL
        return []


def _describe(number: str) -> Gpu:
    device = f"GPU.{number}"
    name, memory, max_buffer, abilities, kind, architecture, units = (
        core().get_property(device, key)
        for key in (
            "FULL_DEVICE_NAME",
            "GPU_DEVICE_TOTAL_MEM_SIZE",
            "GPU_DEVICE_MAX_ALLOC_MEM_SIZE",
            "OPTIMIZATION_CAPABILITIES",
            "DEVICE_TYPE",
            "DEVICE_ARCHITECTURE",
            "GPU_EXECUTION_UNITS_COUNT",
        )
    )
    integrated, float_size = "INTEGRATED" in str(kind), 2 if "FP16" in abilities else 4
    hw_matmul, design = "GPU_HW_MATMUL" in abilities, f"{architecture}, {units} execution units"
    return Gpu(name, memory, max_buffer, hw_matmul, integrated, device, float_size, design)


if __name__ == "__main__":  # for a process that must not load the drivers; they may print too, before the mark
    sys.stdout.buffer.write(b"\0" + msgspec.json.encode(find_gpu(sys.argv[1])))
