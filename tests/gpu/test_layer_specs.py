"""Small random models whose layers have different specs, on the GPU, against transformers."""

import numpy as np
import pytest

from ovserve.engine.execution.paged_segment import PagedSegment
from tests.support import example_family
from tests.support.engines import complete, loaded
from tests.support.families import EXAMPLE, MISTRAL, MIXED, QWEN3_NEXT, WINDOW
from tests.support.forms import Driver, cut, max_error
from tests.support.models import random_tokens, reference_logits, top_logprobs, write_random_model

pytestmark = pytest.mark.gpu
CONFIGS = {"example": EXAMPLE, "mistral": MISTRAL, "qwen3-next": QWEN3_NEXT}
TOKENS = random_tokens(330)
# Prefill across the window and past it, and decoding at the edges of a block.
PIECES = cut(TOKENS, WINDOW + 20, 78, 79, 80, 81, 329)


def logits_on_the_gpu(folder):
    """In float32, so that a window which is one token too long shows, and a router's near ties don't."""
    with pytest.MonkeyPatch.context() as patch:
        example_family.register(patch)
        return Driver(folder, "gather", exact=True, device="GPU").logits(PIECES)


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match(gpu, repository, tmp_path, monkeypatch, name):
    example_family.register(monkeypatch)
    source = write_random_model(tmp_path / name, CONFIGS[name])
    found = gpu.call(logits_on_the_gpu, repository.pull(str(source), f"gpu-{name}", "fp16").folder)
    assert max_error(found, reference_logits(source, TOKENS)) < 1e-3


def replies(version, device, prompts):
    with loaded(version, device=device, exact=device == "CPU", context_length=1024) as model:
        assert isinstance(model.engine._runner.segments[0], PagedSegment) == (device == "GPU")
        found = [complete(model, prompt, max_tokens=1) for prompt in prompts]
    return [top_logprobs(reply) for reply in found], [reply.usage.cached_tokens for reply in found]


def test_a_long_window_passes_its_canaries_and_resumes_from_the_prefix_cache(gpu, repository, tmp_path):
    """The window is longer than the canaries' steps reach, so they narrow it. This runs in float16."""
    source = write_random_model(tmp_path / "long", MIXED | {"sliding_window": 400})
    version, first = repository.pull(str(source), "gpu-long-window", "fp16"), random_tokens(700)
    prompts = [first, [*first[:690], 5, 6], [*first, 7]]
    (found, cached), (expected, _) = gpu.call(replies, version, "GPU", prompts), replies(version, "CPU", prompts)
    np.testing.assert_allclose(found, expected, atol=0.05)
    assert cached == [0, 690, 700]
