"""Our own engine: each step schedules, runs the model and samples."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np

from ovserve.engine.batching import build_batch
from ovserve.engine.events import Cancel, Deliver, Sampled
from ovserve.engine.loop import StepLoop
from ovserve.engine.runner import Runner
from ovserve.engine.sampler import Sampler
from ovserve.engine.scheduler import Scheduler, Sequence
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import EngineError
from ovserve.graphs.batch import Capacity
from ovserve.request import Options

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class _Job:
    sampler: Sampler
    final_length: int
    end_tokens: frozenset[int]
    deliver: Deliver


class Engine(StepLoop):
    lacks: frozenset[str] = frozenset()

    def __init__(self, stored: StoredModel, runner: Runner, capacity: Capacity, context_length: int) -> None:
        self.context_length = context_length
        self.scheduler = Scheduler(capacity)
        self._runner, self._capacity = runner, capacity
        self._vocabulary = stored.manifest.vocabulary
        self._embeddings = stored.table("embeddings")
        rescoring = stored.manifest.rescoring_stage
        self._rescoring = stored.table(rescoring) if rescoring else None

        self._jobs: dict[Sequence, _Job] = {}
        super().__init__()

    def submit(self, prompt: list[int], options: Options, index: int, deliver: Deliver) -> Cancel:
        sequence = Sequence(list(prompt))
        job = _Job(
            Sampler(options, prompt, index, self._rescoring),
            min(self.context_length, len(prompt) + (options.max_tokens or self.context_length)),
            frozenset(() if options.ignore_eos else self._vocabulary.end_tokens),
            deliver,
        )
        self._admit(partial(self._add, sequence, job))
        return partial(self._between_steps, partial(self._end, sequence))

    def close(self) -> None:
        super().close()
        vars(self).pop("_runner", None)  # an unfinished stream may still refer to the engine

    def _add(self, sequence: Sequence, job: _Job) -> None:
        self._jobs[sequence] = job
        self.scheduler.add(sequence)

    @property
    def _busy(self) -> bool:
        return bool(self._jobs)

    def _load(self) -> tuple[int, int, float]:
        scheduler = self.scheduler
        return len(scheduler.running), len(scheduler.waiting), 1 - len(scheduler.blocks) / max(1, self._capacity.blocks)

    def _step(self) -> None:
        chunks = self.scheduler.schedule()
        batch = build_batch(chunks)
        hidden, scores = self._runner.forward(batch, self._embeddings.decompress(batch.tokens))
        # Slicing off the padding rows is what keeps them from being sampled.
        rows = zip(scores[:, : self._vocabulary.size], hidden, strict=True)
        completed = [chunk.sequence for chunk in chunks if chunk.completes]
        events = [
            (self._jobs[sequence], self._advance(sequence, *row)) for sequence, row in zip(completed, rows, strict=True)
        ]
        # Readers wake only now, so that they don't take the GIL in turns with the sampling.
        for job, event in events:
            job.deliver(event)

    def _advance(self, sequence: Sequence, scores: np.ndarray, hidden: np.ndarray) -> Sampled | EngineError:
        job = self._jobs[sequence]
        try:
            choice = job.sampler.sample(scores, hidden)
        except Exception as error:
            logger.exception("Sampling failed")
            self._end(sequence)
            return EngineError(str(error))
        sequence.tokens.append(choice.token)
        if choice.token not in job.end_tokens and len(sequence.tokens) < job.final_length:
            return Sampled(choice, None)
        self._end(sequence)
        return Sampled(choice, "stop" if choice.token in job.end_tokens else "length")

    def _end(self, sequence: Sequence) -> None:
        if self._jobs.pop(sequence, None):
            self.scheduler.remove(sequence)

    def _fail_all(self, error: EngineError) -> None:
        for sequence in list(self._jobs):
            deliver = self._jobs[sequence].deliver
            self._end(sequence)
            deliver(error)
