"""Runs the vision stage on a thread of its own, so that other replies go on meanwhile. It loads on first use."""

from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property

import numpy as np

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
        self._features: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self.computed = 0  # tokens

    @property
    def kept(self) -> dict[bytes, np.ndarray]:
        """Features by their image's digest."""
        return self._features.copy()

    def encode(self, image: Image) -> Future[np.ndarray]:
        """A row for each of the image's tokens."""
        return self._thread.submit(self._encode, image)

    def _encode(self, image: Image) -> np.ndarray:
        if (features := self._features.pop(image.digest, None)) is None:
            shape, images = self._stored.architecture.vision, self._stored.manifest.images
            assert shape and images
            pixels = np.frombuffer(image.pixels, np.uint8).reshape(image.rows * shape.token_side, -1, 3)
            scaled = (pixels / np.float32(255) - np.array(images.mean, np.float32)) / np.array(
                images.deviation, np.float32
            )
            features = self.load()(tower_inputs(shape, scaled))["features"]
            self.computed += len(features)
        self._features[image.digest] = features
        while sum(kept.nbytes for kept in self._features.values()) > FEATURE_CACHE_BYTES:
            self._features.popitem(last=False)
        return features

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
        return core().compile_model(self._stored.folder / f"{STAGE}.xml", self._device, properties)
