"""A loaded model, as a chain of segments."""

import numpy as np

from ovserve.engine.execution.cache_tensors import CacheTensors
from ovserve.engine.execution.segment import Segment
from ovserve.engine.speculation.mtp import MtpHead
from ovserve.graphs.batch import Batch


class Runner:
    def __init__(self, segments: list[Segment], mtp: MtpHead | None = None) -> None:
        self.segments, self.mtp = segments, mtp
        self.caches: CacheTensors = dict(mtp.caches) if mtp else {}
        for segment in segments:
            self.caches |= segment.caches

    def forward(self, batch: Batch, hidden: np.ndarray) -> tuple[np.ndarray, ...]:
        outputs: tuple[np.ndarray, ...] = (hidden,)
        for segment in self.segments:
            outputs = segment.forward(batch, *outputs)
        return outputs
