"""Shares memory among the loaded models. Each is granted its caches in full, so together they can't run out."""

import asyncio
import logging
import time
from collections.abc import Iterable

from msgspec.structs import replace

from ovserve.backends.backend import Needs
from ovserve.errors import UnavailableError, format_size
from ovserve.hosting.budget import Budget
from ovserve.hosting.instance import Instance
from ovserve.hosting.limits import Limits
from ovserve.system.machine import available_memory

logger = logging.getLogger(__name__)
_RECHECK_SECONDS = 0.05
# The server's share is fixed, so that a model gets the same context at every start: its code, and room for requests.
_SERVER_BYTES = 96 << 20
_RESERVE_SHARE, _LEAST_RESERVE, _MOST_RESERVE = 8, 32 << 20, 512 << 20
_LAST_RESORT_BYTES = 128 << 20


class Ledger:
    def __init__(self, limits: Limits, budget: Budget | None = None) -> None:
        """With no `budget`, the workers have all the memory."""
        self._limits, self._budget = limits, budget
        self.server = 0  # what the server's own process holds, apart from requests
        self.tenants: set[Instance] = set()
        self.shared = False  # more than one model is on offer

    @property
    def total(self) -> int:
        """For all the workers together."""
        whole = self.whole(self.server + sum(tenant.worker.held for tenant in self.tenants))
        return max(0, whole - _SERVER_BYTES - self.reserve(whole)) if self._budget else whole

    def whole(self, held: int) -> int:
        """For the server and its workers, given what they hold now."""
        present = available_memory() + held
        return min(self._limits.memory_limit or present, present)

    @staticmethod
    def reserve(whole: int) -> int:
        """For requests. They also get whatever the models leave."""
        return min(max(whole // _RESERVE_SHARE, _LEAST_RESERVE), _MOST_RESERVE)

    def last_resort(self, whole: int) -> int:
        """When it is the machine that is running out, something must be done before the kernel does it."""
        return 0 if whole == self._limits.memory_limit else _LAST_RESORT_BYTES

    def _overdraft(self, total: int) -> int:
        """What the server and its requests hold beyond their share."""
        share = self.whole(self.server + sum(tenant.worker.held for tenant in self.tenants)) - total
        return max(0, self.server + self._budget.used - share) if self._budget else 0

    async def admit(self, instance: Instance, needs: Needs, replaced: list[Instance]) -> tuple[int, int]:
        """Makes room. Gives the RAM to plan for, and the most that the load may take."""
        deadline = time.monotonic() + self._limits.room_seconds
        while True:
            total = self.total
            leaving = [tenant for tenant in self.tenants if tenant.retired or tenant in replaced]
            staying = self.tenants - set(leaving)
            # Mapped weights may be larger than RAM; such a model gets all of it.
            least, room = min(needs.ram, total), total - sum(tenant.needs.most_ram for tenant in staying)
            share = self._with_caches_on_gpu(needs, staying)
            floor = min(max(needs.ram, needs.whole_context), total)
            if floor > room or not _fits_gpu(needs, staying):
                busy = [tenant for tenant in staying if not tenant.idle]
                if floor <= total - sum(tenant.needs.most_ram for tenant in busy) and _fits_gpu(needs, busy):
                    self._evict([t for t in staying if floor > room or t.needs.gpu == needs.gpu], instance)
                if time.monotonic() > deadline:
                    size = format_size(max(floor, needs.on_gpu))
                    raise UnavailableError(f"{instance.version} needs {size} of memory, which busy models are using.")
            elif least + _occupied(leaving) <= room and _fits_gpu(share, self.tenants):
                # Requests that wait for this very load may hold the memory, so they aren't waited for without end.
                if least + min(self._overdraft(total), total - least) <= room or not staying:
                    break
                if time.monotonic() > deadline:
                    size = format_size(least)
                    raise UnavailableError(f"{instance.version} needs {size} of memory, which requests are using.")
                self._evict(staying, instance)
            elif (old := [t for t in replaced if t.ready]) and (
                least + _occupied(old) > room or not _fits_gpu(share, [*staying, *old])
            ):
                for tenant in old:
                    logger.info("Two copies don't fit, so requests wait while %s drains.", tenant.version)
                    tenant.made_way = True
                    tenant.retire()
            await asyncio.sleep(_RECHECK_SECONDS)
        granted = max(floor, least + (room - least) // 2) if self.shared else room
        instance.needs = Needs(least, granted, needs.gpu, share.on_gpu, needs.gpu_size)
        self.tenants.add(instance)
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
    def _evict(tenants: Iterable[Instance], newcomer: Instance) -> None:
        if idle := [tenant for tenant in tenants if tenant.idle]:
            oldest = min(idle, key=lambda tenant: tenant.last_used)
            logger.info("Unloading %s to make room for %s.", oldest.version, newcomer.version)
            oldest.retire()


def _occupied(leaving: Iterable[Instance]) -> int:
    """What is on its way out won't fill its caches, so only what it holds now stands in the way."""
    return sum(max(tenant.needs.ram, tenant.worker.held) for tenant in leaving)


def _taken(needs: Needs, tenants: Iterable[Instance]) -> int:
    return sum(tenant.needs.on_gpu for tenant in tenants if needs.gpu and tenant.needs.gpu == needs.gpu)


def _fits_gpu(needs: Needs, tenants: Iterable[Instance]) -> bool:
    taken = _taken(needs, tenants)
    return not taken or taken + needs.on_gpu <= needs.gpu_size
