"""A request in flight: its sequences in the engine, read as one stream of deltas."""

import asyncio
import contextlib
import dataclasses
import queue
import secrets
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from ovserve.chat.replies import Delta, Usage
from ovserve.chat.streaming.markup import MarkupParser
from ovserve.chat.streaming.reply import ReplyParser, TokenRoles
from ovserve.chat.tokenizer import Tokenizer
from ovserve.common.events import Cancel, Event, Prompt, TokenEngine
from ovserve.common.request import SamplingParams
from ovserve.errors import ContextLengthError, RequestError

_Event = tuple[int, Event]
_SILENCE_SECONDS = 10
_MOST_PROMPT_LOGPROBS = 1 << 20


class Generation:
    """A checked request. It starts when it is read, and is cancelled when its reader is closed."""

    def __init__(
        self,
        engine: TokenEngine,
        tokenizer: Tokenizer,
        prompts: list[Prompt],
        options: SamplingParams,
        markup: Callable[[], MarkupParser],
        markers: Sequence[str] = (),
        echoes: Sequence[str] = (),
    ) -> None:
        """`markers` are the chat format's. Each prompt's replies start with its entry in `echoes`, if there are any."""
        for prompt in prompts:
            if not prompt.tokens:
                raise RequestError("The prompt is empty.", "prompt")
            if len(prompt.tokens) >= engine.context_length:
                raise ContextLengthError(len(prompt.tokens), engine.context_length)
            tokenizer.check(prompt.tokens, "prompt")
        tokenizer.check(options.logit_bias, "logit_bias")
        tokenizer.check(options.stop_token_ids, "stop_token_ids")
        # An engine gets the format as a grammar. A client's own JSON may hold what a worker's messages can't.
        self.options, self.sequences = replace(options, response_format=None), len(prompts) * options.n
        self._engine_options = replace(self.options, suffix=None, bad_words=(), max_tokens=_at_least_one(options))
        self.prompt_tokens = sum(len(prompt.tokens) for prompt in prompts)
        if (entries := self.prompt_logprob_entries) > _MOST_PROMPT_LOGPROBS:
            message = f"The prompts would have {entries} logprobs, alternatives included; the most is"
            raise RequestError(f"{message} {_MOST_PROMPT_LOGPROBS}.", "logprobs" if options.echo else "prompt_logprobs")
        self._engine, request = engine, secrets.randbits(63)
        shared = [dataclasses.replace(prompt, request=request) for prompt in prompts]
        self._prompts = [prompt for prompt in shared for _ in range(options.n)]
        roles = TokenRoles(tokenizer, options, markers)
        self._parsers = [
            ReplyParser(index, tokenizer, markup(), options, roles, echoes[index // options.n] if echoes else "")
            for index in range(self.sequences)
        ]
        self._unfinished: dict[int, Cancel] = {}

    @property
    def cached_tokens(self) -> int:
        """Of the prompts whose replies have begun."""
        return sum(parser.cached_tokens for parser in self._parsers[:: self.options.n])

    @property
    def prompt_logprob_entries(self) -> int:
        alternatives = self.options.prompt_logprobs
        return 0 if alternatives is None else self.prompt_tokens * self.options.n * (1 + alternatives)

    def stream(self) -> Generator[Delta]:
        events: queue.SimpleQueue[_Event] = queue.SimpleQueue()
        with self._running(events.put):
            while self._unfinished:
                try:
                    event = events.get(timeout=0.2)  # on Windows, Ctrl-C can't interrupt a wait
                except queue.Empty:
                    continue
                if delta := self._read(*event):
                    yield delta

    async def stream_async(self, reader_timeout: float | None = None) -> AsyncGenerator[Delta]:
        """A server gives its `reader_timeout`.

        Then a task that falls that many seconds behind is cancelled, which bounds what is kept for it. And during a
        long prefill, or while other requests have their turn, there are deltas with no tokens, as clients and proxies
        give up on a silent connection.
        """
        events: asyncio.Queue[tuple[float, _Event]] = asyncio.Queue()
        loop, reader = asyncio.get_running_loop(), asyncio.current_task()

        def put(event: _Event) -> None:
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                loop.call_soon_threadsafe(events.put_nowait, (loop.time(), event))

        with self._running(put):
            while self._unfinished:
                try:
                    async with asyncio.timeout(_SILENCE_SECONDS if reader_timeout and events.empty() else None):
                        arrived, event = await events.get()
                    delta = self._read(*event)
                except TimeoutError:
                    arrived, delta = loop.time(), Delta(0)
                if delta:
                    timer = loop.call_at(arrived + reader_timeout, reader.cancel) if reader_timeout and reader else None
                    try:
                        yield delta
                    finally:
                        if timer:
                            timer.cancel()

    @contextlib.contextmanager
    def _running(self, put: Callable[[_Event], None]) -> Iterator[None]:
        def deliver(index: int, event: Event) -> None:
            put((index, event))

        try:
            for index, prompt in enumerate(self._prompts):
                reply = index % self.options.n
                self._unfinished[index] = self._engine.submit(
                    prompt, self._engine_options, reply, partial(deliver, index)
                )
            yield
        finally:
            for cancel in self._unfinished.values():
                cancel()

    def _read(self, index: int, event: Event) -> Delta | None:
        if index not in self._unfinished:  # sampled before the engine heard of a stop string
            return None
        if isinstance(event, Exception):
            raise event
        delta = self._parsers[index].feed(event, self._prompts[index].tokens)
        if delta.finish_reason:
            self._unfinished.pop(index)()
        if not self._unfinished:
            tokens = sum(parser.tokens for parser in self._parsers)
            reasoning = sum(parser.reasoning_tokens for parser in self._parsers)
            delta.usage = Usage(self.prompt_tokens, tokens, reasoning, self.cached_tokens)
        return delta


def _at_least_one(options: SamplingParams) -> int | None:
    """An engine always samples a token. For a request that wants none, the parser drops it."""
    return 1 if options.max_tokens == 0 else options.max_tokens
