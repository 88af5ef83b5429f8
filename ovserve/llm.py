"""The Python API."""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from functools import cached_property
from os import PathLike
from typing import Any, Self

from ovserve.backends.backend import GenerationBackend
from ovserve.backends.opening import open_backend
from ovserve.chat.generation import Generation
from ovserve.chat.model import LoadedModel
from ovserve.chat.replies import Completion, Delta, collect
from ovserve.common.config import EngineConfig, EngineName, ModelConfig, parse_size
from ovserve.common.request import Chat, parse
from ovserve.errors import EngineError, ModelError
from ovserve.repository.repository import Repository
from ovserve.system import forks
from ovserve.system.machine import usable_memory
from ovserve.system.threads import ThreadPool

# A string stands for one message from the user.
Messages = str | Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int]


class _Handle:
    def __init__(
        self,
        model: str | PathLike[str],
        repo: str | PathLike[str] | None = None,
        device: str = "AUTO",
        *,
        context_length: int | None = None,
        memory_limit: int | str | None = None,
        max_sequences: int = EngineConfig.max_sequences,
        threads: int | None = None,
        exact: bool = False,
        engine: EngineName = "auto",
        cache_limit: int | str | None = None,
        prefix_cache: bool = True,
        speculation: bool = True,
        image_pixels: int = EngineConfig.image_pixels,
    ) -> None:
        """Load `model`: a name in the repository, or a Hugging Face id or a folder, which is pulled if need be."""
        forks.require_own_threads()
        ram, caches = (parse_size(size) if isinstance(size, str) else size for size in (memory_limit, cache_limit))
        config = ModelConfig.of(
            device=device,
            context_length=context_length,
            memory_limit=ram,
            max_sequences=max_sequences,
            threads=threads,
            exact=exact,
            engine=engine,
            cache_limit=caches,
            prefix_cache=prefix_cache,
            speculation=speculation,
            image_pixels=image_pixels,
        )
        backend = open_backend(Repository(repo).resolve(str(model), engine), config)
        if not isinstance(backend, GenerationBackend):
            raise ModelError(f"{model} is a model for {backend.task}, not for generation.")
        started = backend.start(usable_memory(ram))
        self._loaded: LoadedModel | None = LoadedModel(backend.text_folder, started, config.generation)
        self._owner = forks.Owner(self, self._loaded.close)

    @property
    def context_length(self) -> int:
        return self._model.engine.context_length

    @property
    def _model(self) -> LoadedModel:
        self._check_process()
        if self._loaded is None:
            raise EngineError("The model is closed.")
        return self._loaded

    def _close(self) -> None:
        self._loaded = None
        self._owner.close()

    def _check_process(self) -> None:
        if not self._owner.is_here:
            raise EngineError(forks.INHERITED_MODEL)

    def _chat(self, messages: Messages, options: dict[str, Any]) -> Generation:
        listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        fields = {name: options.pop(name) for name in Chat.__struct_fields__ if name in options}
        return self._model.chat(parse({"messages": listed} | fields, Chat), options)

    def _complete(self, prompt: Prompt, options: dict[str, Any]) -> Generation:
        return self._model.complete([prompt] if isinstance(prompt, str) else [parse(prompt, list[int])], options)


class LLM(_Handle):
    """A loaded model. Calls from many threads are batched together.

    The options of every call are the fields of `ovserve.common.request.SamplingParams`, and for chats those of `Chat`.
    """

    def chat(self, messages: Messages, **options: Any) -> Completion:
        return collect(self.stream(messages, **options))

    def stream(self, messages: Messages, **options: Any) -> Generator[Delta]:
        """Closing the stream, or dropping it, cancels the request."""
        yield from self._stream(self._chat(messages, options))

    def complete(self, prompt: Prompt, **options: Any) -> Completion:
        """Continue a text or a list of token ids, with no chat template."""
        return collect(self.stream_completion(prompt, **options))

    def stream_completion(self, prompt: Prompt, **options: Any) -> Generator[Delta]:
        yield from self._stream(self._complete(prompt, options))

    def close(self) -> None:
        """Free the model. Requests still running end with an `EngineError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream(self, generation: Generation) -> Generator[Delta]:
        with closing(generation.stream()) as deltas:
            for delta in deltas:
                yield delta
                self._check_process()


class AsyncLLM(_Handle):
    """`LLM` for asyncio. Cancelling a task cancels its request. The constructor blocks while it loads."""

    async def chat(self, messages: Messages, **options: Any) -> Completion:
        return collect([delta async for delta in self.stream(messages, **options)])

    def stream(self, messages: Messages, **options: Any) -> AsyncGenerator[Delta]:
        return self._stream(lambda: self._chat(messages, options))

    async def complete(self, prompt: Prompt, **options: Any) -> Completion:
        return collect([delta async for delta in self.stream_completion(prompt, **options)])

    def stream_completion(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Delta]:
        return self._stream(lambda: self._complete(prompt, options))

    async def close(self) -> None:
        if self._owner.is_here:
            await asyncio.wrap_future(self._threads.submit(self._close))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @cached_property
    def _threads(self) -> ThreadPool:
        """The event loop's own pool refuses work once the main thread has returned."""
        return ThreadPool(min(32, (os.cpu_count() or 1) + 4), "ovserve-prompts")

    async def _stream(self, prepare: Callable[[], Generation]) -> AsyncGenerator[Delta]:
        self._check_process()  # the pool's threads may be gone too
        generation = await asyncio.wrap_future(self._threads.submit(prepare))
        async with aclosing(generation.stream_async()) as deltas:
            async for delta in deltas:
                yield delta
                self._check_process()
