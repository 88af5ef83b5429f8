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
    def __init__(self, stored: StoredModel, settings: Settings) -> None:
        self._stored, self._settings = stored, settings
        self._thread = ThreadPoolExecutor(1, "ovserve-vision")
        self._features: OrderedDict[bytes, np.ndarray] = OrderedDict()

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
            features = self._model(tower_inputs(shape, scaled))["features"]
        self._features[image.digest] = features
        while sum(kept.nbytes for kept in self._features.values()) > FEATURE_CACHE_BYTES:
            self._features.popitem(last=False)
        return features

    @cached_property
    def _model(self) -> ov.CompiledModel:
        """On the CPU whatever runs the rest: this tower is reported to overflow in a GPU's float16."""
        properties: dict[str, object] = {"ENABLE_CPU_PINNING": False}
        if self._settings.threads:
            properties["INFERENCE_NUM_THREADS"] = self._settings.threads
        if self._settings.exact:
            properties |= EXACT_PROPERTIES
        return core().compile_model(self._stored.folder / f"{STAGE}.xml", "CPU", properties)
