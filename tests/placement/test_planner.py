import json
from dataclasses import replace

import pytest

from ovserve.common.config import EngineConfig
from ovserve.converters.source import FolderSource
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import ModelError
from ovserve.placement.gpus import Gpu, find_gpu, profile_names, read_profile
from ovserve.placement.planner import Planner
from ovserve.placement.sizes import measure_source, measure_stored
from tests.support.hub import run_cli
from tests.support.shapes import CODER, DENSE_8B, QWEN_4B, QWEN_27B, QWEN_35B

GIB = 1 << 30


@pytest.fixture
def planned(tmp_path):
    def plan(config, profile=None, ram=96 * GIB, precision=None, gpu_changes=None, granted=0, **settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        gpu = profile and replace(read_profile(profile, ram), **gpu_changes or {})
        size = measure_source(FolderSource(tmp_path), precision)
        return Planner.here(size, EngineConfig(**settings), ram, gpu, granted).plan()

    return plan


def devices(plan):
    return [stage.device for stage in plan.stages]


def test_a_card_may_hold_what_ram_could_not(planned):
    assert set(devices(planned(QWEN_4B, "arc-b580", 5 * GIB, context_length=131_072))) == {"GPU"}


def test_a_long_context_that_was_asked_for_leaves_the_clients_their_places(planned):
    free = planned(QWEN_4B, ram=8 * GIB)
    assert planned(QWEN_4B, ram=8 * GIB, context_length=free.context_length).clients == free.clients > 16


def test_experts_that_openvino_copies_are_counted(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_35B))
    planner = Planner.here(measure_source(FolderSource(tmp_path), None), EngineConfig(), 12 * GIB, None)
    assert planner.plan().memories[0].mapped > 16 * GIB
    with pytest.raises(ModelError, match="needs"):
        replace(planner, host=replace(planner.host, isa=None)).plan()


@pytest.mark.parametrize("profile", profile_names())
@pytest.mark.parametrize("config", [CODER, DENSE_8B, QWEN_4B, QWEN_35B], ids=["moe", "dense", "4B", "35B"])
@pytest.mark.parametrize("device", ["AUTO", "GPU"])
@pytest.mark.parametrize("ram", [4 * GIB + (1 << 29), 16 * GIB, 96 * GIB])
def test_every_plan_fits_and_experts_never_expand(planned, profile, config, device, ram):
    plan, gpu = planned(config, profile, ram, device=device), read_profile(profile, ram)
    for memory in plan.memories:
        assert memory.loaded <= memory.available
    assert plan.memories[0].peak <= ram or not plan.uses_gpu
    assert sum(stage.weights + stage.scratch for stage in plan.stages if stage.device == "GPU") < gpu.memory
    assert plan.context_length >= 512
    assert not plan.capacity.partitions or plan.capacity.partitions * 256 >= plan.context_length
    for stage in plan.stages:
        assert (stage.device == "CPU") == bool(stage.reason)
        assert stage.experts != "fused" or gpu.hw_matmul


def test_without_xmx_coder_plans_to_under_22_gib(planned):
    automatic, explicit = planned(CODER, "igpu"), planned(CODER, "igpu", device="GPU")
    assert (set(devices(automatic)), set(devices(explicit))) == ({"CPU"}, {"GPU"})
    assert "no XMX" in automatic.stages[0].reason
    assert {stage.experts for stage in explicit.stages} == {"gather", None}
    assert sum(stage.scratch for stage in explicit.stages) < 3.1 * GIB
    for plan in (automatic, explicit):
        assert 15 * GIB < plan.memories[0].total < 22 * GIB


def test_a_discrete_gpu_takes_what_fits(planned):
    counts = [devices(planned(CODER, profile)).count("GPU") for profile in ("arc-b580", "arc-a770")]
    assert 12 < counts[0] < counts[1] < 25
    assert list(planned(CODER, "arc-b580").reasons()) == ["the GPU's 11.3 GiB is full"]
    assert devices(planned(CODER, "arc-b580", context_length=65536)).count("GPU") < counts[0]
    assert set(devices(planned(DENSE_8B, "arc-b580"))) == {"GPU"}


