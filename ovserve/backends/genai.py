"""An LLM on openvino-genai's continuous batching. It is given token ids, so text is handled as for any other."""

import itertools
import logging
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ovserve.backends.backend import GenerationBackend, Needs, choose_device
from ovserve.backends.genai_files import VOCABULARY, write_vocabulary, write_with_named_inputs
from ovserve.backends.genai_reply import GenaiReply
from ovserve.backends.genai_sizes import GenaiSizes, genai_sizes
from ovserve.backends.genai_turns import Turns
from ovserve.common.config import EngineConfig
from ovserve.common.events import Cancel, Deliver, Prompt, warm_up
from ovserve.common.manifest import (
    DETOKENIZER,
    EXPORTED_LANGUAGE_MODEL,
    EXPORTED_MODEL,
    MANIFEST,
    TextSettings,
    read_record,
)
from ovserve.common.request import SamplingParams
from ovserve.converters.source import FolderSource
from ovserve.converters.text_files import writing_text_files
from ovserve.converters.text_only import write_text_only
from ovserve.engine.grammar_tokenizer import UNSUPPORTED
from ovserve.engine.loop import StepLoop
from ovserve.engine.sequence import Sequence
from ovserve.errors import EngineError, ModelError, RequestError, reason_for
from ovserve.graphs.runtime import EXACT_PROPERTIES, ov
from ovserve.repository.derived import derived

logger = logging.getLogger(__name__)
# A mapped file that its owner overwrites would change the weights under a running model.
_UNMAPPED = {"ENABLE_MMAP": False}
_STEP_TOKENS = 256  # its own default, on any device


