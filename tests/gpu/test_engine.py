"""The engine's features on the GPU, each beside the CPU. Wide margins hide faults in text, so logprobs are compared."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest.mock import patch

import numpy as np
import pytest

import ovserve
from ovserve.backends.native import NativeBackend
from ovserve.chat.model import LoadedModel
from ovserve.common.config import EngineConfig
from ovserve.common.events import Image
from ovserve.engine.handoff import RemoteWorkers
from ovserve.engine.image_encoder import ImageEncoder
from ovserve.engine.stored_model import StoredModel
from tests.support.engines import Link, complete, computed
from tests.support.images import draw
from tests.support.models import CASES, MOE_CASES, top_logprobs, unpack

pytestmark = pytest.mark.gpu
# For the 20 likeliest tokens, whose logprobs reach -20. A lost state moves them by 1 or more.
TOLERANCE = 0.25
LONG = max((case["prompt_ids"] for case in CASES), key=len)


@contextmanager
def loaded(version, device="GPU", helpers=None, segments=("PagedSegment",), **settings):
    settings = EngineConfig(device, **{"context_length": 1024, "exact": device == "CPU"} | settings)
    engine = NativeBackend(version.folder, settings).start(4 << 30, helpers)
    with closing(LoadedModel(version.folder, engine, settings)) as model:
        if device == "GPU":
            np.testing.assert_equal([type(segment).__name__ for segment in engine._runner.segments], segments)
        yield model


def logprobs(model, prompts):
    return [top_logprobs(complete(model, tokens)) for tokens in prompts]


def on_the_cpu(version, prompts):
    with loaded(version, "CPU", prefix_cache=False) as model:
        return logprobs(model, prompts)


def forks(version, prompts):
    """A GPU's memory comes as its last user left it."""
    with loaded(version, cache_limit=16 << 20) as model:
        for table in model.engine._runner.caches.values():
            numbers = range(table.window is None, table.storage.shape[0])
            table.storage[list(numbers)] = np.full((len(numbers), *table.storage.shape[1:]), np.nan, np.float16)
        return logprobs(model, prompts), computed(model)


def test_the_prefix_cache_forks_inside_a_block_of_stale_memory(gpu, toy):
    prompts = [LONG[:300] + LONG[start : start + 20] for start in (400, 500, 600, 700)]
    found, tokens = gpu.call(forks, toy, prompts)
    np.testing.assert_allclose(found, on_the_cpu(toy, prompts), atol=TOLERANCE)
    assert tokens < 2 * 320 + 2 * 40


def drafted(version, prompts):
    """Every draft that lookup finds is tried, whatever a step costs."""
    lengths = "ovserve.engine.speculation.pacing.Pacer.lengths"
    with patch(lengths, lambda _, offers, *__: [min(3, offer[1]) for offer in offers]), loaded(version) as model:
        replies = [top_logprobs(complete(model, tokens, max_tokens=30, ignore_eos=False)) for tokens in prompts]
        return replies, model.engine.status()


def test_drafts_that_are_accepted_and_rejected(gpu, toy):
    prompts = [case["prompt_ids"] for case in CASES if case["id"] in ("repeat_unicode-1", "count-0", "add-1")]
    found, status = gpu.call(drafted, toy, prompts)
    with loaded(toy, "CPU", speculation=False) as model:
        for tokens, reply in zip(prompts, found, strict=True):
            expected = top_logprobs(complete(model, tokens, max_tokens=30, ignore_eos=False))
            np.testing.assert_allclose(reply, expected, atol=TOLERANCE)
    assert 0 < status.accepted < status.drafted


def crowded(version, prompt):
    with loaded(version) as roomy:
        capacity = roomy.engine.cache.capacity
    limit = 9 * capacity.blocks[0].each + 7 * capacity.slots.each
    with loaded(version, context_length=128, cache_limit=limit, prefix_cache=False) as model:
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda _: complete(model, prompt, max_tokens=90).tokens, range(4)))
        return replies, computed(model)


def test_preempted_sequences_are_computed_again(gpu, toy):
    case = next(case for case in CASES if case["id"] == "count-0")
    replies, tokens = gpu.call(crowded, toy, case["prompt_ids"])
    assert replies == [case["output_ids"][:90]] * 4
    assert tokens > 4 * (len(case["prompt_ids"]) + 90)


def split(version, prompts):
    def objection(_planner, _device, stage):
        return "the test asks it" if stage.stage.name == "layers_004" else None

    segments = ("PagedSegment", "CpuSegment", "PagedSegment")
    with patch("ovserve.placement.planner.Planner._objection", objection), loaded(version, segments=segments) as model:
        return logprobs(model, prompts)


def test_stages_split_between_the_devices(gpu, toy):
    prompts = [LONG[:300], LONG[:290] + LONG[400:420], LONG[:290] + LONG[500:520]]
    np.testing.assert_allclose(gpu.call(split, toy, prompts), on_the_cpu(toy, prompts), atol=2 * TOLERANCE)


def handed_off(version, prompts):
    found = []
    for sending, receiving in (("GPU", "CPU"), ("CPU", "GPU")):
        with (
            loaded(version, sending) as sender,
            loaded(version, receiving, RemoteWorkers(None, Link(sender))) as receiver,
        ):
            found.append((logprobs(receiver, prompts), computed(receiver)))
    return found


def test_hand_offs_to_and_from_the_gpu(gpu, toy):
    prompts = [LONG[-length:] for length in (2, 17, 33, 300)]
    for found, tokens in gpu.call(handed_off, toy, prompts):
        np.testing.assert_allclose(found, on_the_cpu(toy, prompts), atol=TOLERANCE)
        assert tokens < 8 * len(prompts)


def exactly(version, prompts):
    with loaded(version, exact=True) as model:
        return logprobs(model, prompts)


def test_exact_mode(gpu, toy):
    prompts = [LONG[:300]]
    np.testing.assert_allclose(gpu.call(exactly, toy, prompts), on_the_cpu(toy, prompts), atol=5e-3)


def answers(version, cases):
    with loaded(version) as model, ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(lambda c: complete(model, c["prompt_ids"], max_tokens=60, ignore_eos=False).tokens, cases))


@pytest.mark.parametrize(("export", "cases"), [("dense-awq", CASES), ("moe", MOE_CASES)], ids=["dense", "moe"])
def test_adopted_exports(gpu, tmp_path, export, cases):
    version = ovserve.Repository(tmp_path / "repo").pull(str(unpack(export, tmp_path / "export")))
    cases = [case for case in cases if len(case["prompt_ids"]) < 100 and len(case["output_ids"]) < 40]
    assert gpu.call(answers, version, cases) == [case["output_ids"] for case in cases]


def features(version, device):
    image = Image(0, 4, 6, bytes(32), draw(192, 128, ("red", "blue")).tobytes())
    return ImageEncoder(StoredModel(version.folder), EngineConfig(exact=device == "CPU"), device).encode(image).result()


def test_a_clusters_image_encoder(gpu, toy):
    found, expected = gpu.call(features, toy, "GPU"), features(toy, "CPU")
    assert np.abs(found - expected).max() < 0.02 * np.abs(expected).max()
