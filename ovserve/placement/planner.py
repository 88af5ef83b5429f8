"""Places the stages, and sizes the caches from the memory that is left. It is arithmetic alone."""

import math
import operator
import sys
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace

from msgspec import structs

from ovserve.common.config import EngineConfig
from ovserve.engine.space import blocks_for
from ovserve.errors import ModelError, format_size
from ovserve.graphs.batch import BLOCK_TOKENS, PARTITION_TOKENS, Capacity
from ovserve.placement.gpus import Gpu
from ovserve.placement.plan import MemoryPlan, Plan, StagePlan
from ovserve.placement.sizes import ModelSize, StageSize

# Python, Numba and OpenVINO; and what a GPU's plugin and driver add.
RUNTIME_BYTES = 200 << 20
GPU_RUNTIME_BYTES = 400 << 20
# The rest of a GPU is left to the display and to fragmentation.
_GPU_SHARE = 0.95
# The rest of what is free is left to activations and to other programs.
_CACHE_SHARE = 0.75
# A GPU's caches are allocated whole, so beyond one client's context they get no more than this.
_GPU_CACHE_BYTES = 2 << 30
# Past the working context, this many rows of state come before more context: for a few clients and their prefixes.
_FEW_ROWS = 6
# Attention's scratch has room for this many tokens of a step at the longest context. With XMX only decoding takes it.
_TOKENS_AT_LONGEST, _SEQUENCES_AT_LONGEST = 32, 8
# What caches may take from the mapped weights, when RAM can't hold both.
_CROWDED_CACHE_BYTES = 2 << 30
_GATHER_SCRATCH_BYTES = 3 << 30
# How many of its largest activations, and of gathered projections, a compiled stage holds at once.
_ACTIVATION_BUFFERS = 6
_GATHER_BUFFERS = 3
_SHORTEST_CONTEXT = 512
WORKING_CONTEXT = 32_768
# The most that the prefix cache may add to what the clients need: saved states, and whole contexts.
_SAVED_ROWS, _SAVED_CONTEXTS = 128, 8
_DRAFT_ROWS = 16
_MANY = sys.maxsize


@dataclass
class _Load:
    """What some stages ask of one memory."""

    fixed: int = 0
    mapped: int = 0
    block: int = 0  # for each block of KV, over all their layers
    row: int = 0
    attention: int = 0  # the scratch that each block brings with it

    def __add__(self, other: "_Load") -> "_Load":
        return _Load(*map(operator.add, astuple(self), astuple(other)))

    def for_contexts(self, tokens: int, sequences: int) -> int:
        return self.caches(tokens, sequences) + blocks_for(tokens) * self.attention

    def caches(self, tokens: int, sequences: int) -> int:
        """There is one more row than sequences: the zeros that they start from."""
        return blocks_for(tokens) * self.block + (sequences + 1) * self.row


