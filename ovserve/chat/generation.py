"""A request in flight: its sequences in the engine, read as one stream of deltas."""

import asyncio
import contextlib
import queue
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from functools import partial

from ovserve.chat.parser import ReplyParser
from ovserve.chat.replies import Delta, Usage
from ovserve.chat.tokenizer import Tokenizer
from ovserve.engine.events import Cancel, Sampled, TokenEngine
from ovserve.errors import ContextLengthError, EngineError, RequestError
from ovserve.request import Options

_Event = tuple[int, Sampled | EngineError]


class Generation:
    """A checked request. It starts when it is read, and is cancelled when its reader is closed."""

    def __init__(
        self, engine: TokenEngine, tokenizer: Tokenizer, prompts: list[list[int]], options: Options, *, chat: bool
    ) -> None:
        for prompt in prompts:
            _check(prompt, options, engine.context_length, tokenizer.vocabulary.size)
        if lacking := [name for name in sorted(engine.lacks) if getattr(options, name) not in (None, {})]:
            raise RequestError(f"`{lacking[0]}` is not supported on openvino-genai, which runs this model.", lacking[0])
        self.options, self.sequences = options, len(prompts) * options.n
        self._engine = engine
        self.prompt_tokens = sum(map(len, prompts))
        self._prompts = [prompt for prompt in prompts for _ in range(options.n)]
        self._parsers = [
            ReplyParser(index, tokenizer, options.stop_strings, prompt if chat else None)
            for index, prompt in enumerate(self._prompts)
        ]
        self._unfinished: dict[int, Cancel] = {}

    def stream(self) -> Generator[Delta]:
        events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        with self._running(events.put):
            while self._unfinished:
                if delta := self._read(*events.get()):
                    yield delta

    async def stream_async(self, patience: float | None = None) -> AsyncGenerator[Delta]:
        """A task that falls `patience` seconds behind the model is cancelled, which bounds what is kept for it."""
        events: asyncio.Queue[tuple[float, _Event]] = asyncio.Queue()
        loop, reader = asyncio.get_running_loop(), asyncio.current_task()

        def put(event: _Event) -> None:
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                loop.call_soon_threadsafe(events.put_nowait, (loop.time(), event))

        with self._running(put):
            while self._unfinished:
                arrived, event = await events.get()
                if delta := self._read(*event):
                    timer = loop.call_at(arrived + patience, reader.cancel) if patience and reader else None
                    try:
                        yield delta
                    finally:
                        if timer:
                            timer.cancel()

    @contextlib.contextmanager
    def _running(self, put: Callable[[_Event], None]) -> Iterator[None]:
        def deliver(index: int, event: Sampled | EngineError) -> None:
            put((index, event))

        try:
            for index, prompt in enumerate(self._prompts):
                reply = index % self.options.n
                self._unfinished[index] = self._engine.submit(prompt, self.options, reply, partial(deliver, index))
            yield
        finally:
            for cancel in self._unfinished.values():
                cancel()

    def _read(self, index: int, event: Sampled | EngineError) -> Delta | None:
        if index not in self._unfinished:  # sampled before the engine heard of a stop string
            return None
        if isinstance(event, EngineError):
            raise event
        delta = self._parsers[index].feed(event)
        if delta.finish_reason:
            self._unfinished.pop(index)()
        if not self._unfinished:
            tokens = sum(parser.tokens for parser in self._parsers)
            delta.usage = Usage(self.prompt_tokens, tokens, sum(parser.reasoning_tokens for parser in self._parsers))
        return delta


def _check(prompt: list[int], options: Options, context_length: int, vocabulary: int) -> None:
    if not prompt:
        raise RequestError("The prompt is empty.", "prompt")
    if len(prompt) >= context_length:
        raise ContextLengthError(len(prompt), context_length)
    for field, tokens in (("prompt", prompt), ("logit_bias", options.logit_bias)):
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise RequestError(f"Token ids in `{field}` must be from 0 to {vocabulary - 1}.", field)
