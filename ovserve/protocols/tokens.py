"""Tokenizing and detokenizing, as vLLM, llama.cpp and OVMS spell them."""

from aiohttp import web
from msgspec import Struct

from ovserve.chat.model import LoadedModel
from ovserve.common.allowance import spend
from ovserve.common.request import Chat, parse
from ovserve.errors import RequestError
from ovserve.hosting.host import ModelHost
from ovserve.protocols.errors import Failure
from ovserve.protocols.http import Json, json_response, read_as, without_blocking
from ovserve.protocols.openai.routes import error_body
from ovserve.protocols.openapi import described

# A text is joined, decoded at up to four bytes a character, and written twice with its escapes.
_PIECE_BYTES, _TEXT_COPIES = 140, 12


class _Tokenize(Struct):
    model: str | None = None
    prompt: str | None = None
    content: str | None = None
    text: str | list[str] | None = None
    add_special_tokens: bool = True
    max_length: int | None = None
    pad_to_max_length: bool | None = None


class _Detokenize(Struct):
    tokens: list[int]
    model: str | None = None


class TokensAdapter:
    def __init__(self, host: ModelHost) -> None:
        self._host = host

    def routes(self) -> list[web.RouteDef]:
        tokenize = [web.post(f"{prefix}/tokenize", self._tokenize) for prefix in ("", "/v1", "/v3")]
        return [*tokenize, web.post("/detokenize", self._detokenize)]

    def error_body(self, failure: Failure) -> Json:
        return error_body(failure)

    @described("Turn a text or a chat into tokens", _Tokenize)
    async def _tokenize(self, request: web.Request) -> web.Response:
        body, asked = await read_as(request, lambda body: (body, parse(body, _Tokenize)))
        if other := next((name for name in ("max_length", "pad_to_max_length") if getattr(asked, name)), None):
            raise RequestError(f"`{other}` is not supported.", other)
        text = next((text for text in (asked.prompt, asked.content, asked.text) if text is not None), None)

        def tokenize(model: LoadedModel) -> list[int] | list[list[int]]:
            encode = model.encode if asked.add_special_tokens else model.tokenizer.encode
            if text is None:
                return model.prompt(parse(body, Chat)).tokens
            return encode(text) if isinstance(text, str) else list(map(encode, text))

        async with self._host.use(asked.model, "generation") as lease:
            tokens = await lease.read(tokenize)
        reply = {"tokens": tokens, "count": len(tokens), "max_model_len": lease.instance.worker.context_length}
        return await without_blocking(len(tokens), lambda: json_response(reply))

    @described("Turn tokens into text", _Detokenize)
    async def _detokenize(self, request: web.Request) -> web.Response:
        asked = await read_as(request, lambda body: parse(body, _Detokenize))

        def detokenize(model: LoadedModel) -> str:
            model.tokenizer.check(asked.tokens, "tokens")
            size = sum(len(model.tokenizer.spelling(token)) for token in asked.tokens)
            spend(len(asked.tokens) * _PIECE_BYTES + size * _TEXT_COPIES)
            return model.tokenizer.decode(asked.tokens)

        async with self._host.use(asked.model, "generation") as lease:
            text = await lease.read(detokenize)
        return json_response({"prompt": text, "content": text})
