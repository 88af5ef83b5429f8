"""A real model, whose activations have the outliers that toys lack."""

import pytest
import transformers

from ovserve.backends.native import NativeBackend
from ovserve.bench.divergence import combined, divergence, passage_logits, sample_texts
from ovserve.common.config import EngineConfig
from tests.support.models import reference_logits

pytestmark = pytest.mark.gpu


def scores(version, device, passages):
    backend = NativeBackend(version.folder, EngineConfig(device, context_length=512, speculation=False))
    found, (_, plan) = list(passage_logits(backend, 8 << 30, passages)), backend.loader(8 << 30).load()
    return {stage.device for stage in plan.stages}, found


def test_its_kl_divergence_is_within_a_tenth_of_the_cpus(each_gpu, smol, smol_source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol_source)
    passages = [tokenizer(text).input_ids[:128] for text in sample_texts().values()]
    expected = [reference_logits(smol_source, tokens) for tokens in passages]
    devices, found = each_gpu.call(scores, smol, "AUTO", passages)
    on_gpu, on_cpu = (
        combined(list(map(divergence, expected, s))).kl for s in (found, scores(smol, "CPU", passages)[1])
    )
    print(f"KL divergence: {on_gpu:.4f} on the GPU, {on_cpu:.4f} on the CPU")
    assert devices == {"GPU"}
    assert on_gpu == pytest.approx(on_cpu, rel=0.1)
