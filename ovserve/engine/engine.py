"""Our own engine: each step schedules, runs the model and samples."""

import logging
import time
from bisect import insort
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec.structs import replace

from ovserve.common.config import EngineConfig
from ovserve.common.events import Cancel, Choice, Deliver, Event, Image, Prompt, Sampled
from ovserve.common.request import SamplingParams
from ovserve.common.status import Status, StepClock
from ovserve.engine.cache.manager import CacheManager
from ovserve.engine.execution import cache_tensors
from ovserve.engine.execution.batching import build_batch
from ovserve.engine.grammar import Grammars
from ovserve.engine.guide import Guide
from ovserve.engine.handoff import Handoff, RemoteWorkers
from ovserve.engine.image_encoder import ImageEncoder
from ovserve.engine.kv_connector import KVConnector, is_remote
from ovserve.engine.loop import StepLoop
from ovserve.engine.runner import Runner
from ovserve.engine.sampler import Sampler
from ovserve.engine.scheduler import Scheduler
from ovserve.engine.sequence import Chunk, Sequence, SequenceStatus
from ovserve.engine.speculation.speculator import Speculator
from ovserve.engine.speculation.verification import settle, with_drafts
from ovserve.engine.stored_model import StoredModel
from ovserve.errors import EngineError, RequestError, reason_for
from ovserve.graphs.batch import Batch, Capacity

logger = logging.getLogger(__name__)
_ENCODING_AHEAD = 2048  # an image is encoded once the prefill is within this many tokens of it


@dataclass(eq=False)
class _Job:
    sampler: Sampler
    final_length: int
    end_tokens: frozenset[int]
    deliver: Callable[[Any], None]
    handoff: tuple[int, int] | None = None  # for one that is another engine's prefill: the start, and the last token
    guide: Guide | None = None
    features: dict[Image, np.ndarray] = field(default_factory=dict)
    prompt_logprobs: list[Choice] = field(default_factory=list)
    task: Future[Any] | None = None  # what another thread is still doing for it


