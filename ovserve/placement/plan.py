"""A plan: where each stage runs, and what that costs. Sizes are bytes."""

from typing import Literal

from msgspec import Struct

from ovserve.graphs.batch import Capacity

# A CPU reads experts from the mapped file or holds a copy. A GPU has a fused op for them, or gathers them.
ExpertForm = Literal["mapped", "copied", "fused", "gather"]


class StagePlan(Struct, frozen=True):
    name: str
    kind: str
    device: str  # its kind
    offloaded: bool  # that device is the accelerator
    experts: ExpertForm | None
    weights: int  # held in the device's memory
    mapped: int  # read from the file as they are used
    scratch: int
    reason: str | None  # why it isn't offloaded


class MemoryPlan(Struct, frozen=True):
    """System RAM, which includes whatever is on an integrated GPU; or a discrete GPU's own memory."""

    name: str
    available: int
    loaded: int  # after loading, with the caches that a GPU allocates whole
    peak: int  # while compiling
    mapped: int
    caches: int  # at their fullest
    vision: int  # set aside for images
    grammars: int  # and for structured output
    total: int  # loaded and mapped, and the caches of one client at `Plan.working_context`
    least: int  # with less, the context that was asked for doesn't fit


class Plan(Struct, frozen=True):
    gpu: str | None
    stages: list[StagePlan]
    memories: list[MemoryPlan]
    capacity: Capacity
    context_length: int
    working_context: int
    clients: int  # at once
    cache_tokens: int  # shared by the clients
    mtp: bool  # the MTP head is loaded, to draft tokens

    @property
    def uses_gpu(self) -> bool:
        return any(stage.offloaded for stage in self.stages)

    def reasons(self) -> dict[str, list[str]]:
        """The stages that each reason keeps off the GPU."""
        found: dict[str, list[str]] = {}
        for stage in self.stages:
            if stage.reason:
                found.setdefault(stage.reason, []).append(stage.name)
        return found
