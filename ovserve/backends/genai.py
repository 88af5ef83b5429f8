"""An LLM on openvino-genai's continuous batching. It is given token ids, so text is handled as for any other."""

import itertools
import logging
import secrets
import shutil
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ovserve.backends.backend import Needs, choose_device
from ovserve.converters.manifest import (
    CONFIG,
    EXPORTED_LANGUAGE_MODEL,
    EXPORTED_MODEL,
    MANIFEST,
    TOKENIZER,
    Task,
    TextSettings,
    read_record,
)
from ovserve.converters.source import FolderSource
from ovserve.converters.text_files import writing_text_files
from ovserve.converters.text_only import write_text_only
from ovserve.converters.text_settings import read_context_length
from ovserve.engine.events import Cancel, Choice, Deliver, Prompt, Sampled, warm_up
from ovserve.engine.loop import StepLoop
from ovserve.errors import EngineError, ModelError
from ovserve.graphs.errors import reason_for
from ovserve.graphs.runtime import EXACT_PROPERTIES, ov
from ovserve.repository.derived import derived
from ovserve.request import GREEDY_BELOW, Options
from ovserve.settings import Settings

logger = logging.getLogger(__name__)
# A mapped file that its owner overwrites would change the weights under a running model.
_UNMAPPED = {"ENABLE_MMAP": False}
_UNSTATED_CONTEXT = 2048
_OWN_TOKENIZER = "tokenizer"


