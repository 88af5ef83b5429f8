"""With XMX the emulated GPU runs the plugin's passes and launches its kernels, but computes nothing."""

from collections import Counter

import numpy as np
import pytest

import ovserve
from ovserve.engine.execution.paged_segment import CompiledStage, PagedSegment
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.forms.paged import PagedForm
from ovserve.placement import gpus
from ovserve.placement.canaries.script import full_script
from ovserve.placement.devices.gpu import GpuDevice
from ovserve.placement.sizes import _measure_stage
from tests.support.gpu import ARC_A770, ARC_B580, emulated
from tests.support.hub import run_cli
from tests.support.models import unpack
from tests.support.shapes import QWEN_35B, Hollow

pytestmark = pytest.mark.gpu


def first_of_each_kind(source):
    """By kind: the ops of the compiled stage, and its bytes on the GPU over those of its weights."""
    stored, gpu, found = Hollow(source) if isinstance(source, dict) else StoredModel(source), gpus.find_gpu("GPU"), {}
    model, script = stored.architecture, full_script(list(range(100)), 256, stored.architecture)
    for stage in stored.stages:
        if (size := _measure_stage(model, stage, stored.weights(stage.name))).kind not in found:
            before, compiled = (
                gpus.used_memory(gpu),
                CompiledStage(stored, stage, GpuDevice(False, gpu).target(), PagedForm(model)),
            )
            share = (gpus.used_memory(gpu) - before) / (size.dense + size.experts)
            inputs = [np.zeros((len(step.batch.tokens), model.hidden), np.float32) for step in script.steps]
            script.run(PagedSegment(model, [compiled], script.capacity), inputs)
            nodes = compiled.model.get_runtime_model().get_ops()
            found[size.kind] = Counter(node.get_rt_info()["layerType"].astype(str) for node in nodes), share, size
            del compiled, nodes
    return found


@pytest.mark.parametrize(
    ("card", "name"),
    [
        ("A770", "toy"),
        ("A770", "35B-A3B"),
        *(("B580", name) for name in ("toy", "moe", "adopted", "35B-A3B")),
        ("A770", "moe"),
    ],
)
def test_each_kind_of_stage_compiles_with_its_experts_fused_and_takes_every_step(
    request, cache_home, tmp_path, card, name
):
    if name == "adopted":
        source = ovserve.Repository(tmp_path / "repo").pull(str(unpack("moe", tmp_path / "export"))).folder
    else:
        source = QWEN_35B if name == "35B-A3B" else request.getfixturevalue(name).folder
    found = emulated({"A770": ARC_A770, "B580": ARC_B580}[card], cache_home).call(first_of_each_kind, source)
    assert len(found) == (3 if name == "35B-A3B" else 2)
    for ops, share, size in found.values():
        routed = len(size.stage.layers) * (name != "toy")
        assert (ops["moe_3gemm_fused_compressed"], ops["moe_router_fused"], size.fusable) == (routed, routed, True)
        assert (ops["paged_attention"], ops["RoPE"]) == (len(size.attentions), 2 * len(size.attentions))
        assert ops["paged_gated_delta_net"] == len(size.delta_nets)
        assert name != "35B-A3B" or share == pytest.approx(1, rel=0.05)


def test_a_gpu_that_computes_nothing_is_refused(cache_home, toy):
    done = run_cli("check", toy.folder, env=emulated(ARC_A770, cache_home).environment)
    assert (done.returncode, "3 of 3 stages run on the CPU" in done.stdout) == (1, True)