class GenaiBackend(GenerationBackend):
    def __init__(self, files: Path, settings: EngineConfig) -> None:
        if not find_spec("openvino_genai"):
            raise ModelError(f"{files} runs on openvino-genai; install it with the extra ovserve[genai].")
        source, self._settings = FolderSource(files), settings

        def prepare(folder: Path) -> None:
            with writing_text_files(source, folder) as text:
                text.write(folder)
                if source.has(EXPORTED_LANGUAGE_MODEL):
                    write_text_only(files, folder)
                else:
                    write_with_named_inputs(files, folder)
            write_vocabulary(folder)

        self.text_folder = derived(source, "genai-vocabulary", prepare)
        self._folder = self.text_folder if (self.text_folder / EXPORTED_MODEL).is_file() else files
        self._weights = (self._folder / EXPORTED_MODEL).with_suffix(".bin")
        self._source = source
        self._sizes: GenaiSizes | None = None
        self._device, self._gpu = choose_device(settings.device)

    def needs(self, ram: int) -> Needs:
        return Needs.of_weights(self._weights.stat().st_size, self._gpu, self._sized(ram).cache_gib << 30)

    def start(self, ram: int, *, on_gpu: int = 0) -> "GenaiEngine":
        import openvino_genai as genai

        settings, scheduler = self._settings, genai.SchedulerConfig()
        context, scheduler.cache_size = self._sized(ram)
        scheduler.enable_prefix_caching = settings.prefix_cache
        step_tokens = settings.step_tokens or _STEP_TOKENS
        scheduler.max_num_seqs, scheduler.max_num_batched_tokens = settings.max_sequences, step_tokens
        properties = {"INFERENCE_NUM_THREADS": settings.threads} if settings.threads and self._device == "CPU" else {}
        exact = EXACT_PROPERTIES | {"KV_CACHE_PRECISION": "f32"}
        try:
            pipeline = genai.ContinuousBatchingPipeline(
                *(self._folder, genai.Tokenizer(self.text_folder / VOCABULARY), scheduler, self._device),
                **(properties | _UNMAPPED | (exact if settings.exact else {}) | settings.plugin_config),
            )
        except RuntimeError as error:
            raise ModelError(f"openvino-genai can't load {self._folder} ({reason_for(error)}).") from error
        ends = read_record(self.text_folder / MANIFEST, TextSettings).vocabulary.end_tokens
        has_vocabulary = (self.text_folder / VOCABULARY / DETOKENIZER).is_file()
        # Prompts need a part of each step.
        places = min(settings.max_sequences, max(1, step_tokens * 3 // 4))
        engine = GenaiEngine(genai, pipeline, context, set(ends), has_vocabulary, places)
        if settings.prefix_cache:  # which it shares among all requests
            engine.lacks |= {"cache_salt"}
        warm_up(engine, self._folder)
        logger.info("%s runs on openvino-genai, on %s: a context of %d tokens", self._folder, self._device, context)
        return engine

    def _sized(self, ram: int) -> GenaiSizes:
        """A server first asks with all of its RAM, and that fixes them."""
        self._sizes = self._sizes or genai_sizes(self._source, self._settings, ram, self._gpu)
        return self._sizes


@dataclass
class _Job:
    reply: GenaiReply
    deliver: Deliver
    handle: Any = None


class GenaiEngine(StepLoop):
    # Its logprobs are those after truncation, and have no alternatives.
    lacks = frozenset({"logit_bias", "logprobs", "prompt_logprobs", "bad_words", "repetition_window", "lark"})

    def __init__(
        self, genai: Any, pipeline: Any, context_length: int, end_tokens: set[int], has_vocabulary: bool, places: int
    ) -> None:
        self.context_length, self._takes_grammars = context_length, has_vocabulary and bool(end_tokens)
        self._genai, self._pipeline, self._end_tokens = genai, pipeline, end_tokens
        self._jobs: dict[Sequence, _Job] = {}
        self._turns = Turns(places, self._request, self._withdraw)
        self._numbers = itertools.count()
        self._scheduled, self._cache_usage = 0, 0.0
        super().__init__()

    def submit(self, prompt: Prompt, options: SamplingParams, index: int, deliver: Deliver) -> Cancel:
        job = _Job(GenaiReply(prompt, options, index, self.context_length, self._end_tokens), deliver)
        sequence = Sequence(job.reply.tokens, request=prompt.request)

        def add() -> None:
            self._jobs[sequence] = job
            self._turns.add(sequence, pinned=bool(prompt.constraint))

        if prompt.constraint and not self._takes_grammars:
            deliver(RequestError(UNSUPPORTED, prompt.constraint.field))
        else:
            self._admit(add)
        return partial(self._between_steps, partial(self._end, sequence))

    def _request(self, sequence: Sequence) -> None:
        self._withdraw(sequence)
        job = self._jobs[sequence]
        tokens, config = ov.Tensor(np.array([job.reply.tokens], np.int64)), job.reply.config(self._genai)
        try:
            job.handle = self._pipeline.add_request(next(self._numbers), tokens, config)
        except RuntimeError as error:
            job.deliver(EngineError(f"openvino-genai refused the request: {reason_for(error)}."))
            self._end(sequence)

    def _withdraw(self, sequence: Sequence) -> None:
        if (job := self._jobs[sequence]).handle:
            job.handle.cancel()
            job.handle = None

    @property
    def _busy(self) -> bool:
        # A cancelled request's blocks are freed by the next step.
        return bool(self._jobs) or (not self._faulted and self._pipeline.has_non_finished_requests())

    def _step(self) -> None:
        self._turns.schedule(self._cache_usage)
        self._pipeline.step()
        metrics = self._pipeline.get_metrics()
        self._scheduled, self._cache_usage = metrics.scheduled_requests, metrics.cache_usage / 100
        for sequence in list(self._turns.running):
            self._read(sequence, self._jobs[sequence])

    def _read(self, sequence: Sequence, job: _Job) -> None:
        while job.handle.can_read():
            for token in (token for output in job.handle.read().values() for token in output.generated_ids):
                events, goes_on_anew = job.reply.take(token)
                self._turns.advanced(sequence)
                for event in events:
                    job.deliver(event)
                if events and events[-1].finish_reason:
                    return self._end(sequence)
                if goes_on_anew:
                    return self._request(sequence)
        if job.handle.get_status() != self._genai.GenerationStatus.RUNNING:
            job.deliver(EngineError("The request doesn't fit in openvino-genai's cache; raise --cache-limit."))
            self._end(sequence)
        return None

    def _end(self, sequence: Sequence) -> None:
        if sequence in self._jobs:
            self._withdraw(sequence)
            self._turns.remove(sequence)
            del self._jobs[sequence]

    def _fail_all(self, error: EngineError) -> None:
        for sequence, job in list(self._jobs.items()):
            self._end(sequence)
            job.deliver(error)

    def _load(self) -> tuple[int, int, float]:
        running = min(self._scheduled, count := len(self._jobs))
        return running, count - running, self._cache_usage * bool(count)