@dataclass
class Planner:
    size: ModelSize
    settings: EngineConfig
    ram: int
    gpu: Gpu | None = None
    banned: Mapping[str, str] = field(default_factory=dict)  # kinds of stage that the GPU failed, and how
    granted: int = 0  # its share of a card, if it has one. It bounds only the caches beyond the working context.
    maps_experts: bool = True  # on the CPU. Without our kernels, OpenVINO copies them.

    def plan(self) -> Plan:
        reasons = self._place()
        on_gpu = {name for name, reason in reasons.items() if self.gpu and not reason}
        host, device = self._loads(on_gpu)
        in_ram = host + device if self._shares_ram else host
        if (needed := self._least(in_ram)) > self.ram:
            if self.settings.context_ceiling and self._least_context > _SHORTEST_CONTEXT:
                plan = replace(self, settings=replace(self.settings, context_length=None)).plan()
                return structs.replace(plan, context_length=min(plan.context_length, self._least_context))
            caches, context = format_size(needed - in_ram.fixed), self._least_context
            raise ModelError(
                f"The model needs {format_size(needed)} of memory ({format_size(in_ram.fixed)} loaded, and {caches} "
                f"for a context of {context} tokens), but has {format_size(self.ram)}."
            )
        capacity = self._capacity(in_ram, device, on_gpu)
        cache_tokens = capacity.blocks * BLOCK_TOKENS
        context = min(self._longest_context, cache_tokens)
        working = min(context, WORKING_CONTEXT)
        stages = [self._describe(stage, reasons[stage.stage.name], on_gpu, capacity) for stage in self.size.stages]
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
        # Each stage on a card spares RAM, so only the whole placement can be judged.
        if on_gpu and not self._shares_ram and (reason := self._lacks_ram(on_gpu)):
            return reasons | dict.fromkeys(on_gpu, reason)
        return reasons

    def _unsafe(self, stage: StageSize) -> str | None:
        assert self.gpu
        if stage.kind in self.banned:
            return self.banned[stage.kind]
        if self.settings.device.startswith("AUTO") and any(map(self._gathers, self.size.stages)):
            cause = "it fuses only 4-bit experts in groups of 64 or more" if self.gpu.hw_matmul else "it has no XMX"
            return f"the GPU would decompress experts for every token, as {cause}"
        return None

    def _too_large(self, stage: StageSize, on_gpu: set[str]) -> str | None:
        assert self.gpu
        keys = blocks_for(self._least_context) * self.size.block_bytes(self._kv_size) // 2
        gathered = self._gathered_bytes * self._gathers(stage)
        if max(stage.largest, gathered, keys * bool(stage.attention_layers)) > self.gpu.max_buffer:
            return f"a tensor is over the GPU's limit of {format_size(self.gpu.max_buffer)} for one buffer"
        device = self._loads(on_gpu)[1]
        # The default context, and a few clients, are not given up for the sake of one more stage.
        if device.fixed + self._working_caches(device) > self.gpu.memory * _GPU_SHARE:
            return f"the GPU's {format_size(self.gpu.memory)} is full"
        return self._lacks_ram(on_gpu) if self._shares_ram else None

    def _lacks_ram(self, on_gpu: set[str]) -> str | None:
        host, device = self._loads(on_gpu)
        needed = device.fixed + self._working_caches(device)
        if self._least(host) + self._while_loading(on_gpu) + needed * self._shares_ram > self.ram:
            return f"the GPU would need more of the {format_size(self.ram)} of RAM than is left"
        return None

    def _loads(self, on_gpu: set[str]) -> tuple[_Load, _Load]:
        """Those of the CPU and of the GPU."""
        host, device = _Load(RUNTIME_BYTES + GPU_RUNTIME_BYTES * bool(on_gpu), self.size.tables), _Load()
        tokens = self._step_tokens(on_gpu)
        for stage in self.size.stages:
            block = stage.attention_layers * self.size.block_bytes(self._kv_size)
            if self.gpu and stage.stage.name in on_gpu:
                row = stage.delta_layers * self.size.row_bytes(self._float_size)
                attention = self._partition_bytes(stage) * self._tokens_at_longest * BLOCK_TOKENS // PARTITION_TOKENS
                device += _Load(stage.dense + stage.experts + self._scratch(stage, tokens), 0, block, row, attention)
            else:
                host += _Load(*self._held_and_mapped(stage), block, stage.delta_layers * self.size.row_bytes(4))
        if self.size.mtp and self._drafts(on_gpu):
            host += _Load(self.size.mtp.dense, self.size.mtp.experts, self.size.block_bytes(self._kv_size))
        return host, device

    def _held_and_mapped(self, stage: StageSize) -> tuple[int, int]:
        return (stage.dense, stage.experts) if self.maps_experts else (stage.dense + stage.experts, 0)

    def _while_loading(self, on_gpu: set[str]) -> int:
        """A stage is held twice while it is built or checked, and a GPU's canaries have a process of their own."""
        largest = max(
            stage.dense + stage.experts * (stage.stage.name in on_gpu or not self.maps_experts)
            for stage in self.size.stages
        )
        return largest + (RUNTIME_BYTES + GPU_RUNTIME_BYTES) * bool(on_gpu)

    def _drafts(self, on_gpu: set[str]) -> bool:
        """The MTP head runs on the CPU, which would hold a GPU back."""
        return bool(self.size.mtp and self.settings.speculation and not on_gpu)

    def _capacity(self, in_ram: _Load, device: _Load, on_gpu: set[str]) -> Capacity:
        # Mapped weights keep their room if they can, as a model that must be read from disk is slow.
        free = self.ram - in_ram.fixed
        set_aside = self._vision_bytes + self.size.grammar_bytes
        room = max(free - in_ram.mapped - set_aside, min(free / 4, _CROWDED_CACHE_BYTES)) * _CACHE_SHARE
        tokens = self._step_tokens(on_gpu)
        if on_gpu:
            return self._gpu_capacity(in_ram, device, int(min(room, free - self._while_loading(on_gpu))), tokens)
        return self._cpu_capacity(in_ram, int(min(room, self.settings.cache_limit or room)), tokens)

    def _cpu_capacity(self, load: _Load, room: int, tokens: int) -> Capacity:
        """Blocks and rows draw on the same bytes as they are needed, so one client's context may take them all."""
        least, sequences = min(self._least_context, _SHORTEST_CONTEXT), min(self.settings.max_sequences, tokens)
        spare, saved = max(room, load.caches(self._least_context, 1)) - load.caches(least, 1), 0
        if load.row:
            sequences = min(sequences, 1 + spare // 2 // load.row)
            saved = min(self._wanted_saved_rows, spare // load.row - sequences + 1)
        blocks = min(self._wanted_blocks(sequences), blocks_for(least) + spare // load.block if load.block else _MANY)
        budget = min(blocks * load.block + (sequences + saved) * load.row, load.caches(least, 0) + spare)
        return Capacity(tokens, sequences, blocks, sequences + saved + 1, load.block, load.row, budget)

    def _gpu_capacity(self, in_ram: _Load, device: _Load, room: int, tokens: int) -> Capacity:
        """Caches are allocated whole. The working context comes first, then rows of state, then more context."""
        assert self.gpu
        gpu, limit = self.gpu, self.settings.cache_limit
        # A card's memory has no other use, but an integrated GPU's is the system's.
        context = self._wanted_context if gpu.shares_ram else self._longest_context
        wanted = _MANY if limit else device.for_contexts(context, 1) + _GPU_CACHE_BYTES
        wanted = min(wanted, max((self.granted or _MANY) - device.fixed, self._working_caches(device)))
        whole = in_ram if gpu.shares_ram else in_ram + device
        budgets = [(in_ram, room), (device, min(int(gpu.memory * _GPU_SHARE) - device.fixed, wanted))]
        budgets += [(replace(whole, attention=0), limit)] if limit else []
        buffer_blocks = gpu.max_buffer // (self.size.block_bytes(self._kv_size) // 2) if device.block else _MANY
        buffer_rows = gpu.max_buffer // self.size.row_bytes(self._float_size) - 1 if device.row else _MANY

        def blocks_beside(rows: int) -> int:
            fitting = [(size - m.caches(0, rows)) // (m.block + m.attention) for m, size in budgets if m.block]
            return max(blocks_for(self._least_context), min([buffer_blocks, *fitting]))

        def rows_beside(context: int) -> int:
            return min((size - m.for_contexts(context, 0)) // m.row for m, size in budgets if m.row)

        sequences, saved = min(self.settings.max_sequences, tokens), 0
        if whole.row:
            reserved = min(self._wanted_context, blocks_beside(1) * BLOCK_TOKENS)
            spare, half = rows_beside(reserved), rows_beside(min(reserved, WORKING_CONTEXT)) // 2
            share = min(spare, max(_FEW_ROWS, half if limit else min(half, _GPU_CACHE_BYTES // whole.row)))
            rows = max(1, min(share, buffer_rows, sequences + self._wanted_saved_rows))
            sequences = min(sequences, rows - min(rows // 3, self._wanted_saved_rows))
            saved = rows - sequences
        blocks = min(self._wanted_blocks(sequences), blocks_beside(sequences + saved))
        budget = blocks * whole.block + (sequences + saved) * whole.row
        capacity = Capacity(tokens, sequences, blocks, sequences + saved + 1, whole.block, whole.row, budget)
        return self._with_scratch(capacity) if device.attention else capacity

    def _with_scratch(self, capacity: Capacity) -> Capacity:
        assert self.gpu
        cache_tokens, partitioned = capacity.blocks * BLOCK_TOKENS, self._prefill_partitioned
        each = math.ceil(min(self._longest_context, cache_tokens) / PARTITION_TOKENS)
        partitions = min(
            max(each, self._tokens_at_longest * cache_tokens // PARTITION_TOKENS),
            (capacity.step_tokens if partitioned else capacity.sequences) * each,
            self.gpu.max_buffer // max(map(self._partition_bytes, self.size.stages)),
        )
        return replace(capacity, partitions=partitions, prefill_partitioned=partitioned)

    def _working_caches(self, device: _Load) -> int:
        rows = min(_FEW_ROWS, self.settings.max_sequences + self._wanted_saved_rows)
        return device.for_contexts(self._wanted_context, rows)

    def _wanted_blocks(self, sequences: int) -> int:
        return (sequences + _SAVED_CONTEXTS * self.settings.prefix_cache) * blocks_for(self._longest_context)

    def _describe(self, stage: StageSize, reason: str | None, on_gpu: set[str], capacity: Capacity) -> StagePlan:
        name = stage.stage.name
        if name not in on_gpu:
            form = ("mapped" if self.maps_experts else "copied") if stage.experts else None
            return StagePlan(name, stage.kind, "CPU", form, *self._held_and_mapped(stage), 0, reason)
        form = ("gather" if self._gathers(stage) else "fused") if stage.experts else None
        scratch = self._scratch(stage, capacity.step_tokens) + capacity.partitions * self._partition_bytes(stage)
        return StagePlan(name, stage.kind, "GPU", form, stage.dense + stage.experts, 0, scratch, None)

    def _memories(
        self, host: _Load, device: _Load, stages: list[StagePlan], capacity: Capacity, working: int
    ) -> list[MemoryPlan]:
        fullest = capacity.blocks * BLOCK_TOKENS, capacity.rows - 1
        device_caches = device.caches(*fullest)
        on_device = device_caches + sum(stage.weights + stage.scratch for stage in stages if stage.device == "GPU")
        loaded = host.fixed + on_device * self._shares_ram
        ram = MemoryPlan(
            "RAM",
            self.ram,
            loaded,
            peak=loaded + self._while_loading({stage.name for stage in stages if stage.device == "GPU"}),
            mapped=host.mapped,
            caches=min(host.caches(*fullest) + device_caches * self._shares_ram, capacity.budget + capacity.row_bytes),
            vision=self._vision_bytes,
            grammars=self.size.grammar_bytes,
            total=loaded + host.mapped + host.caches(working, 1),
            least=loaded + host.for_contexts(self._least_context, 1),
        )
        if not (self.gpu and on_device) or self._shares_ram:
            return [ram]
        return [
            ram,
            MemoryPlan("GPU", self.gpu.memory, on_device, on_device, 0, device_caches, 0, 0, on_device, on_device),
        ]

    def _step_tokens(self, on_gpu: set[str]) -> int:
        """The gather form's scratch grows with the tokens in a step, so that is what bounds it."""
        stages = sum(self._gathers(stage) and stage.stage.name in on_gpu for stage in self.size.stages)
        if not (self.gpu and stages):
            return self.settings.step_tokens or 256
        room = min(_GATHER_SCRATCH_BYTES, self.gpu.memory // 8) // (_GATHER_BUFFERS * stages)
        return max(1, min(self.settings.step_tokens or 256, min(room, self.gpu.max_buffer) // self._gathered_bytes))

    def _scratch(self, stage: StageSize, tokens: int) -> int:
        """Each compiled stage has buffers of its own, which its layers share."""
        model = self.size.model
        if not stage.stage.layers:
            return min(tokens, self.settings.max_sequences) * model.vocabulary * (4 + self._float_size)
        widths = [model.hidden, model.intermediate, 2 * model.attention.heads * model.attention.size]
        widths += [model.delta_net.channels] if model.delta_net else []
        widths += [model.experts.top * model.hidden] if model.experts else []
        gathered = _GATHER_BUFFERS * self._gathered_bytes * self._gathers(stage)
        return tokens * (_ACTIVATION_BUFFERS * max(widths) * self._float_size + gathered)

    def _partition_bytes(self, stage: StageSize) -> int:
        """For one token in one partition: each head's output, largest logit and sum, in float32."""
        shape = self.size.model.attention
        return shape.heads * (shape.size + 2) * 4 * bool(stage.attention_layers)

    def _gathers(self, stage: StageSize) -> bool:
        return bool(self.gpu and stage.experts and not (self.gpu.hw_matmul and stage.fusable))

    def _least(self, load: _Load) -> int:
        return load.fixed + load.for_contexts(self._least_context, 1)

    @property
    def _gathered_bytes(self) -> int:
        """One projection of one token's experts, decompressed."""
        model = self.size.model
        return model.experts.top * model.experts.width * model.hidden * self._float_size if model.experts else 0

    @property
    def _prefill_partitioned(self) -> bool:
        """The kernels that read a prompt's cache whole need XMX, and float16."""
        return bool(self.gpu and (self.settings.exact or not self.gpu.hw_matmul))

    @property
    def _tokens_at_longest(self) -> int:
        return _TOKENS_AT_LONGEST if self._prefill_partitioned else _SEQUENCES_AT_LONGEST

    @property
    def _float_size(self) -> int:
        """On the GPU."""
        return self.gpu.float_size if self.gpu and not self.settings.exact else 4

    @property
    def _vision_bytes(self) -> int:
        return self.size.vision_bytes(self.settings.image_pixels)

    @property
    def _asked_context(self) -> int | None:
        return self.settings.context_within(self.size.model.context)

    @property
    def _least_context(self) -> int:
        return self._asked_context or min(self.size.model.context, _SHORTEST_CONTEXT)

    @property
    def _wanted_saved_rows(self) -> int:
        return _SAVED_ROWS if self.settings.prefix_cache else _DRAFT_ROWS * self.settings.speculation

    @property
    def _longest_context(self) -> int:
        return self._asked_context or self.size.model.context

    @property
    def _wanted_context(self) -> int:
        return self._asked_context or min(self.size.model.context, WORKING_CONTEXT)

    @property
    def _kv_size(self) -> int:
        return 4 if self.settings.exact else 2

    @property
    def _shares_ram(self) -> bool:
        return bool(self.gpu and self.gpu.shares_ram)
