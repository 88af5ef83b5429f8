"""A loaded model, as a chain of segments: runs of stages on one device."""

from typing import Protocol

import numpy as np

from ovserve.graphs.batch import Batch


class Segment(Protocol):
    """Owns its weights and caches, and alone knows their layout."""

    def forward(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, ...]:
        """The next hidden state; or after the head, the picked tokens' final state and scores.

        They last until the next call.
        """


class Runner:
    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments

    def forward(self, batch: Batch, embeddings: np.ndarray) -> tuple[np.ndarray, ...]:
        outputs: tuple[np.ndarray, ...] = (embeddings,)
        for segment in self.segments:
            outputs = segment.forward(batch, *outputs)
        return outputs
