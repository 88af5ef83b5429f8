"""A loaded model, as a chain of segments: runs of stages on one device."""

from typing import TYPE_CHECKING, Protocol, cast

import numpy as np

from ovserve.engine.tables import Tables
from ovserve.graphs.batch import Batch
from ovserve.graphs.kernels.memory import release

if TYPE_CHECKING:
    from ovserve.engine.cpu_segment import CpuSegment
    from ovserve.engine.speculation.mtp import MtpHead


class Segment(Protocol):
    """Owns its weights and caches, and alone knows their layout."""

    tables: Tables

    def forward(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, ...]:
        """The next hidden state; or after the head, the picked tokens' final state and scores.

        They last until the next call.
        """

    def rearrange(self, copies: list[tuple[int, int]], blocks: list[int], rows: list[int]) -> None:
        """Copy blocks, in order; then give back the memory of these blocks and rows, if the device can."""


class Runner:
    def __init__(self, segments: list[Segment], mtp: "MtpHead | None" = None) -> None:
        self.segments, self.mtp = segments, mtp
        self.tables: Tables = dict(mtp.tables) if mtp else {}
        for segment in segments:
            self.tables |= segment.tables

    @property
    def residual(self) -> np.ndarray:
        """That of every token of the last step, before the head. Only the CPU's kernels keep it."""
        return cast("CpuSegment", self.segments[-1]).residual

    def forward(self, batch: Batch, embeddings: np.ndarray) -> tuple[np.ndarray, ...]:
        outputs: tuple[np.ndarray, ...] = (embeddings,)
        for segment in self.segments:
            outputs = segment.forward(batch, *outputs)
        return outputs

    def rearrange(self, copies: list[tuple[int, int]], blocks: list[int], rows: list[int]) -> None:
        for segment in self.segments if copies or blocks or rows else ():
            segment.rearrange(copies, blocks, rows)


def rearrange_arrays(
    block_caches: list[np.ndarray],
    row_caches: list[np.ndarray],
    copies: list[tuple[int, int]],
    blocks: list[int],
    rows: list[int],
) -> None:
    """`Segment.rearrange`, for caches in host memory."""
    for cache in block_caches:
        for source, target in copies:
            cache[target] = cache[source]
        release(cache, blocks)
    for cache in row_caches:
        release(cache, rows)
