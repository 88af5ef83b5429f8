"""The loop that steps the model, on a thread of its own."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ovserve.engine.batching import build_batch
from ovserve.engine.placement import Placement
from ovserve.engine.sampler import Choice, Sampler
from ovserve.engine.scheduler import Scheduler, Sequence
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import ContextLengthError, EngineError, RequestError
from ovserve.request import FinishReason, Options

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampled:
    choice: Choice
    finish_reason: FinishReason | None


# Called on the engine's thread, so it must not block. Nothing follows an error or a finish reason.
Deliver = Callable[[Sampled | EngineError], None]


@dataclass(eq=False)
class _Job:
    sampler: Sampler
    final_length: int
    end_tokens: frozenset[int]
    deliver: Deliver


class Engine:
    """Safe to call from any thread."""

    def __init__(self, stored: StoredModel, placement: Placement) -> None:
        self.context_length = placement.context_length
        self.scheduler = Scheduler(placement.capacity)
        self._runner = placement.runner
        self._vocabulary = stored.manifest.vocabulary
        self._embeddings = stored.table("embeddings")
        rescoring = stored.manifest.rescoring_stage
        self._rescoring = self._embeddings if rescoring == "embeddings" else rescoring and stored.table(rescoring)

        self._jobs: dict[Sequence, _Job] = {}
        self._changed = threading.Condition()
        self._arrivals: dict[Sequence, _Job] = {}
        self._cancelled: list[Sequence] = []
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="ovserve-engine", daemon=True)
        self._thread.start()

    def check(self, prompt: list[int], options: Options) -> None:
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        if len(prompt) >= self.context_length:
            raise ContextLengthError(len(prompt), self.context_length)
        for field, tokens in (("prompt", prompt), ("logit_bias", options.logit_bias)):
            if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary.size:
                raise RequestError(f"Token ids in `{field}` must be from 0 to {self._vocabulary.size - 1}.", field)

    def submit(self, prompt: list[int], options: Options, index: int, deliver: Deliver) -> Sequence:
        """Start reply number `index`. The result is a handle for `cancel`."""
        self.check(prompt, options)
        sequence = Sequence(list(prompt))
        job = _Job(
            Sampler(options, prompt, index, self._rescoring or None),
            min(self.context_length, len(prompt) + (options.max_tokens or self.context_length)),
            frozenset(() if options.ignore_eos else self._vocabulary.end_tokens),
            deliver,
        )
        with self._changed:
            if self._closed:
                raise EngineError("The model is closed.")
            self._arrivals[sequence] = job
            self._changed.notify()
        return sequence

    def cancel(self, sequence: Sequence) -> None:
        """It is freed before the next step. A finished sequence is ignored."""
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
        self._runner.close()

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