class GenaiBackend:
    task: Task = "generation"

    def __init__(self, files: Path, settings: Settings) -> None:
        if not find_spec("openvino_genai"):
            raise ModelError(f"{files} runs on openvino-genai; install it with the extra ovserve[genai].")
        source, self._settings = FolderSource(files), settings

        def prepare(folder: Path) -> None:
            with writing_text_files(source, folder) as text:
                text.write(folder)
                if source.has(EXPORTED_LANGUAGE_MODEL):
                    write_text_only(files, folder)
            # It insists on a tokenizer, though it never needs one, and it can't run our detokenizer.
            (folder / _OWN_TOKENIZER).mkdir()
            for suffix in (".xml", ".bin"):
                shutil.copy((folder / TOKENIZER).with_suffix(suffix), folder / _OWN_TOKENIZER)

        self._text = derived(source, "genai", prepare)
        self.text_folder: Path | None = self._text
        self._folder = self._text if source.has(EXPORTED_LANGUAGE_MODEL) else files
        self._weights = (self._folder / EXPORTED_MODEL).with_suffix(".bin")
        self._device, self._gpu = choose_device(settings.device)

    def needs(self, ram: int) -> Needs:
        return Needs.of_weights(self._weights.stat().st_size, self._gpu, self._cache_gib(ram) << 30)

    def start(self, ram: int, *, on_gpu: int = 0) -> "GenaiEngine":
        import openvino_genai as genai

        settings, scheduler = self._settings, genai.SchedulerConfig()
        scheduler.cache_size, scheduler.enable_prefix_caching = self._cache_gib(ram), settings.prefix_cache
        scheduler.max_num_seqs, scheduler.max_num_batched_tokens = settings.max_sequences, settings.step_tokens
        properties = {"INFERENCE_NUM_THREADS": settings.threads} if settings.threads and self._device == "CPU" else {}
        exact = EXACT_PROPERTIES | {"KV_CACHE_PRECISION": "f32"}
        context = self._context_length()
        try:
            pipeline = genai.ContinuousBatchingPipeline(
                *(self._folder, genai.Tokenizer(self._text / _OWN_TOKENIZER), scheduler, self._device),
                **(properties | _UNMAPPED | (exact if settings.exact else {}) | settings.plugin_config),
            )
        except RuntimeError as error:
            raise ModelError(f"openvino-genai can't load {self._folder} ({reason_for(error)}).") from error
        ends = read_record(self._text / MANIFEST, TextSettings).vocabulary.end_tokens
        engine = GenaiEngine(genai, pipeline, context, set(ends))
        warm_up(engine, self._folder)
        logger.info("%s runs on openvino-genai, on %s: a context of %d tokens", self._folder, self._device, context)
        return engine

    def _cache_gib(self, ram: int) -> int:
        """Left to itself, its cache grows without limit."""
        spare = (self._gpu.memory if self._gpu else ram) - 2 * self._weights.stat().st_size
        return max(1, (self._settings.cache_limit or min(spare // 4, 4 << 30)) >> 30)

    def _context_length(self) -> int:
        stated, asked = read_context_length(read_record(self._text / CONFIG, dict)), self._settings.context_length
        if stated and asked and asked > stated:
            raise ModelError(f"The context length {asked} is more than the model's {stated}.")
        return asked or stated or _UNSTATED_CONTEXT


@dataclass
class _Job:
    handle: Any
    deliver: Deliver


class GenaiEngine(StepLoop):
    # Its logprobs are those after truncation, and have no alternatives.
    lacks = frozenset({"logit_bias", "logprobs", "response_format", "tool_choice"})

    def __init__(self, genai: Any, pipeline: Any, context_length: int, end_tokens: set[int]) -> None:
        self.context_length = context_length
        self._genai, self._pipeline, self._end_tokens = genai, pipeline, end_tokens
        self._jobs: dict[int, _Job] = {}
        self._numbers = itertools.count()
        self._scheduled, self._cache_usage = 0, 0.0
        super().__init__()

    def submit(self, prompt: Prompt, options: Options, index: int, deliver: Deliver) -> Cancel:
        number, config = next(self._numbers), self._config(options, index, self.context_length - len(prompt.tokens))

        def add() -> None:
            try:
                handle = self._pipeline.add_request(number, ov.Tensor(np.array([prompt.tokens], np.int64)), config)
            except RuntimeError as error:
                return deliver(EngineError(f"openvino-genai refused the request: {reason_for(error)}."))
            self._jobs[number] = _Job(handle, deliver)
            return None

        self._admit(add)
        return partial(self._between_steps, partial(self._end, number))

    def _config(self, options: Options, index: int, room: int) -> Any:
        config = self._genai.GenerationConfig(max_new_tokens=min(options.max_tokens or room, room))
        config.do_sample = options.temperature >= GREEDY_BELOW and options.top_p > 0 and options.min_p < 1
        if config.do_sample:
            config.temperature, config.top_p, config.min_p = options.temperature, options.top_p, options.min_p
            config.top_k = options.top_k if options.top_k > 0 else config.top_k
            config.rng_seed = secrets.randbits(32) if options.seed is None else hash((options.seed, index)) % 2**32
        for name in ("presence_penalty", "frequency_penalty", "repetition_penalty", "ignore_eos"):
            setattr(config, name, getattr(options, name))
        if self._end_tokens:
            config.stop_token_ids, config.eos_token_id = self._end_tokens, min(self._end_tokens)
        return config

    @property
    def _busy(self) -> bool:
        # A cancelled request's blocks are freed by the next step.
        return bool(self._jobs) or (not self._faulted and self._pipeline.has_non_finished_requests())

    def _step(self) -> None:
        self._pipeline.step()
        metrics = self._pipeline.get_metrics()
        self._scheduled, self._cache_usage = metrics.scheduled_requests, metrics.cache_usage / 100
        for number, job in list(self._jobs.items()):
            events = []
            while job.handle.can_read():
                for output in job.handle.read().values():
                    events += [Sampled(Choice(token), None) for token in output.generated_ids]
                    if events and (reason := output.finish_reason.name) != "NONE":
                        events[-1] = Sampled(events[-1].choice, "stop" if reason == "STOP" else "length")
            for event in events:
                job.deliver(event)
            if events and events[-1].finish_reason:
                self._end(number)
            elif job.handle.get_status() != self._genai.GenerationStatus.RUNNING:
                job.deliver(EngineError("The request doesn't fit in openvino-genai's cache; raise --cache-limit."))
                self._end(number)

    def _end(self, number: int) -> None:
        if job := self._jobs.pop(number, None):
            job.handle.cancel()

    def _fail_all(self, error: EngineError) -> None:
        for number, job in list(self._jobs.items()):
            self._end(number)
            job.deliver(error)

    def _load(self) -> tuple[int, int, float]:
        running = min(self._scheduled, count := len(self._jobs))
        return running, count - running, self._cache_usage * bool(count)
