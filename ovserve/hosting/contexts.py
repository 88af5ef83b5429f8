"""The context that a request will get, whether or not its model is loaded. Once advertised, it is kept to."""

import asyncio
import logging
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from threading import Lock

import msgspec

from ovserve.backends.encoder_context import encoder_context
from ovserve.backends.genai_sizes import genai_sizes
from ovserve.backends.opening import is_native, task_of
from ovserve.catalog.scanning import Candidate
from ovserve.common.config import EngineConfig, ModelConfig
from ovserve.converters.source import FolderSource
from ovserve.hosting.model_budget import ModelBudget
from ovserve.placement.contexts import steady_context
from ovserve.placement.gpus import Gpu
from ovserve.placement.sizes import ModelSize, estimate_folder

logger = logging.getLogger(__name__)
_PROBE_SECONDS = 30
_probing = Lock()


@dataclass
class _Advertised:
    shared: bool
    tokens: int | None = None
    size: ModelSize | None = None


class Contexts:
    def __init__(self, model_budget: ModelBudget) -> None:
        self._model_budget, self._advertised = model_budget, dict[Candidate, _Advertised]()

    def config(self, candidate: Candidate) -> ModelConfig:
        """The one to load it with."""
        advertised, asked = self._advertised_for(candidate), candidate.config.generation
        if asked.context_length and not asked.context_ceiling:
            return candidate.config
        tokens = advertised.tokens or asked.context_length
        return candidate.config.updated(context_length=tokens, context_ceiling=True, shares_memory=advertised.shared)

    def loaded(self, candidate: Candidate, tokens: int) -> None:
        advertised = self._advertised_for(candidate)
        if 0 < tokens < (advertised.tokens or 0):
            logger.warning(
                "%s has memory for %d tokens of context, not %d.", candidate.version, tokens, advertised.tokens
            )
        advertised.tokens = tokens or advertised.tokens

    async def forecast(self, candidate: Candidate) -> int | None:
        """For a load now. It is less than was advertised only if other programs have taken the memory for that."""
        advertised, config = self._advertised_for(candidate), self.config(candidate)
        with suppress(Exception):  # its load will say what is wrong, and other models are listed with it
            tokens = await asyncio.to_thread(_forecast, candidate, config, advertised, self._model_budget.total)
            advertised.tokens = advertised.tokens or tokens
            return tokens and min(tokens, advertised.tokens or tokens)
        return advertised.tokens

    def keep(self, candidates: list[Candidate]) -> None:
        self._advertised = {
            candidate: self._advertised[candidate] for candidate in self._advertised.keys() & candidates
        }

    def _advertised_for(self, candidate: Candidate) -> _Advertised:
        """One that took all the memory lapses when there is another model to share with."""
        if not (advertised := self._advertised.get(candidate)) or advertised.shared < self._model_budget.shared:
            advertised = self._advertised[candidate] = _Advertised(self._model_budget.shared)
        return advertised


def _forecast(candidate: Candidate, config: ModelConfig, advertised: _Advertised, ram: int) -> int | None:
    engine = config.generation
    if not advertised.size:
        version = candidate.version
        if (task := task_of(version, config)) == "tensors":
            return None
        source = FolderSource(version.files)
        if task != "generation":
            return encoder_context(source, config.encoder)
        if not is_native(version, engine):
            return genai_sizes(source, engine, ram, _gpu_of(engine)).context_length
        advertised.size = estimate_folder(source, version.origin.precision if version.origin else None)
    return steady_context(advertised.size, engine, ram, _gpu_of(engine))


def _gpu_of(settings: EngineConfig) -> Gpu | None:
    with _probing:
        return None if settings.device == "CPU" else _probe(settings.device)


@cache
def _probe(device: str) -> Gpu | None:
    """In a process of its own, as a driver would keep its memory, and the GPU awake, for the server's life."""
    command = [sys.executable, "-P", "-m", "ovserve.placement.gpus", device]
    with suppress(subprocess.SubprocessError, ValueError):  # then a load won't have the GPU either
        found = subprocess.run(command, input=b"", capture_output=True, timeout=_PROBE_SECONDS, check=True).stdout
        return msgspec.json.decode(found.rpartition(b"\0")[2], type=Gpu)
    return None