class Engine(StepLoop):
    lacks: frozenset[str] = frozenset()

    def __init__(
        self,
        stored: StoredModel,
        runner: Runner,
        capacity: Capacity,
        context_length: int,
        config: EngineConfig,
        remote: RemoteWorkers,
    ) -> None:
        self.context_length = context_length
        self.cache = cache = CacheManager(capacity, prefix_caching=config.prefix_cache)
        self.scheduler = Scheduler(cache, partial(is_remote, remote.local_tokens) if remote.prefill else None)
        self._runner = runner
        self._vocabulary = stored.manifest.vocabulary
        self._embeddings = stored.table("embeddings")
        rescoring = stored.manifest.rescoring_stage
        self._rescoring = stored.table(rescoring) if rescoring else None
        clock = StepClock()
        self._watch, self._mapped = stored.watch(clock.restart), stored.mapped
        self._grammars = Grammars(stored.folder, self._vocabulary, clock)
        self._encode = remote.encode or ImageEncoder(stored, config, clock=clock).encode
        self._connector, self._prefill = KVConnector(stored, cache, runner.caches), remote.prefill
        self._computed = self._leaks = 0
        self._jobs: dict[Sequence, _Job] = {}
        self.speculator = Speculator(runner.mtp, recurrent=capacity.recurrent) if config.speculation else None
        self._stalled = False  # every job waits for a task
        super().__init__(clock)

    def submit(self, prompt: Prompt, params: SamplingParams, index: int, deliver: Deliver) -> Cancel:
        sequence = Sequence.of(prompt, params.cache_salt)
        sequence.scored = None if params.prompt_logprobs is None else 0
        has_format = prompt.constraint and not prompt.constraint.calls_only
        ends = frozenset(() if params.ignore_eos and not has_format else self._vocabulary.end_tokens)
        ends |= frozenset(params.stop_token_ids)
        final_length = min(self.context_length, len(prompt.tokens) + (params.max_tokens or self.context_length))
        job = _Job(Sampler(params, prompt, index, self._rescoring, ends), final_length, ends, deliver)
        return self._begin(sequence, job, prompt)

    def prefill(self, prompt: Prompt, salt: str, start: int, deliver: Callable[[Handoff | Exception], None]) -> Cancel:
        """Prefills all but the last token for another engine, which has the keys and values before `start`."""
        *tokens, last = prompt.tokens
        boundaries = tuple(min(length, len(tokens) - 1) for length in prompt.boundaries)
        prompt = Prompt(tokens, prompt.images, boundaries, request=prompt.request)
        job = _Job(Sampler(SamplingParams(), prompt, 0, None), len(tokens) + 1, frozenset(), deliver, (start, last))
        return self._begin(Sequence.of(prompt, salt), job, prompt)

    def close(self) -> None:
        super().close()
        self._watch.close()
        # An unfinished stream may still refer to the engine.
        for name in ("_runner", "_encode", "_connector", "speculator", "_embeddings", "_rescoring"):
            vars(self).pop(name, None)

    def _begin(self, sequence: Sequence, job: _Job, prompt: Prompt) -> Cancel:
        self._admit(partial(self._add, sequence, job, prompt))
        return partial(self._between_steps, partial(self._end, sequence))

    def _add(self, sequence: Sequence, job: _Job, prompt: Prompt) -> None:
        def start(_: None) -> None:
            self._stalled = False
            self.scheduler.add(sequence)

        self._jobs[sequence] = job
        self._watch.check()  # reading a mapping past the end of its file would end the process
        if prompt.constraint:
            job.guide = self._grammars.guide(prompt.constraint)
            self._await(sequence, job.guide.ready, start)
        else:
            start(None)

    def _await(self, sequence: Sequence, task: Future[Any], then: Callable[[Any], None]) -> None:
        def finish() -> None:
            if job := self._jobs.get(sequence):
                job.task, self._stalled = None, False
                self._watch.check()
                try:
                    then(_outcome(task))
                except (RequestError, EngineError) as error:
                    self._end(sequence)
                    job.deliver(error)

        self._jobs[sequence].task = task
        task.add_done_callback(lambda _: self._between_steps(finish))

    def status(self) -> Status:
        self._between_steps(self._watch.check)  # so that a supervisor hears of damage to an idle model too
        status, speculator = replace(super().status(), computed=self._computed, leaks=self._leaks), self.speculator
        return replace(status, drafted=speculator.drafted, accepted=speculator.accepted) if speculator else status

    @property
    def _busy(self) -> bool:
        return bool(self._jobs) and not self._stalled

    def _load(self) -> tuple[int, int, float]:
        running = len(self.scheduler.running)
        return running, len(self._jobs) - running, self.cache.usage()

    def _step(self) -> None:
        step = self.scheduler.schedule()
        chunks = with_drafts(self.cache, step, self._plan_drafts) if self.speculator else step.chunks
        cache_tensors.apply(self.cache.commit(), self._runner.caches)
        for sequence in self.scheduler.running:
            if (sequence.status is not SequenceStatus.RUNNING or sequence.unencoded) and not self._jobs[sequence].task:
                self._start_task(sequence)
        self._stalled = not chunks
        if chunks:
            self._compute(chunks)
        for sequence in self.scheduler.running:
            self._drop_features(sequence)

    def _start_task(self, sequence: Sequence) -> None:
        """Only once a sequence runs is it known what the prefix cache spares."""
        if sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV and self._prefill:
            prompt = Prompt(list(sequence.tokens), sequence.images, sequence.boundaries, request=sequence.request)
            task = self._prefill(prompt, sequence.salt, sequence.computed)
            self._await(sequence, task, partial(self._received, sequence, len(prompt.tokens)))
        elif (image := sequence.next_unencoded) and image.start < sequence.computed + _ENCODING_AHEAD:
            self._await(sequence, self._encode(image), partial(self._encoded, sequence, image))

    def _drop_features(self, sequence: Sequence) -> None:
        """Those of images that it has passed. If it is preempted, they are encoded again."""
        features = self._jobs[sequence].features
        for image in [image for image in features if image.end <= sequence.computed]:
            del features[image]
            insort(sequence.unencoded, image, key=attrgetter("start"))

    def _received(self, sequence: Sequence, length: int, handoff: Handoff) -> None:
        # It may have been preempted meanwhile, and have come back with less. Then it asks again.
        awaited = sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV and len(sequence.tokens) == length
        if awaited and sequence.computed >= handoff.start:
            self._connector.receive(handoff, sequence)

    def _plan_drafts(self, sequences: list[Sequence]) -> dict[Sequence, int]:
        room = {sequence: self._jobs[sequence].final_length - len(sequence.tokens) - 1 for sequence in sequences}
        return self.speculator.plan(room) if self.speculator else {}

    def _compute(self, chunks: list[Chunk]) -> None:
        if self.speculator:
            self.speculator.draft(chunks)
        started, batch = time.perf_counter(), build_batch(chunks)
        hidden, logits = self._runner.forward(batch, self._embed(batch, chunks))
        seconds, drafts, row = time.perf_counter() - started, sum(chunk.drafts for chunk in chunks), 0
        self._computed += len(batch.tokens) - drafts
        events: dict[Sequence, list[Event]] = {}
        for chunk in chunks:
            own, row = slice(row, row + chunk.picks), row + chunk.picks
            # Slicing off the padding columns is what keeps them from being sampled.
            if chunk.picks and (outcome := self._use_logits(chunk, logits[own, : self._vocabulary.size], hidden[own])):
                events[chunk.sequence] = outcome
        ended = {
            sequence for sequence, (*_, last) in events.items() if not isinstance(last, Sampled) or last.finish_reason
        }
        if self.speculator:
            self.speculator.observe(chunks, ended)
            if len(batch.tokens) == len(events) + drafts:
                self.speculator.pacer.timed_step(len(chunks), drafts, seconds)
        self._watch.check(self._mapped)
        # Readers wake only now, so that they don't take the GIL in turns with the sampling.
        for sequence, sampled in events.items():
            job = self._jobs[sequence]
            results = [self._connector.send(sequence, job.handoff[0])] if job.handoff else sampled
            if sequence in ended:
                self._end(sequence)
            for result in results:
                job.deliver(result)

    def _use_logits(self, chunk: Chunk, logits: np.ndarray, hidden: np.ndarray) -> list[Event]:
        sequence, job = chunk.sequence, self._jobs[chunk.sequence]
        if sequence.scored is None:
            return self._sample(chunk, logits, hidden)
        following = sequence.tokens[chunk.start + 1 : chunk.end + 1]
        try:
            job.prompt_logprobs[chunk.start :] = map(job.sampler.score, following, logits, hidden)
        except EngineError as error:
            sequence.tokens.append(0)  # every computed token has a next
            return [error]
        sequence.scored = None if chunk.completes else chunk.end
        if not chunk.completes:
            return []
        first, *others = self._sample(chunk, logits[len(following) :], hidden[len(following) :])
        if isinstance(first, Sampled):
            first = Sampled(first.choice, first.finish_reason, first.cached_tokens, tuple(job.prompt_logprobs))
        job.prompt_logprobs.clear()
        return [first, *others]

    def _sample(self, chunk: Chunk, logits: np.ndarray, hidden: np.ndarray) -> list[Event]:
        """A draft is accepted if it is the token that is drawn, and then the logits after it can be drawn from too."""
        events = [self._advance(chunk.sequence, logits[0], hidden[0])]
        for row in range(1, 1 + chunk.drafts):
            draft = chunk.sequence.drafts[row - 1]
            if not isinstance(last := events[-1], Sampled) or last.finish_reason or last.choice.token != draft:
                break
            events.append(self._advance(chunk.sequence, logits[row], hidden[row]))
        if chunk.drafts:
            settle(self.cache, chunk, len(events) - 1)
        return events

    def _encoded(self, sequence: Sequence, image: Image, features: np.ndarray) -> None:
        self._jobs[sequence].features[image] = features
        sequence.unencoded.remove(image)

    def _embed(self, batch: Batch, chunks: list[Chunk]) -> np.ndarray:
        embedded = self._embeddings.decompress(batch.tokens)
        for chunk, begin in zip(chunks, batch.begins, strict=False):
            for image in chunk.sequence.images:
                if (first := max(chunk.start, image.start)) < (last := min(chunk.end, image.end)):
                    features = self._jobs[chunk.sequence].features[image][first - image.start : last - image.start]
                    embedded[begin + first - chunk.start :][: last - first] = features
        return embedded

    def _advance(self, sequence: Sequence, logits: np.ndarray, hidden: np.ndarray) -> Event:
        job = self._jobs[sequence]
        if job.handoff:
            sequence.tokens.append(last := job.handoff[1])
            return Sampled(Choice(last), "length")
        try:
            if job.guide:
                choice = job.sampler.sample(logits, hidden, job.guide.allowed(), job.guide.banned)
                job.guide.consume(choice.token)
            else:
                choice = job.sampler.sample(logits, hidden)
        except Exception as error:
            sequence.tokens.append(0)  # every computed token has a next
            if isinstance(error, RequestError):
                return error
            logger.exception("Sampling failed")
            return EngineError(str(error))
        sequence.tokens.append(choice.token)
        if choice.token not in job.end_tokens and len(sequence.tokens) < job.final_length:
            return Sampled(choice, None, sequence.cached or 0)
        return Sampled(choice, "stop" if choice.token in job.end_tokens else "length", sequence.cached or 0)

    def _end(self, sequence: Sequence) -> None:
        if job := self._jobs.pop(sequence, None):
            self.scheduler.remove(sequence)
            self._stalled = False
            if self.speculator:
                self.speculator.forget(sequence)
            if job.task:
                job.task.cancel()
            if job.guide:
                job.guide.close()
            if not self._jobs:
                self._leaks = self.cache.leaks()

    def _fail_all(self, error: EngineError) -> None:
        for sequence, job in list(self._jobs.items()):
            self._end(sequence)
            job.deliver(error)
        while self.cache.prefixes.evict():  # some of it was to be written by the step that failed
            pass


def _outcome(task: Future[Any]) -> Any:
    if (error := task.exception()) and not isinstance(error, RequestError):
        raise EngineError(f"{reason_for(error)}.") from error
    return task.result()
