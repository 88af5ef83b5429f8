"""A GPU, as OpenVINO's plugin runs it. Its memory is allocated whole, as a model loads."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ovserve.engine.execution.paged_cache import Target
from ovserve.placement.devices.device import Device
from ovserve.placement.gpus import Gpu
from ovserve.placement.plan import ExpertForm
from ovserve.placement.sizes import StageSize

_BLOCK_TOKENS = 16
# The rest of its memory is left to the display and to fragmentation.
_USABLE_SHARE = 0.95
_GATHER_SCRATCH_BYTES = 3 << 30
# How many of its largest activations, and of gathered projections, a compiled stage holds at once.
_ACTIVATION_BUFFERS, _GATHER_BUFFERS = 6, 3
# Attention's scratch has room for this many tokens of a step at the longest context. With XMX only decoding takes it.
_TOKENS_AT_LONGEST, _SEQUENCES_AT_LONGEST = 32, 8


@dataclass(frozen=True)
class GpuDevice(Device):
    kind = "GPU"
    runtime_bytes = 400 << 20  # the plugin and the driver
    usual_step_tokens = 256

    hardware: Gpu

    @property
    def float_type(self) -> np.dtype:
        return np.dtype(f"f{4 if self.exact else self.hardware.float_size}")

    @property
    def runs_mtp(self) -> bool:
        return False

    @property
    def usable_memory(self) -> int:
        return int(self.hardware.memory * _USABLE_SHARE)

    @property
    def prefill_partitioned(self) -> bool:
        """The prefill kernels that read the cache whole need XMX, and float16."""
        return self.exact or not self.hardware.hw_matmul

    @property
    def tokens_at_longest(self) -> int:
        return _TOKENS_AT_LONGEST if self.prefill_partitioned else _SEQUENCES_AT_LONGEST

    def expert_form(self, stage: StageSize) -> ExpertForm | None:
        return ("fused" if self.hardware.hw_matmul and stage.fusable else "gather") if stage.experts else None

    def why_slow(self, stages: list[StageSize]) -> str | None:
        """Why it should run this model only if it is asked for by name."""
        if not any(map(self._gathered_bytes, stages)):
            return None
        cause = "it fuses only 4-bit experts in groups of 64 or more" if self.hardware.hw_matmul else "it has no XMX"
        return f"the {self.kind} would decompress experts for every token, as {cause}"

    def largest_buffer(self, stage: StageSize) -> int:
        """Of its weights and activations, with one token in a step."""
        return max(stage.largest, self._gathered_bytes(stage))

    def step_tokens(self, stages: list[StageSize], asked: int | None) -> int:
        """The gather form's scratch grows with the tokens in a step, so that is what bounds it."""
        tokens = super().step_tokens(stages, asked)
        if not (gathered := list(filter(None, map(self._gathered_bytes, stages)))):
            return tokens
        room = min(_GATHER_SCRATCH_BYTES, self.hardware.memory // 8) // (_GATHER_BUFFERS * len(gathered))
        return max(1, min(tokens, min(room, self.hardware.max_buffer) // max(gathered)))

    def scratch(self, stage: StageSize, tokens: int, sequences: int) -> int:
        """Each compiled stage has buffers of its own, which its layers share."""
        size = self.float_type.itemsize
        if not stage.layers:
            return min(tokens, sequences) * stage.widest * (4 + size)
        return tokens * (_ACTIVATION_BUFFERS * stage.widest * size + _GATHER_BUFFERS * self._gathered_bytes(stage))

    def partition_bytes(self, stage: StageSize) -> int:
        """Each head's output, largest score and sum, in float32."""
        return max((spec.heads * (spec.head_size + 2) * 4 for spec in stage.attentions), default=0)

    def target(self, cache: Path | None = None) -> Target:
        properties = self._properties(cache)
        if self.hardware.hw_matmul and not self.exact:
            # With XMX the plugin gives a token's 8-bit activations one scale, which outliers ruin. It makes this
            # exception itself for a whole hybrid model, but can't tell that a stage of attention is part of one.
            properties["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 128
        return Target(self.hardware.device, properties, _BLOCK_TOKENS, remote=True)

    def _gathered_bytes(self, stage: StageSize) -> int:
        """One projection of one token's experts, decompressed, if the stage has the gather form."""
        return stage.chosen_expert_values * self.float_type.itemsize * (self.expert_form(stage) == "gather")
