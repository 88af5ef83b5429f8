"""What the engine needs of a device."""

from typing import Protocol

import numpy as np

from ovserve.graphs.batch import Batch


class Runner(Protocol):
    """Owns the weights and caches, and alone knows their layout."""

    def forward(self, batch: Batch, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The final hidden states and the scores of the picked tokens. They last until the next call."""

    def close(self) -> None: ...
