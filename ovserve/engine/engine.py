"""The loop that steps the model, on a thread of its own."""

import logging
import threading
from dataclasses import dataclass
from functools import partial

import numpy as np

from ovserve.engine.batching import build_batch
from ovserve.engine.events import Cancel, Deliver, Sampled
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


class Engine:
    """A `TokenEngine` in this process."""

    def __init__(self, stored: StoredModel, runner: Runner, capacity: Capacity, context_length: int) -> None:
        self.context_length = context_length
        self.scheduler = Scheduler(capacity)
        self._runner = runner
        self._vocabulary = stored.manifest.vocabulary
        self._embeddings = stored.table("embeddings")
        rescoring = stored.manifest.rescoring_stage
        self._rescoring = stored.table(rescoring) if rescoring else None

        self._jobs: dict[Sequence, _Job] = {}
        self._changed = threading.Condition()
        self._arrivals: dict[Sequence, _Job] = {}
        self._cancelled: list[Sequence] = []
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="ovserve-engine", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return not self._closed

    def submit(self, prompt: list[int], options: Options, index: int, deliver: Deliver) -> Cancel:
        sequence = Sequence(list(prompt))
        job = _Job(
            Sampler(options, prompt, index, self._rescoring),
            min(self.context_length, len(prompt) + (options.max_tokens or self.context_length)),
            frozenset(() if options.ignore_eos else self._vocabulary.end_tokens),
            deliver,
        )
        with self._changed:
            if self._closed:
                raise EngineError("The model is closed.")
            self._arrivals[sequence] = job
            self._changed.notify()
        return partial(self._cancel, sequence)

    def _cancel(self, sequence: Sequence) -> None:
        with self._changed:
            self._cancelled.append(sequence)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while self._take_changes():
            try:
                self._step()
            except Exception as error:
                logger.exception("A step failed")
                self._fail(self.scheduler.running, EngineError(f"The model failed: {error}"))
        self._fail(list(self._jobs), EngineError("The model was closed before the reply ended."))
        del self._runner

    def _take_changes(self) -> bool:
        """Wait until there is work. False once closed."""
        with self._changed:
            while True:
                for sequence in self._arrivals:
                    self.scheduler.add(sequence)
                self._jobs |= self._arrivals
                self._arrivals.clear()
                while self._cancelled:
                    self._end(self._cancelled.pop())
                if self._jobs or self._closed:
                    return not self._closed
                self._changed.wait()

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

    def _fail(self, sequences: list[Sequence], error: EngineError) -> None:
        for sequence in list(sequences):
            deliver = self._jobs[sequence].deliver
            self._end(sequence)
            deliver(error)
