"""Runs the vision stage on a thread of its own, so that other replies go on meanwhile. It loads on first use."""

import threading
from concurrent.futures import Future
from functools import cached_property

import numpy as np
from cachetools import LRUCache, cached

from ovserve.common.config import EngineConfig
from ovserve.common.events import Image
from ovserve.common.status import StepClock
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import EngineError
from ovserve.graphs.extras import VISION
from ovserve.graphs.runtime import EXACT_PROPERTIES, core, ov
from ovserve.system import posix
from ovserve.system.mapped_file import MappedFile, lend
from ovserve.system.threads import ThreadPool

FEATURE_CACHE_BYTES = 128 << 20
# A larger image has more time in proportion. At the default time for a step, that asks for 4 GFLOP/s.
_OPERATIONS_IN_A_STEP = 480e9
# Every size of image has kernels of its own, of which the plugin would keep 5,000.
_ON_CPU = {"ENABLE_CPU_PINNING": False, "CPU_RUNTIME_CACHE_CAPACITY": 64}


class ImageEncoder:
    def __init__(
        self, stored: StoredModel, settings: EngineConfig, device: str = "CPU", *, clock: StepClock | None = None
    ) -> None:
        self._stored, self._settings, self._device, self.clock = stored, settings, device, clock or StepClock()
        self._pages: MappedFile | None = None
        self._thread = ThreadPool(1, "ovserve-vision")
        self._features = LRUCache[tuple[bytes, int], np.ndarray](FEATURE_CACHE_BYTES, lambda features: features.nbytes)
        self._lock = threading.Lock()
        self.computed = 0  # tokens

    @property
    def kept(self) -> list[tuple[bytes, int]]:
        """The digest and the tokens of each image whose features it has."""
        with self._lock:
            return list(self._features)

    def encode(self, image: Image) -> Future[np.ndarray]:
        """A row for each of the image's tokens."""
        remembering = cached(self._features, lambda image: (image.digest, image.end - image.start), self._lock)
        # The executor keeps a cancelled call's arguments until its turn comes, so the pixels aren't among them.
        wanted = [image]
        future = self._thread.submit(lambda: remembering(self._encode)(wanted[0]))
        future.add_done_callback(lambda _: wanted.clear())
        return future

    def _encode(self, image: Image) -> np.ndarray:
        tower, images = self._stored.architecture.vision, self._stored.manifest.images
        assert tower and images
        with self.clock.step():
            model, tokens = self.load(), image.end - image.start
        pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.rows * tower.token_side, -1, 3)
        mean, deviation = np.array([images.mean, images.deviation], np.float32)
        self.computed += tokens
        with self.clock.step(max(1, tower.operations(tokens) / _OPERATIONS_IN_A_STEP)):
            features = model(tower.inputs((pixels / np.float32(255) - mean) / deviation))["features"]
        posix.trim_heap()  # buffers of ever new sizes leave holes
        if self._pages and self._pages.lost:
            raise EngineError(f"{VISION}.bin was damaged while the model was loaded; mend it, and load it again")
        return features

    def load(self) -> ov.CompiledModel:
        return self._model

    @cached_property
    def _model(self) -> ov.CompiledModel:
        # Towers are reported to overflow in a GPU's float16.
        on_cpu = self._device == "CPU"
        properties: dict[str, object] = dict(_ON_CPU) if on_cpu else {"INFERENCE_PRECISION_HINT": "f32"}
        if self._settings.threads and on_cpu:
            properties["INFERENCE_NUM_THREADS"] = self._settings.threads
        if self._settings.exact:
            properties |= EXACT_PROPERTIES
        self._stored.verify(VISION)
        # OpenVINO's own mapping would end the process if the file were truncated.
        self._pages = MappedFile.open(self._stored.folder / f"{VISION}.bin")
        weights = ov.Tensor(lend(np.frombuffer(self._pages, np.uint8)), shared_memory=True)
        model = core().read_model((self._stored.folder / f"{VISION}.xml").read_text(encoding="utf-8"), weights)
        return core().compile_model(model, self._device, properties)
