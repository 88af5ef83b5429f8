import json
from dataclasses import replace

import pytest

from ovserve.converters.source import FolderSource
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import ModelError
from ovserve.placement.gpus import profile_names, read_profile
from ovserve.placement.planner import Planner
from ovserve.placement.sizes import measure_source, measure_stored
from ovserve.settings import Settings
from tests.support.hub import run_cli

GIB = 1 << 30
COMMON = {"max_position_embeddings": 262144, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4}
# The dimensions of Qwen3-Coder-30B-A3B, and of a dense model of 8 G weights.
CODER = COMMON | {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48}
CODER |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
DENSE = COMMON | {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 36}
DENSE |= {"intermediate_size": 12288}


@pytest.fixture
def planned(tmp_path):
    def plan(config, profile=None, ram=96 * GIB, precision=None, gpu_changes=None, **settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        gpu = profile and replace(read_profile(profile, ram), **gpu_changes or {})
        return Planner(measure_source(FolderSource(tmp_path), precision), Settings(**settings), ram, gpu).plan()

    return plan


def devices(plan):
    return [stage.device for stage in plan.stages]


@pytest.mark.parametrize("profile", profile_names())
@pytest.mark.parametrize("config", [CODER, DENSE], ids=["moe", "dense"])
@pytest.mark.parametrize("device", ["AUTO", "GPU"])
@pytest.mark.parametrize("ram", [4 * GIB + (1 << 29), 16 * GIB, 96 * GIB])
def test_every_plan_fits_and_experts_never_expand(planned, profile, config, device, ram):
    plan, gpu = planned(config, profile, ram, device=device), read_profile(profile, ram)
    for memory in plan.memories:
        assert memory.loaded <= memory.available
    assert plan.memories[0].peak <= ram or not plan.uses_gpu
    assert sum(stage.weights + stage.scratch for stage in plan.stages if stage.device == "GPU") < gpu.memory
    assert plan.context_length >= 512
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
    assert set(devices(planned(DENSE, "arc-b580"))) == {"GPU"}


def test_an_integrated_gpu_shares_the_ram(planned):
    (roomy,) = planned(CODER, "igpu-xe2").memories
    assert roomy.loaded > 15 * GIB
    assert set(devices(planned(CODER, "igpu-xe2", 16 * GIB))) == {"CPU", "GPU"}


def test_experts_that_the_gpu_cant_fuse_stay_on_the_cpu(planned):
    assert "only 4-bit" in planned(CODER, "arc-a770", precision="int8").stages[0].reason


def test_the_limit_for_one_buffer_holds_for_weights_and_caches(planned):
    plan = planned(DENSE, "arc-a770", gpu_changes={"max_buffer": 26 << 20})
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
