"""Places the stages, and sizes the caches from the memory that is left. It is arithmetic alone."""

import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from ovserve.errors import ModelError, format_size
from ovserve.graphs.batch import BLOCK_TOKENS, Capacity
from ovserve.placement.gpus import Gpu
from ovserve.placement.plan import MemoryPlan, Plan, StagePlan
from ovserve.placement.sizes import ModelSize, StageSize
from ovserve.settings import Settings

# Python, Numba and OpenVINO; and what a GPU's plugin and driver add.
RUNTIME_BYTES = 200 << 20
GPU_RUNTIME_BYTES = 400 << 20
# The rest of a GPU is left to the display and to fragmentation.
_GPU_SHARE = 0.95
# The rest of what is free is left to activations and to other programs.
_CACHE_SHARE = 0.75
# A GPU's caches are allocated whole, so they get no more than this unless one client's context needs it.
_GPU_CACHE_BYTES = 2 << 30
# What caches may take from the mapped weights, when RAM can't hold both.
_CROWDED_CACHE_BYTES = 2 << 30
_GATHER_SCRATCH_BYTES = 3 << 30
# How many of its largest activations, and of gathered projections, a compiled stage holds at once.
_ACTIVATION_BUFFERS = 6
_GATHER_BUFFERS = 3
_SHORTEST_CONTEXT = 512
_WORKING_CONTEXT = 32_768
# The most that the prefix cache may add to what the clients need: saved states, and whole contexts.
_SAVED_ROWS, _SAVED_CONTEXTS = 128, 8
_DRAFT_ROWS = 16


@dataclass
class _Load:
    """What some stages ask of one memory."""

    fixed: int = 0
    mapped: int = 0
    block: int = 0  # for each block of KV, over all their layers
    row: int = 0

    def __add__(self, other: "_Load") -> "_Load":
        return _Load(
            self.fixed + other.fixed, self.mapped + other.mapped, self.block + other.block, self.row + other.row
        )

    def caches(self, tokens: int, sequences: int) -> int:
        """There is one more row than sequences: the zeros that they start from."""
        return math.ceil(tokens / BLOCK_TOKENS) * self.block + (sequences + 1) * self.row


