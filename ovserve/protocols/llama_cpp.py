"""llama.cpp's route for fill-in-the-middle, which editors' plugins call."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from ovserve.chat.generation import Generation
from ovserve.chat.model import LoadedModel
from ovserve.chat.replies import Delta
from ovserve.common.request import parse
from ovserve.common.sampling import Sampling
from ovserve.hosting.host import ModelHost
from ovserve.protocols.errors import Failure
from ovserve.protocols.fields import NO_LOGPROBS, read_fields
from ovserve.protocols.http import KEEP_ALIVE, Json, event, json_response, read_as, stream_response
from ovserve.protocols.openai.routes import error_body
from ovserve.protocols.openapi import described

_OWN = ("input_prefix", "input_suffix", "prompt", "input_extra", "n_indent", "t_max_predict_ms", "response_fields")


class _File(Struct):
    text: str
    filename: str = "untitled"


class _Infill(Struct):
    input_prefix: str
    input_suffix: str
    prompt: str | None = None  # the line so far, after the prefix
    input_extra: Annotated[list[_File], Meta(max_length=1024)] | None = None
    model: str | None = None
    stream: bool | None = None
    n_predict: int | None = None
    n_indent: Annotated[int, Meta(ge=0, le=4096)] | None = None
    t_max_predict_ms: Annotated[float, Meta(le=1e12)] | None = None
    response_fields: Annotated[list[str], Meta(max_length=256)] | None = None


@dataclass
class _Suggestion:
    """One reply. It ends before a line that leaves the block, or with the first line after its time is up."""

    indent: int
    seconds: float
    pieces: list[str] = field(default_factory=list)
    tokens: int = 0
    ending: Json | None = None
    _margin: str | None = None  # white space at the start of a line, held back until its depth is known

    def feed(self, delta: Delta, elapsed: float) -> str:
        self.tokens, text = self.tokens + len(delta.tokens), ""
        for character in delta.text:
            if self._margin is not None and character in " \t\r":
                self._margin += character
            elif self._margin is not None and character != "\n" and len(self._margin) < self.indent:
                self.ending = {"stop_type": "limit"}
                break
            else:
                text += (self._margin or "") + character
                self._margin = "" if character == "\n" else None
                if character == "\n" and 0 < self.seconds < elapsed:
                    self.ending = {"stop_type": "limit"}
                    break
        if delta.finish_reason and not self.ending:
            reason = "limit" if delta.finish_reason == "length" else "word" if delta.stop_string else "eos"
            text, self.ending = (
                text + (self._margin or ""),
                {"stop_type": reason, "stopping_word": delta.stop_string or ""},
            )
        self.pieces.append(text)
        return text


class LlamaCppAdapter:
    def __init__(self, host: ModelHost) -> None:
        self._host = host

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/infill", self._infill)]

    def error_body(self, failure: Failure) -> Json:
        return error_body(failure)

    @described("Fill in the text between a prefix and a suffix", Sampling, _Infill)
    async def _infill(self, request: web.Request) -> web.StreamResponse:
        asked, options = await read_as(request, _read)

        async def events() -> AsyncGenerator[bytes]:
            async with aclosing(self._results(asked, options)) as results:
                async for result in results:
                    yield event(result) if result else KEEP_ALIVE

        if asked.stream:
            return await stream_response(request, events(), lambda failure: event(self.error_body(failure)))
        finals = {result["index"]: result async for result in self._results(asked, options) if result.get("stop")}
        whole = [_selected(finals[index], asked.response_fields) for index in sorted(finals)]
        return json_response(whole if len(whole) > 1 else whole[0])

    async def _results(self, asked: _Infill, options: Json) -> AsyncGenerator[Json]:
        """Each reply's pieces, and then its summary. An empty one says that the prompt is still in prefill."""

        def prepare(model: LoadedModel) -> Generation:
            files = [(file.filename, file.text) for file in asked.input_extra or []]
            prefix = asked.input_prefix + (asked.prompt or "")
            return model.complete([prefix], options | {"suffix": asked.input_suffix}, files)

        async with self._host.generate(asked.model or None, prepare) as run:
            arrived, first, generation = time.monotonic(), 0.0, run.generation
            limits = asked.n_indent or 0, (asked.t_max_predict_ms or 0) / 1000
            unfinished = {index: _Suggestion(*limits) for index in range(generation.sequences)}
            async for delta in run.deltas:
                if not (delta.tokens or delta.finish_reason):
                    yield {}
                elif suggestion := unfinished.get(delta.index):
                    first = first or time.monotonic()
                    if text := suggestion.feed(delta, elapsed := time.monotonic() - first):
                        yield {"index": delta.index, "content": text, "stop": False}
                    if suggestion.ending:
                        summary = _summary(generation, suggestion.tokens, first - arrived, elapsed) | suggestion.ending
                        content = "" if asked.stream else "".join(suggestion.pieces)
                        yield summary | {"index": delta.index, "content": content, "model": run.version.name}
                        del unfinished[delta.index]
                if not unfinished:
                    return


def _read(body: Json) -> tuple[_Infill, Json]:
    return parse(body, _Infill), read_fields(body, _OWN, (*NO_LOGPROBS, "echo")).options


def _summary(generation: Generation, tokens: int, prompt_seconds: float, reply_seconds: float) -> Json:
    timings: Json = {"cache_n": (cached := generation.cached_tokens)}
    spans = ("prompt", generation.prompt_tokens - cached, prompt_seconds), ("predicted", tokens, reply_seconds)
    for name, count, seconds in spans:
        timings |= {f"{name}_n": count, f"{name}_ms": 1000 * seconds, f"{name}_per_second": seconds and count / seconds}
    counts = {"tokens_evaluated": generation.prompt_tokens, "tokens_predicted": tokens}
    counts["tokens_cached"] = generation.prompt_tokens + tokens  # as llama.cpp has it: those now in its cache
    return {"stop": True, "stopping_word": "", "truncated": False, "timings": timings} | counts


def _selected(result: Json, paths: list[str] | None) -> Json:
    """A field inside another keeps its whole path as its name."""
    flat = result | {f"timings/{name}": value for name, value in result["timings"].items()}
    return {path: flat[path] for path in paths if path in flat} if paths else result