def test_a_cards_free_memory_serves_the_context(planned):
    small, large = planned(QWEN_4B, "arc-a770"), planned(QWEN_27B, "arc-a770")
    assert (set(devices(small)), small.context_length) == ({"GPU"}, 262144)
    assert (small.clients > 32, large.clients >= 4, large.context_length >= 32768) == (True, True, True)
    assert large.memories[1].loaded > 0.93 * large.memories[1].available
    # It takes no more than its context can use.
    assert planned(QWEN_4B, "arc-a770", context_length=8192).memories[1].loaded < 5.5 * GIB


def test_a_share_of_a_card_bounds_all_but_the_working_context(planned):
    least, some = (planned(QWEN_4B, "arc-a770", granted=size) for size in (1, 8 * GIB))
    assert (least.context_length, least.clients, set(devices(least))) == (32768, 4, {"GPU"})
    assert 7.8 * GIB < some.memories[1].loaded <= 8 * GIB


@pytest.mark.parametrize("profile", ["arc-a770", "igpu"])
def test_the_context_is_reserved_before_slots_of_state(planned, profile):
    for limit in (GIB // 2, GIB + (100 << 20), 3 * GIB):
        plan = planned(QWEN_4B, profile, cache_limit=limit)
        assert 0.95 * limit < plan.memories[-1].caches <= limit
        assert plan.context_length >= min(32768, (limit - (60 << 20)) // 32768)


def test_on_the_cpu_slots_that_no_client_uses_cost_no_context(planned):
    plan = planned(QWEN_4B, cache_limit=2 * GIB)
    assert (plan.context_length > 60_000, plan.clients > 16, plan.capacity.budget <= 2 * GIB) == (True, True, True)


def test_attentions_scratch_is_counted_and_bounded(planned):
    """Each stage takes tokens x heads x (head size + 2) x partitions x 4 bytes, which at full steps is 4 GiB."""
    without, with_xmx = (planned(QWEN_4B, profile, context_length=32768) for profile in ("igpu", "igpu-xe2"))
    for plan in (without, with_xmx):
        assert plan.stages[0].scratch > plan.capacity.partitions * 16 * 258 * 4
        assert sum(stage.scratch for stage in plan.stages) < 1.25 * GIB
    assert (without.capacity.prefill_partitioned, with_xmx.capacity.prefill_partitioned) == (True, False)
    assert without.capacity.tokens_beside(4096) == 256
    assert 32 <= without.capacity.tokens_beside(32768) < 64


def test_exact_modes_slots_are_float32(planned):
    half, exact = (planned(QWEN_4B, "arc-a770", exact=exact).capacity for exact in (False, True))
    assert (exact.slots.each, exact.blocks[0].each) == (2 * half.slots.each, 2 * half.blocks[0].each)


@pytest.mark.parametrize(
    ("setting", "expected"),
    {"GPU": "GPU.2", "AUTO": "GPU.2", "GPU.0": "GPU.0", "AUTO:GPU,CPU": "GPU.2", "AUTO:GPU.5,CPU": None}.items(),
)
def test_gpu_means_intels_discrete_card_first(monkeypatch, setting, expected):
    present = [
        Gpu("Intel iGPU", 60 * GIB, GIB, True, shares_ram=True, device="GPU.0"),
        Gpu("Another maker's card", 24 * GIB, GIB, False, shares_ram=False, device="GPU.1"),
        Gpu("Intel Arc", 12 * GIB, GIB, True, shares_ram=False, device="GPU.2"),
    ]
    monkeypatch.setattr("ovserve.placement.gpus._gpu_numbers", lambda: range(3))
    monkeypatch.setattr("ovserve.placement.gpus._describe", present.__getitem__)
    assert getattr(find_gpu(setting), "device", None) == expected


def test_an_integrated_gpu_shares_the_ram(planned):
    (roomy,) = planned(CODER, "igpu-xe2").memories
    assert roomy.loaded > 15 * GIB
    assert set(devices(planned(CODER, "igpu-xe2", 16 * GIB))) == {"CPU", "GPU"}


def test_experts_that_the_gpu_cant_fuse_stay_on_the_cpu(planned):
    assert "only 4-bit" in planned(CODER, "arc-a770", precision="int8").stages[0].reason


def test_the_limit_for_one_buffer_holds_for_weights_and_caches(planned):
    plan = planned(DENSE_8B, "arc-a770", gpu_changes={"max_buffer": 26 << 20})
    assert devices(plan) == ["GPU"] * 9 + ["CPU"]
    assert "one buffer" in plan.stages[-1].reason
    assert plan.cache_tokens * 4 * 128 * 2 <= 26 << 20


def test_a_model_larger_than_ram_is_planned_but_too_little_is_refused(planned):
    (ram,) = planned(CODER, ram=4 * GIB).memories
    assert ram.loaded + ram.caches < 4 * GIB < ram.mapped
    with pytest.raises(ModelError, match=r"needs 8\d\d MiB of memory .* but has 512 MiB"):
        planned(CODER, ram=GIB // 2)
    with pytest.raises(ModelError, match=r"24.0 GiB for a context of 262144"):
        planned(CODER, ram=16 * GIB, context_length=262144)


def test_a_plan_from_the_config_equals_that_of_the_pulled_model(moe, moe_source):
    size = measure_stored(StoredModel(moe.folder))
    assert measure_source(FolderSource(moe_source), None) == size
    on_disk = sum(
        file.size
        for name, file in moe.manifest.files.items()
        if name.endswith(".bin") and not name.startswith(("open", "vision", "mtp"))
    )
    assert size.tables + sum(stage.dense + stage.experts for stage in size.stages) == pytest.approx(on_disk, rel=0.01)


def test_the_command_prints_json_and_reads_profile_files(repository, moe, tmp_path):
    profile = tmp_path / "my card.toml"
    profile.write_text(
        'name = "Mine"\nhw_matmul = true\nmemory_gib = 8\nmax_buffer_gib = 4\n', "utf-8-sig", newline="\r\n"
    )
    arguments = ["plan", "moe", "--repo", repository.root, "--profile", profile]
    plan = json.loads(run_cli(*arguments, "--json").stdout)
    assert (plan["gpu"], [stage["experts"] for stage in plan["stages"]]) == ("Mine", ["fused", None])
    profile.write_text('name = "Mine"')
    assert "missing required field `hw_matmul`" in run_cli(*arguments).stderr


WINDOWED = DENSE_8B | {"use_sliding_window": True, "sliding_window": 1024, "max_window_layers": 6}


@pytest.mark.parametrize("profile", [None, "arc-b580", "igpu"])
@pytest.mark.parametrize("full_layers", [0, 6])
def test_windowed_layers_are_planned_for_their_windows(planned, profile, full_layers):
    limit, token = GIB, 2 * 4 * 128 * 2  # one token's keys and values in one layer
    full = planned(DENSE_8B, profile, cache_limit=limit)
    plan = planned(WINDOWED | {"max_window_layers": full_layers}, profile, cache_limit=limit)
    assert full.context_length == pytest.approx(limit / (36 * token), rel=0.01)
    assert plan.memories[-1].caches <= limit
    assert plan.context_length > 3 * full.context_length if full_layers else plan.context_length == 262144
    assert plan.capacity.holds(plan.context_length)
    # A few clients can each have a whole window.
    assert plan.capacity.blocks[1024].count * 32 >= 6 * (1024 + 256)
    if plan.capacity.partitions:
        assert plan.capacity.partitions * 256 >= plan.capacity.attended(plan.context_length)


def test_a_context_that_was_asked_for_needs_only_one_window(planned):
    plan = planned(WINDOWED, "arc-b580", context_length=131072, cache_limit=1)
    assert {window: pool.count for window, pool in plan.capacity.blocks.items()} == {0: 4096, 1024: 41}
    assert (plan.context_length, set(devices(plan))) == (131072, {"GPU"})
