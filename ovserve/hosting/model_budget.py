"""The memory budget of the loaded models. Each is granted its caches in full, so together they can't run out."""

import asyncio
import logging
import time
from collections.abc import Iterable

from msgspec.structs import replace

from ovserve.backends.backend import Needs
from ovserve.errors import UnavailableError, format_size
from ovserve.hosting.instance import Instance
from ovserve.hosting.limits import Limits
from ovserve.hosting.request_budget import RequestBudget
from ovserve.system.machine import available_memory

logger = logging.getLogger(__name__)
_RECHECK_SECONDS = 0.05
# The server's share is fixed, so that a model gets the same context at every start: its code, and room for requests.
_SERVER_BYTES = 96 << 20
_RESERVE_SHARE, _LEAST_RESERVE, _MOST_RESERVE = 8, 32 << 20, 512 << 20
_OOM_MARGIN_BYTES = 128 << 20


class ModelBudget:
    def __init__(self, limits: Limits, request_budget: RequestBudget | None = None) -> None:
        """With no `request_budget`, the workers have all the memory."""
        self._limits, self._request_budget = limits, request_budget
        self.server = 0  # what the server's own process holds, apart from requests
        self.instances: set[Instance] = set()
        self.shared = False  # more than one model is on offer

    @property
    def total(self) -> int:
        """For all the workers together."""
        whole = self.whole(self.server + sum(instance.worker.held for instance in self.instances))
        return max(0, whole - _SERVER_BYTES - self.reserve(whole)) if self._request_budget else whole

    def whole(self, held: int) -> int:
        """For the server and its workers, given what they hold now."""
        present = available_memory() + held
        return min(self._limits.memory_limit or present, present)

    @staticmethod
    def reserve(whole: int) -> int:
        """For requests. They also get whatever the models leave."""
        return min(max(whole // _RESERVE_SHARE, _LEAST_RESERVE), _MOST_RESERVE)

    def oom_margin(self, whole: int) -> int:
        """When it is the machine that is running out, something must be done before the kernel does it."""
        return 0 if whole == self._limits.memory_limit else _OOM_MARGIN_BYTES

    def _overrun(self, total: int) -> int:
        """What the server and its requests hold beyond their share."""
        share = self.whole(self.server + sum(instance.worker.held for instance in self.instances)) - total
        return max(0, self.server + self._request_budget.used - share) if self._request_budget else 0

    async def admit(self, newcomer: Instance, needs: Needs, replaced: list[Instance]) -> tuple[int, int]:
        """Makes room. Gives the RAM to plan for, and the most that the load may take."""
        deadline = time.monotonic() + self._limits.room_seconds
        while True:
            total = self.total
            leaving = [instance for instance in self.instances if instance.retired or instance in replaced]
            staying = self.instances - set(leaving)
            # Mapped weights may be larger than RAM; such a model gets all of it.
            least, room = min(needs.ram, total), total - sum(instance.needs.most_ram for instance in staying)
            share = self._with_caches_on_gpu(needs, staying)
            floor = min(max(needs.ram, needs.whole_context), total)
            if floor > room or not _fits_gpu(needs, staying):
                busy = [instance for instance in staying if not instance.idle]
                if floor <= total - sum(instance.needs.most_ram for instance in busy) and _fits_gpu(needs, busy):
                    self._evict([each for each in staying if floor > room or each.needs.gpu == needs.gpu], newcomer)
                if time.monotonic() > deadline:
                    size = format_size(max(floor, needs.on_gpu))
                    raise UnavailableError(f"{newcomer.version} needs {size} of memory, which busy models are using.")
            elif least + _occupied(leaving) <= room and _fits_gpu(share, self.instances):
                # Requests that wait for this very load may hold the memory, so they aren't waited for without end.
                if least + min(self._overrun(total), total - least) <= room or not staying:
                    break
                if time.monotonic() > deadline:
                    size = format_size(least)
                    raise UnavailableError(f"{newcomer.version} needs {size} of memory, which requests are using.")
                self._evict(staying, newcomer)
            elif (old := [each for each in replaced if each.ready]) and (
                least + _occupied(old) > room or not _fits_gpu(share, [*staying, *old])
            ):
                for instance in old:
                    logger.info("Two copies don't fit, so requests wait while %s drains.", instance.version)
                    instance.drained_for_swap = True
                    instance.retire()
            await asyncio.sleep(_RECHECK_SECONDS)
        granted = max(floor, least + (room - least) // 2) if self.shared else room
        newcomer.needs = Needs(least, granted, needs.gpu, share.on_gpu, needs.gpu_size)
        self.instances.add(newcomer)
        return granted, room

    def _with_caches_on_gpu(self, needs: Needs, staying: Iterable[Instance]) -> Needs:
        spare = max(0, needs.gpu_size - _taken(needs, staying) - needs.on_gpu)
        return replace(needs, on_gpu=needs.on_gpu + min(needs.more_on_gpu, spare // 2 if self.shared else spare))

    @staticmethod
    def settle(instance: Instance, needs: Needs) -> None:
        """Gives back what the loaded model can never use."""
        granted = instance.needs.most_ram
        instance.needs = replace(instance.needs, ram=min(needs.ram, granted), most_ram=min(needs.most_ram, granted))

    @staticmethod
    def _evict(instances: Iterable[Instance], newcomer: Instance) -> None:
        if idle := [instance for instance in instances if instance.idle]:
            oldest = min(idle, key=lambda instance: instance.last_used)
            logger.info("Unloading %s to make room for %s.", oldest.version, newcomer.version)
            oldest.retire()


def _occupied(leaving: Iterable[Instance]) -> int:
    """What is on its way out won't fill its caches, so only what it holds now stands in the way."""
    return sum(max(instance.needs.ram, instance.worker.held) for instance in leaving)


def _taken(needs: Needs, instances: Iterable[Instance]) -> int:
    return sum(instance.needs.on_gpu for instance in instances if needs.gpu and instance.needs.gpu == needs.gpu)


def _fits_gpu(needs: Needs, instances: Iterable[Instance]) -> bool:
    taken = _taken(needs, instances)
    return not taken or taken + needs.on_gpu <= needs.gpu_size
