"""Keeps the server and its workers, together, within the memory limit."""

import asyncio
import gc
import logging
import math
import time
from collections import deque

from ovserve.chat import images
from ovserve.errors import format_size
from ovserve.hosting.instance import Instance
from ovserve.hosting.model_budget import ModelBudget
from ovserve.hosting.request_budget import RequestBudget
from ovserve.system import posix
from ovserve.system.resources import own_memory

logger = logging.getLogger(__name__)
_CHECK_SECONDS, _SIZES_KEPT = 0.1, 600
_TRIM_BYTES = 16 << 20
_COLLECT_SECONDS, _SETTLING_SECONDS = 1, 2.5


class MemoryMonitor:
    """Requests get what the models and the server itself leave."""

    def __init__(self, model_budget: ModelBudget, request_budget: RequestBudget) -> None:
        self._model_budget, self._request_budget = model_budget, request_budget
        self._sizes = deque[int](maxlen=_SIZES_KEPT)  # so that a passing peak makes no request seem impossible
        self._unclaimed = 0  # by workers
        self._ended: set[Instance] = set()

    async def run(self) -> None:
        released, size, collected_at, churned_at = 0, own_memory(), 0.0, -math.inf
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            now = time.monotonic()
            if self._request_budget.short and images.kept_bytes():
                images.forget_kept()
                churned_at = now
            if self._request_budget.released - released > _TRIM_BYTES or own_memory() > size + _TRIM_BYTES:
                released, churned_at = self._request_budget.released, now
            if now - churned_at < _SETTLING_SECONDS:
                if now - collected_at > _COLLECT_SECONDS:
                    gc.collect()  # an error's traceback can keep a whole request in a cycle
                    collected_at = now
                await asyncio.to_thread(posix.trim_heap)
                size = own_memory()
            self.check()

    def uncounted(self) -> tuple[int, int]:
        """What this process holds now that no request accounts for, and what is left of the budget beside that."""
        size = self._apart_from_requests(own_memory())
        return size, self._unclaimed - size - self._request_budget.used

    def _apart_from_requests(self, own: int) -> int:
        """Tokenizers and caches stay when requests have gone. Estimates of requests err high, hence the floor."""
        return max(min(own, min(self._sizes, default=own) + images.kept_bytes()), own - self._request_budget.used)

    def check(self) -> None:
        model_budget, used, own = self._model_budget, self._request_budget.used, own_memory()
        held = {instance: instance.worker.held for instance in model_budget.instances}
        model_budget.server = self._apart_from_requests(own)
        self._sizes.append(model_budget.server - images.kept_bytes())
        whole = model_budget.whole(own + sum(held.values()))
        left, floor = whole - model_budget.server, model_budget.reserve(whole) // 2
        taken = {instance: max(instance.needs.most_ram, size - used) for instance, size in held.items()}
        settled = sum(
            each.needs.ram if each.loaded_at is None else size for each, size in taken.items() if not each.retired
        )
        self._unclaimed = whole - sum(taken.values())
        self._request_budget.overdrawn = left - sum(taken.values()) < min(floor, used)
        self._request_budget.resize(
            max(floor, left - sum(taken.values())), max(floor, whole - min(self._sizes) - settled)
        )
        self._ended &= held.keys()
        if own + sum(held.values()) > whole - model_budget.oom_margin(whole) and not self._ended:
            self._kill_largest_overrun(held, used)

    def _kill_largest_overrun(self, held: dict[Instance, int], used: int) -> None:
        """No estimate covers everything, such as a graph whose tensors grow with a value in its input."""
        over = {each: size - each.needs.most_ram for each, size in held.items() if each.loaded_at is not None}
        if over and over[worst := max(over, key=over.__getitem__)] > used // 2:
            sizes = format_size(held[worst]), format_size(worst.needs.most_ram)
            logger.error("Memory has run out, and %s holds %s where it was granted %s.", worst.version, *sizes)
            self._ended.add(worst)
            worst.worker.close()
