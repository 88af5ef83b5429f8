import asyncio
import time
from types import SimpleNamespace

import pytest

from ovserve.backends.backend import Needs
from ovserve.errors import UnavailableError
from ovserve.hosting.limits import Limits
from ovserve.hosting.model_budget import ModelBudget
from tests.support.classic import factor, write_scaler
from tests.support.server import eventually, served


def test_idle_models_make_room_and_busy_ones_never_do(tmp_path, toy):
    (tmp_path / "llm").symlink_to(toy.folder.parent)
    write_scaler(tmp_path / "a", 2)
    with served(
        "--repo", tmp_path, "--memory-limit", "450MiB", "--context-length", 8192, "--idle-timeout", 3
    ) as server:
        assert factor(server, "a") == 2
        stream = server.endless("llm", 1500, stream_options={"include_usage": True})
        assert server.states() == {"a@1": "UNAVAILABLE", "llm@1": "READY"}
        assert factor(server, "a") == 2  # it waits for the stream to end
        assert list(stream)[-1].usage.completion_tokens == 1500
        assert "Unloading llm@1 to make room for a@1" in server.log

        eventually(lambda: not server.workers())
        assert "Unloading a@1, which is idle" in server.log
        assert server.fetch("/v2/models/a/ready")[0] == server.fetch("/health")[0] == 200


class FakeInstance:
    worker, ready, retired, drained_for_swap, version = SimpleNamespace(held=0), True, False, False, "m@1"

    def __init__(self, model_budget, *, idle=False):
        self.model_budget, self.idle, self.last_used = model_budget, idle, time.monotonic()

    def retire(self):
        self.retired = True
        self.model_budget.instances.remove(self)


def admit(model_budget, needs, **options):
    instance = FakeInstance(model_budget, **options)
    granted, _ = asyncio.run(model_budget.admit(instance, needs, []))
    return instance, granted


def test_grants_never_add_up_to_more_than_the_limit():
    model_budget = ModelBudget(Limits(memory_limit=1000, room_seconds=0))
    model_budget.shared = True
    assert [admit(model_budget, Needs(200, 10**6))[1] for _ in range(2)] == [600, 300]
    with pytest.raises(UnavailableError, match="busy models"):
        admit(model_budget, Needs(200, 200))


def test_nothing_is_unloaded_in_vain():
    model_budget = ModelBudget(Limits(memory_limit=1000, room_seconds=0))
    idle, _ = admit(model_budget, Needs(100, 100), idle=True)
    model_budget.settle(idle, Needs(100, 100))
    admit(model_budget, Needs(800, 800))
    with pytest.raises(UnavailableError, match="busy models"):
        admit(model_budget, Needs(300, 300))
    assert not idle.retired


def test_a_gpus_own_memory_is_shared_too_and_the_least_recently_used_leaves():
    model_budget = ModelBudget(Limits(memory_limit=10**6))
    model_budget.shared = True
    on_cpu, first, second = (
        admit(model_budget, Needs(1, 1, gpu, 4, 10), idle=True)[0] for gpu in (None, "GPU.0", "GPU.0")
    )
    admit(model_budget, Needs(1, 1, "GPU.0", 4, 10))
    assert (on_cpu.retired, first.retired, second.retired) == (False, True, False)


@pytest.mark.parametrize(("shared", "grants"), [(False, [130]), (True, [90, 45])])
def test_caches_on_a_card_leave_room_for_the_other_models(shared, grants):
    model_budget = ModelBudget(Limits(memory_limit=10**6))
    model_budget.shared = shared
    assert [admit(model_budget, Needs(1, 1, "GPU.0", 30, 150, 100))[0].needs.on_gpu for _ in grants] == grants
