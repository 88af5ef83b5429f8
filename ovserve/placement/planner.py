"""Places the stages, and has the caches sized from the memory that is left. It is arithmetic alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from msgspec import structs

from ovserve.common.config import EngineConfig
from ovserve.errors import ModelError, format_size
from ovserve.graphs.batch import BLOCK_TOKENS, PARTITION_TOKENS, Capacity
from ovserve.placement.cache_sizes import SHORTEST_CONTEXT, WORKING_CONTEXT, Demand, Preallocated, on_demand
from ovserve.placement.devices.cpu import CpuDevice
from ovserve.placement.devices.device import Device
from ovserve.placement.devices.gpu import GpuDevice
from ovserve.placement.footprint import Footprint, keys_bytes
from ovserve.placement.gpus import Gpu
from ovserve.placement.plan import MemoryPlan, Plan, StagePlan
from ovserve.placement.sizes import ModelSize, StageSize

# The rest of what is free is left to activations and to other programs.
_CACHE_SHARE = 0.75
# What caches may take from the mapped weights, when RAM can't hold both.
_CROWDED_CACHE_BYTES = 2 << 30


@dataclass(frozen=True)
class _Placement:
    """What it costs to offload some stages to the accelerator."""

    offloaded: list[StageSize]
    demand: Demand
    host: Footprint
    device: Footprint
    mtp: bool
    loading: int  # more RAM, until it has loaded


@dataclass
class Planner:
    size: ModelSize
    config: EngineConfig
    ram: int
    host: CpuDevice
    accelerator: GpuDevice | None = None
    banned: Mapping[str, str] = field(default_factory=dict)  # kinds of stage that the accelerator failed, and how
    granted: int = 0  # its share of a card, if it has one. It bounds only the caches beyond the working context.

    @classmethod
    def here(cls, size: ModelSize, config: EngineConfig, ram: int, gpu: Gpu | None, granted: int = 0) -> "Planner":
        """For this machine's CPU."""
        host = CpuDevice.here(config.threads, exact=config.exact)
        return cls(size, config, ram, host, GpuDevice(config.exact, gpu) if gpu else None, granted=granted)

    def plan(self) -> Plan:
        reasons = self._reasons()
        placed = self._cost([s for s in self.size.stages if self.accelerator and s.stage.name not in reasons])
        in_ram, demand = placed.host + placed.device if self._shares_ram else placed.host, placed.demand
        if (needed := in_ram.fixed + demand.least(in_ram)) > self.ram:
            if self.config.context_ceiling and demand.least_context > SHORTEST_CONTEXT:
                plan = replace(self, config=replace(self.config, context_length=None)).plan()
                return structs.replace(plan, context_length=min(plan.context_length, demand.least_context))
            raise ModelError(
                f"The model needs {format_size(needed)} of memory ({format_size(in_ram.fixed)} loaded, and "
                f"{format_size(needed - in_ram.fixed)} for a context of {demand.least_context} tokens), but has "
                f"{format_size(self.ram)}."
            )
        capacity = self._capacity(placed, in_ram)
        context = demand.context_of(capacity)
        stages = [self._describe(stage, reasons.get(stage.stage.name), placed, capacity) for stage in self.size.stages]
        return Plan(
            gpu=self.accelerator.hardware.name if self.accelerator else None,
            stages=stages,
            memories=self._memories(placed, stages, capacity, min(context, WORKING_CONTEXT)),
            capacity=capacity,
            context_length=context,
            working_context=min(context, WORKING_CONTEXT),
            clients=capacity.sequences,
            cache_tokens=demand.cache_tokens(capacity),
            mtp=placed.mtp,
        )

    def _reasons(self) -> dict[str, str]:
        """Stages fill the accelerator in order. Each that stays on the host gets its reason."""
        if not (device := self.accelerator):
            return {}
        reasons, offloaded = dict[str, str](), list[StageSize]()
        for stage in self.size.stages:
            if reason := self._objection(device, stage) or self._too_large(device, self._cost([*offloaded, stage])):
                reasons[stage.stage.name] = reason
            else:
                offloaded.append(stage)
        # Each stage on a card spares RAM, so only the whole placement can be judged.
        if offloaded and not self._shares_ram and (reason := self._lacks_ram(device, self._cost(offloaded))):
            return reasons | {stage.stage.name: reason for stage in offloaded}
        return reasons

    def _objection(self, device: GpuDevice, stage: StageSize) -> str | None:
        if stage.kind in self.banned:
            return self.banned[stage.kind]
        return device.why_slow(self.size.stages) if self.config.device.startswith("AUTO") else None

    def _too_large(self, device: GpuDevice, placed: _Placement) -> str | None:
        """Whether the last of the offloaded stages is."""
        stage, demand, hardware = placed.offloaded[-1], placed.demand, device.hardware
        blocks = demand.blocks(demand.least_context)
        keys = [blocks[spec.window] * keys_bytes(spec, device) for spec in stage.attentions]
        if max([device.largest_buffer(stage), *keys]) > hardware.max_buffer:
            return f"a tensor is over the {device.kind}'s limit of {format_size(hardware.max_buffer)} for one buffer"
        # The default context, and a few clients, are not given up for the sake of one more stage.
        if placed.device.fixed + demand.working(placed.device) > device.usable_memory:
            return f"the {device.kind}'s {format_size(hardware.memory)} is full"
        return self._lacks_ram(device, placed) if self._shares_ram else None

    def _lacks_ram(self, device: GpuDevice, placed: _Placement) -> str | None:
        needed = placed.host.fixed + placed.demand.least(placed.host) + placed.loading
        if needed + (placed.device.fixed + placed.demand.working(placed.device)) * self._shares_ram > self.ram:
            return f"the {device.kind} would need more of the {format_size(self.ram)} of RAM than is left"
        return None

    def _cost(self, offloaded: list[StageSize]) -> _Placement:
        host, device, size = self.host, self.accelerator if offloaded else None, self.size
        tokens = (device or host).step_tokens(offloaded, self.config.step_tokens)
        runtimes = host.runtime_bytes + (device.runtime_bytes if device else 0)
        # The MTP head runs on the host, which would hold back a device that can't run it too.
        mtp = size.mtp if self.config.speculation and (device or host).runs_mtp else None
        on_host, on_device, largest = Footprint(runtimes, size.tables), Footprint(), 0
        for stage in size.stages:
            if device and stage in offloaded:
                attention = device.partition_bytes(stage) * device.tokens_at_longest * BLOCK_TOKENS // PARTITION_TOKENS
                scratch = device.scratch(stage, tokens, self.config.max_sequences)
                on_device += Footprint.of(stage, device, scratch, attention)
            else:
                on_host += Footprint.of(stage, host)
            largest = max(largest, self._device_of(stage, offloaded).weights(stage)[0])
        on_host += Footprint.of(mtp, host) if mtp else Footprint()
        # A stage is held twice while it is built or checked, and an accelerator's canaries have a process of their own.
        loading = largest + runtimes * bool(device)
        return _Placement(offloaded, Demand(size, self.config, tokens), on_host, on_device, bool(mtp), loading)

    def _capacity(self, placed: _Placement, in_ram: Footprint) -> Capacity:
        # Mapped weights keep their room if they can, as a model that must be read from disk is slow.
        free = self.ram - in_ram.fixed
        set_aside = self.size.vision_bytes(self.config.image_pixels) + self.size.grammar_bytes
        room = max(free - in_ram.mapped - set_aside, min(free / 4, _CROWDED_CACHE_BYTES)) * _CACHE_SHARE
        if self.accelerator and placed.offloaded:
            caches = Preallocated(placed.demand, self.accelerator, placed.offloaded, in_ram, placed.device)
            return caches.capacity(int(min(room, free - placed.loading)), self.granted)
        return on_demand(placed.demand, in_ram, int(min(room, self.config.cache_limit or room)))

    def _describe(self, stage: StageSize, reason: str | None, placed: _Placement, capacity: Capacity) -> StagePlan:
        device = self._device_of(stage, placed.offloaded)
        scratch = device.scratch(stage, capacity.step_tokens, self.config.max_sequences)
        scratch += capacity.partitions * device.partition_bytes(stage)
        form, (held, mapped) = device.expert_form(stage), device.weights(stage)
        return StagePlan(
            stage.stage.name, stage.kind, device.kind, device is not self.host, form, held, mapped, scratch, reason
        )

    def _memories(
        self, placed: _Placement, stages: list[StagePlan], capacity: Capacity, working: int
    ) -> list[MemoryPlan]:
        host, demand = placed.host, placed.demand
        fullest = {window: pool.count for window, pool in capacity.blocks.items()}, capacity.slots.count - 1
        device_caches = placed.device.caches(*fullest)
        on_device = device_caches + sum(stage.weights + stage.scratch for stage in stages if stage.offloaded)
        loaded = host.fixed + on_device * self._shares_ram
        ram = MemoryPlan(
            "RAM",
            self.ram,
            loaded,
            peak=loaded + placed.loading,
            mapped=host.mapped,
            caches=min(host.caches(*fullest) + device_caches * self._shares_ram, capacity.budget + capacity.slots.each),
            vision=self.size.vision_bytes(self.config.image_pixels),
            grammars=self.size.grammar_bytes,
            total=loaded + host.mapped + host.caches(demand.blocks(working), 1),
            least=loaded + demand.least(host),
        )
        if not (self.accelerator and on_device) or self._shares_ram:
            return [ram]
        name, size = self.accelerator.kind, self.accelerator.hardware.memory
        return [ram, MemoryPlan(name, size, on_device, on_device, 0, device_caches, 0, 0, on_device, on_device)]

    def _device_of(self, stage: StageSize, offloaded: list[StageSize]) -> Device:
        return self.accelerator if self.accelerator and stage in offloaded else self.host

    @property
    def _shares_ram(self) -> bool:
        return bool(self.accelerator and self.accelerator.hardware.shares_ram)
