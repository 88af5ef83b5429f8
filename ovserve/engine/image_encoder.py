"""Runs the vision stage on a thread of its own, so that other replies go on meanwhile. It loads on first use."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np
from cachetools import LRUCache, cached

from ovserve.engine.events import Image
from ovserve.engine.stored_model import StoredModel
from ovserve.graphs.runtime import EXACT_PROPERTIES, core, ov
from ovserve.graphs.vision import STAGE, tower_inputs
from ovserve.settings import Settings

FEATURE_CACHE_BYTES = 128 << 20


class ImageEncoder:
    def __init__(self, stored: StoredModel, settings: Settings, device: str = "CPU") -> None:
        self._stored, self._settings, self._device = stored, settings, device
        self._thread = ThreadPoolExecutor(1, "ovserve-vision")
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
        return self._thread.submit(remembering(self._encode), image)

    def _encode(self, image: Image) -> np.ndarray:
        shape, images = self._stored.architecture.vision, self._stored.manifest.images
        assert shape and images
        pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.rows * shape.token_side, -1, 3)
        mean, deviation = np.array([images.mean, images.deviation], np.float32)
        self.computed += image.end - image.start
        return self.load()(tower_inputs(shape, (pixels / np.float32(255) - mean) / deviation))["features"]

    def load(self) -> ov.CompiledModel:
        return self._model

    @cached_property
    def _model(self) -> ov.CompiledModel:
        # This tower is reported to overflow in a GPU's float16.
        on_cpu = self._device == "CPU"
        properties: dict[str, object] = {"ENABLE_CPU_PINNING": False} if on_cpu else {"INFERENCE_PRECISION_HINT": "f32"}
        if self._settings.threads and on_cpu:
            properties["INFERENCE_NUM_THREADS"] = self._settings.threads
        if self._settings.exact:
            properties |= EXACT_PROPERTIES
        self._stored.verify(STAGE)
        return core().compile_model(self._stored.folder / f"{STAGE}.xml", self._device, properties)
