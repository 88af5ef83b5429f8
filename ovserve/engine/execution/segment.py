"""A run of stages on one device."""

from typing import Protocol

import numpy as np

from ovserve.engine.execution.cache_tensors import CacheTensors
from ovserve.graphs.batch import Batch


class Segment(Protocol):
    """Owns its weights and caches, and alone knows their layout."""

    caches: CacheTensors

    def forward(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, ...]:
        """The next hidden state; or after the head, the picked tokens' final state and logits.

        They last until the next call.
        """
