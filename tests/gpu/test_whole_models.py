"""Models that OpenVINO runs whole."""

import numpy as np
import pytest

import ovserve
from ovserve.graphs.runtime import ops
from ovserve.placement.canaries.examiner import wait_for_kernels
from tests.support.classic import infer, save
from tests.support.models import CASES, unpack
from tests.support.server import served

pytestmark = pytest.mark.gpu
MINILM, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Berlin has 3.7 million inhabitants.", "Ünïcode, 世界 and 🙂", "The museums of Berlin are well known. " * 4]


def encoded(root, model, device):
    """Before and after the plugin has compiled kernels for these shapes."""
    results = []
    with ovserve.Encoder(model, root, device) as encoder:
        for _ in range(2):
            results.append(encoder.embed(TEXTS) if model == MINILM else encoder.rerank("How large is Berlin?", TEXTS))
            if device == "GPU":
                wait_for_kernels()
    return results


@pytest.mark.parametrize("model", [MINILM, MARCO], ids=["embeddings", "rerank"])
def test_encoders(gpu, tmp_path, model):
    ovserve.Repository(tmp_path).pull(model)
    np.testing.assert_allclose(gpu.call(encoded, tmp_path, model, "GPU"), encoded(tmp_path, model, "CPU"), atol=0.01)


def test_a_classic_model(gpu, tmp_path):
    random, x = np.random.default_rng(0), ops.parameter([-1, 64], np.float32, name="x")
    weights = random.standard_normal((32, 64), np.float32) / 8
    save(tmp_path / "net" / "1", [x], {"y": ops.relu(ops.matmul(x, ops.constant(weights), False, True))})
    with served("net", "--repo", tmp_path, env=gpu.environment) as server:
        assert "runs on GPU" in server.log
        for count in [3, 1] * 20:
            rows = random.standard_normal((count, 64))
            np.testing.assert_allclose(
                infer(server, "net", rows)[1], np.maximum(rows @ weights.T, 0).ravel(), atol=0.02
            )


def on_genai(folder, cases):
    with ovserve.LLM(folder, device="GPU", engine="genai") as llm:
        return [llm.complete(case["prompt_ids"], temperature=0).tokens for case in cases]


def test_openvino_genai(gpu, tmp_path):
    cases = CASES[:3]
    assert gpu.call(on_genai, unpack("dense-awq", tmp_path / "export"), cases) == [case["output_ids"] for case in cases]
