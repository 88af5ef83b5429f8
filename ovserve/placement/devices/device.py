"""What the planner and the loader ask of any device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from ovserve.engine.execution.paged_cache import Target
from ovserve.graphs.runtime import EXACT_PROPERTIES
from ovserve.placement.plan import ExpertForm
from ovserve.placement.sizes import StageSize


@dataclass(frozen=True)
class Device(ABC):
    kind: ClassVar[str]  # as plans and messages name it
    runtime_bytes: ClassVar[int]  # of RAM, that using it takes with no model
    usual_step_tokens: ClassVar[int]

    exact: bool

    @property
    def kv_type(self) -> np.dtype:
        return np.dtype(np.float32 if self.exact else np.float16)

    @property
    @abstractmethod
    def float_type(self) -> np.dtype:
        """That of activations and of recurrent state."""

    @property
    @abstractmethod
    def runs_mtp(self) -> bool: ...

    @abstractmethod
    def expert_form(self, stage: StageSize) -> ExpertForm | None:
        """None if the stage has no experts."""

    def step_tokens(self, stages: list[StageSize], asked: int | None) -> int:
        """The token budget of a step, if it runs these stages."""
        return asked or self.usual_step_tokens

    def weights(self, stage: StageSize) -> tuple[int, int]:
        """The bytes that it holds, and those that it reads from the mapped file."""
        mapped = stage.experts * (self.expert_form(stage) == "mapped")
        return stage.dense + stage.experts - mapped, mapped

    def scratch(self, stage: StageSize, tokens: int, sequences: int) -> int:
        """The bytes of a stage's own buffers, for a step of this size."""
        return 0

    def partition_bytes(self, stage: StageSize) -> int:
        """Attention's scratch for one token of a step, in one partition of the context."""
        return 0

    def _properties(self, cache: Path | None) -> dict[str, object]:
        # Left alone, the GPU plugin picks a 4-bit KV cache for 4-bit weights.
        properties: dict[str, object] = {"KV_CACHE_PRECISION": f"f{8 * self.kv_type.itemsize}"}
        return properties | (EXACT_PROPERTIES if self.exact else {}) | ({"CACHE_DIR": str(cache)} if cache else {})

    @abstractmethod
    def target(self, cache: Path | None = None) -> Target:
        """How OpenVINO's paged ops are compiled for it. `cache` keeps compiled stages."""