@dataclass
class Planner:
    size: ModelSize
    settings: Settings
    ram: int
    gpu: Gpu | None = None
    banned: Mapping[str, str] = field(default_factory=dict)  # kinds of stage that the GPU failed, and how

    def plan(self) -> Plan:
        model, asked = self.size.model, self.settings.context_length
        if asked and asked > model.context:
            raise ModelError(f"The context length {asked} is more than the model's {model.context}.")
        reasons = self._place()
        on_gpu = {name for name, reason in reasons.items() if self.gpu and not reason}
        host, device = self._loads(on_gpu)
        in_ram = host + device if self._shares_ram else host
        if (needed := self._least(in_ram)) > self.ram:
            caches, context = format_size(needed - in_ram.fixed), self._least_context
            raise ModelError(
                f"The model needs {format_size(needed)} of memory ({format_size(in_ram.fixed)} loaded, and {caches} "
                f"for a context of {context} tokens), but has {format_size(self.ram)}."
            )
        capacity = self._capacity(in_ram, device, on_gpu)
        cache_tokens = capacity.blocks * BLOCK_TOKENS
        context = min(asked or model.context, cache_tokens)
        working = min(context, _WORKING_CONTEXT)
        stages = [self._describe(stage, reasons[stage.stage.name], on_gpu) for stage in self.size.stages]
        memories = self._memories(host, device, stages, capacity, working)
        gpu = self.gpu.name if self.gpu else None
        return Plan(
            gpu, stages, memories, capacity, context, working, capacity.sequences, cache_tokens, self._drafts(on_gpu)
        )

    def _place(self) -> dict[str, str | None]:
        """Stages fill the GPU in order. Each that stays on the CPU gets its reason."""
        reasons: dict[str, str | None] = {stage.stage.name: None for stage in self.size.stages}
        on_gpu: set[str] = set()
        for stage in self.size.stages if self.gpu else []:
            name = stage.stage.name
            reasons[name] = self._unsafe(stage) or self._too_large(stage, on_gpu | {name})
            if not reasons[name]:
                on_gpu.add(name)
        return reasons

    def _unsafe(self, stage: StageSize) -> str | None:
        assert self.gpu
        if stage.kind in self.banned:
            return self.banned[stage.kind]
        if self.settings.device == "AUTO" and any(map(self._gathers, self.size.stages)):
            cause = "it fuses only 4-bit experts in groups of 64 or more" if self.gpu.hw_matmul else "it has no XMX"
            return f"the GPU would decompress experts for every token, as {cause}"
        return None

    def _too_large(self, stage: StageSize, on_gpu: set[str]) -> str | None:
        assert self.gpu
        keys = math.ceil(self._least_context / BLOCK_TOKENS) * self.size.block_bytes(self._kv_size) // 2
        gathered = self._gathered_bytes * self._gathers(stage)
        if max(stage.largest, gathered, keys * bool(stage.attention_layers)) > self.gpu.max_buffer:
            return f"a tensor is over the GPU's limit of {format_size(self.gpu.max_buffer)} for one buffer"
        host, device = self._loads(on_gpu)
        # The default context is not squeezed to nothing for the sake of one more stage.
        needed = device.fixed + device.caches(self._wanted_context, 1)
        if needed > self.gpu.memory * _GPU_SHARE:
            return f"the GPU's {format_size(self.gpu.memory)} is full"
        # While a stage compiles, its weights are in host memory too.
        if self._least(host) + stage.dense + stage.experts + needed * self._shares_ram > self.ram:
            return f"the GPU would need more of the {format_size(self.ram)} of RAM than is left"
        return None

    def _loads(self, on_gpu: set[str]) -> tuple[_Load, _Load]:
        """Those of the CPU and of the GPU."""
        host, device = _Load(RUNTIME_BYTES + GPU_RUNTIME_BYTES * bool(on_gpu), self.size.tables), _Load()
        tokens = self._step_tokens(on_gpu)
        for stage in self.size.stages:
            block = stage.attention_layers * self.size.block_bytes(self._kv_size)
            if self.gpu and stage.stage.name in on_gpu:
                row = stage.delta_layers * self.size.row_bytes(self.gpu.float_size)
                device += _Load(stage.dense + stage.experts + self._scratch(stage, tokens), 0, block, row)
            else:
                host += _Load(stage.dense, stage.experts, block, stage.delta_layers * self.size.row_bytes(4))
        if self.size.mtp and self._drafts(on_gpu):
            host += _Load(self.size.mtp.dense, self.size.mtp.experts, self.size.block_bytes(self._kv_size))
        return host, device

    def _drafts(self, on_gpu: set[str]) -> bool:
        """The MTP head runs on the CPU, which would hold a GPU back."""
        return bool(self.size.mtp and self.settings.speculation and not on_gpu)

    def _capacity(self, in_ram: _Load, device: _Load, on_gpu: set[str]) -> Capacity:
        # Mapped weights keep their room if they can, as a model that must be read from disk is slow.
        free = self.ram - in_ram.fixed
        room = max(free - in_ram.mapped - self._vision_bytes, min(free / 4, _CROWDED_CACHE_BYTES)) * _CACHE_SHARE
        budgets = [(in_ram, min(room, self.settings.cache_limit or room))]
        tokens = self._step_tokens(on_gpu)
        sequences = min(self.settings.max_sequences, tokens)
        most_blocks, most_rows = math.inf, sys.maxsize
        if self.gpu and on_gpu:
            wanted = self.settings.cache_limit or max(_GPU_CACHE_BYTES, device.caches(self._wanted_context, 1))
            budgets.append((device, min(self.gpu.memory * _GPU_SHARE - device.fixed, wanted)))
            if device.block:
                most_blocks = self.gpu.max_buffer // (self.size.block_bytes(self._kv_size) // 2)
            if device.row:
                most_rows = max(1, self.gpu.max_buffer // self.size.row_bytes(self.gpu.float_size) - 1)

        least = self._least_context
        spares = [(load, max(0, int(budget) - load.caches(least, 1))) for load, budget in budgets]
        # Recurrent state may take half of what one client leaves.
        sequences = min([sequences, most_rows, *(1 + spare // 2 // load.row for load, spare in spares if load.row)])
        blocks_each = math.ceil((self.settings.context_length or self.size.model.context) / BLOCK_TOKENS)
        spares = [(load, spare - (sequences - 1) * load.row) for load, spare in spares]
        # On the CPU, saved states and blocks draw on the same bytes as they are needed. A GPU's are allocated whole.
        caching, on_device = self.settings.prefix_cache, bool(on_gpu)
        room_for = [spare // load.row // (2 if on_device else 1) for load, spare in spares if load.row]
        wanted_rows = _SAVED_ROWS if caching else _DRAFT_ROWS * self.settings.speculation
        saved = min(wanted_rows, most_rows - sequences, *room_for) if room_for else 0
        more = [(spare - saved * on_device * load.row) // load.block for load, spare in spares if load.block]
        wanted_blocks = (sequences + _SAVED_CONTEXTS * caching) * blocks_each
        blocks = int(min(most_blocks, wanted_blocks, *(math.ceil(least / BLOCK_TOKENS) + n for n in more)))
        whole = in_ram if self._shares_ram else in_ram + device
        budget = blocks * whole.block + (sequences + saved) * whole.row
        if not on_device:
            budget = min(budget, in_ram.caches(least, sequences) - in_ram.row + spares[0][1])
        return Capacity(tokens, sequences, blocks, sequences + saved + 1, whole.block, whole.row, budget)

    def _describe(self, stage: StageSize, reason: str | None, on_gpu: set[str]) -> StagePlan:
        name = stage.stage.name
        if name not in on_gpu:
            form = "mapped" if stage.experts else None
            return StagePlan(name, stage.kind, "CPU", form, stage.dense, stage.experts, 0, reason)
        form = ("gather" if self._gathers(stage) else "fused") if stage.experts else None
        scratch = self._scratch(stage, self._step_tokens(on_gpu))
        return StagePlan(name, stage.kind, "GPU", form, stage.dense + stage.experts, 0, scratch, None)

    def _memories(
        self, host: _Load, device: _Load, stages: list[StagePlan], capacity: Capacity, working: int
    ) -> list[MemoryPlan]:
        fullest = capacity.blocks * BLOCK_TOKENS, capacity.rows - 1
        on_device, device_caches = device.fixed + device.caches(*fullest), device.caches(*fullest)
        loaded = host.fixed + on_device * self._shares_ram
        ram = MemoryPlan(
            "RAM",
            self.ram,
            loaded,
            peak=loaded + max(stage.weights for stage in stages),
            mapped=host.mapped,
            caches=min(host.caches(*fullest) + device_caches * self._shares_ram, capacity.budget + capacity.row_bytes),
            vision=self._vision_bytes,
            total=loaded + host.mapped + host.caches(working, 1),
        )
        if not (self.gpu and on_device) or self._shares_ram:
            return [ram]
        return [ram, MemoryPlan("GPU", self.gpu.memory, on_device, on_device, 0, device_caches, 0, on_device)]

    def _step_tokens(self, on_gpu: set[str]) -> int:
        """The gather form's scratch grows with the tokens in a step, so that is what bounds it."""
        stages = sum(self._gathers(stage) and stage.stage.name in on_gpu for stage in self.size.stages)
        if not (self.gpu and stages):
            return self.settings.step_tokens
        room = min(_GATHER_SCRATCH_BYTES, self.gpu.memory // 8) // (_GATHER_BUFFERS * stages)
        return max(1, min(self.settings.step_tokens, min(room, self.gpu.max_buffer) // self._gathered_bytes))

    def _scratch(self, stage: StageSize, tokens: int) -> int:
        """Each compiled stage has buffers of its own, which its layers share."""
        assert self.gpu
        model = self.size.model
        if not stage.stage.layers:
            return min(tokens, self.settings.max_sequences) * model.vocabulary * (4 + self.gpu.float_size)
        widths = [model.hidden, model.intermediate, 2 * model.attention.heads * model.attention.size]
        widths += [model.delta_net.channels] if model.delta_net else []
        widths += [model.experts.top * model.hidden] if model.experts else []
        gathered = _GATHER_BUFFERS * self._gathered_bytes * self._gathers(stage)
        return tokens * (_ACTIVATION_BUFFERS * max(widths) * self.gpu.float_size + gathered)

    def _gathers(self, stage: StageSize) -> bool:
        return bool(self.gpu and stage.experts and not (self.gpu.hw_matmul and stage.fusable))

    def _least(self, load: _Load) -> int:
        return load.fixed + load.caches(self._least_context, 1)

    @property
    def _gathered_bytes(self) -> int:
        """One projection of one token's experts, decompressed."""
        model = self.size.model
        return (
            model.experts.top * model.experts.width * model.hidden * self.gpu.float_size
            if self.gpu and model.experts
            else 0
        )

    @property
    def _vision_bytes(self) -> int:
        return self.size.vision_bytes(self.settings.image_pixels)

    @property
    def _least_context(self) -> int:
        return self.settings.context_length or min(self.size.model.context, _SHORTEST_CONTEXT)

    @property
    def _wanted_context(self) -> int:
        return self.settings.context_length or min(self.size.model.context, _WORKING_CONTEXT)

    @property
    def _kv_size(self) -> int:
        return 4 if self.settings.exact else 2

    @property
    def _shares_ram(self) -> bool:
        return bool(self.gpu and self.gpu.shares_ram)
