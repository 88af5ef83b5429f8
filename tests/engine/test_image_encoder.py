"""What works beside the steps is timed as they are, and keeps little."""

import os
import threading
import time
import weakref

import psutil
import pytest

from ovserve.common.config import EngineConfig
from ovserve.common.events import Image
from ovserve.engine import image_encoder
from ovserve.engine.image_encoder import ImageEncoder
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.families.qwen3_5_vision import Qwen35Vision
from tests.support.images import image_part
from tests.support.models import user
from tests.support.server import eventually


def blank_image(tokens):
    return Image(start=0, rows=1, columns=tokens, digest=os.urandom(32), pixels=bytes(tokens * 32 * 32 * 3))


@pytest.fixture
def encoder(toy):
    return ImageEncoder(StoredModel(toy.folder), EngineConfig(threads=1))


@pytest.fixture
def gate(monkeypatch):
    """Each image waits in the middle of its encoding until this is released."""
    gate, inputs = threading.Semaphore(0), Qwen35Vision.inputs
    monkeypatch.setattr(Qwen35Vision, "inputs", lambda *given: gate.acquire(timeout=30) and inputs(*given))
    return gate


def test_an_engines_status_shows_an_image_that_hangs(qwen_llm, gate):
    asking = threading.Thread(target=qwen_llm.chat, args=[user([image_part(width=96)])], kwargs={"max_tokens": 1})
    asking.start()
    eventually(lambda: qwen_llm._model.engine.status().step_seconds > 0.5, 20)
    gate.release()
    asking.join()


def test_it_shows_slow_work_between_steps(llm):
    (engine := llm._model.engine)._between_steps((released := threading.Event()).wait)
    try:
        eventually(lambda: engine.status().step_seconds > 0.2, 20)
    finally:
        released.set()


def test_time_in_the_queue_doesnt_count_and_a_large_image_has_longer(encoder, gate, monkeypatch):
    encoder.load()
    shape = encoder._stored.architecture.vision
    monkeypatch.setattr(image_encoder, "_OPERATIONS_IN_A_STEP", shape.operations(2))
    small, large = encoder.encode(blank_image(2)), encoder.encode(blank_image(20))
    eventually(lambda: encoder.clock.seconds > 0.3)
    released = time.monotonic()
    gate.release()
    small.result()
    time.sleep(0.3)
    assert 0 < encoder.clock.seconds < (time.monotonic() - released + 0.01) / 10
    gate.release()
    assert large.result().shape[0] == 20 and encoder.clock.seconds == 0


def test_a_cancelled_image_is_let_go_at_once(encoder, gate):
    class Pixels(bytearray):
        pass

    first, pixels = encoder.encode(blank_image(1)), Pixels(32 * 32 * 3)
    future, kept = encoder.encode(Image(0, 1, 1, b"other", pixels)), weakref.ref(pixels)
    del pixels
    assert future.cancel() and kept() is None
    gate.release()
    first.result()


@pytest.mark.slow
def test_images_of_ever_new_sizes_dont_pile_up_memory(encoder):
    encoder.encode(blank_image(250)).result()
    before = psutil.Process().memory_info().rss
    for tokens in range(1, 250):
        encoder.encode(blank_image(tokens)).result()
    assert psutil.Process().memory_info().rss - before - encoder._features.currsize < 150 << 20
