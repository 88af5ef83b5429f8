"""OpenAI's embeddings, and reranking as Cohere and OVMS spell it."""

import base64
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from ovserve.backends.encoder_calls import embedding_inputs, rerank_inputs
from ovserve.common.request import parse
from ovserve.errors import RequestError
from ovserve.hosting.host import ModelHost
from ovserve.protocols.http import Json, without_blocking

_Count = Annotated[int, Meta(ge=1, le=2**31)]


class Embedding(Struct):
    input: str | list[Any]
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: _Count | None = None
    truncate: bool | None = None


class _Document(Struct):
    text: str


class Rerank(Struct):
    query: str
    documents: list[str | _Document]
    model: str | None = None
    top_n: _Count | None = None
    return_documents: bool | None = None


async def embed(host: ModelHost, body: Json) -> Json:
    request = parse(body, Embedding)
    texts = [request.input] if isinstance(request.input, str) else request.input
    if not all(isinstance(text, str) for text in texts):
        # LangChain sends the ids of OpenAI's tokenizer, which would give wrong vectors without a sign.
        advice = "with LangChain, set check_embedding_ctx_length=False"
        raise RequestError(f"`input` must be text, not token ids; {advice}.", "input")
    async with host.use(request.model, "embeddings") as lease:
        outputs = await lease.call(embedding_inputs(texts, request.truncate, request.dimensions))
    write = _base64 if request.encoding_format == "base64" else _floats
    vectors, tokens = outputs["embedding"].array(), sum(outputs["num_input_tokens"].values())
    written = await without_blocking(vectors.nbytes, lambda: list(map(write, vectors)))
    return {
        "object": "list",
        "model": request.model or lease.version.name,
        "data": [{"object": "embedding", "index": n, "embedding": vector} for n, vector in enumerate(written)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


async def rerank(host: ModelHost, body: Json) -> Json:
    request = parse(body, Rerank)
    texts = [document if isinstance(document, str) else document.text for document in request.documents]
    async with host.use(request.model, "rerank") as lease:
        outputs = await lease.call(rerank_inputs(request.query, texts))
    ranked = sorted(enumerate(outputs["scores"].values()), key=lambda scored: -scored[1])[: request.top_n]
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if request.return_documents else {})
        for index, score in ranked
    ]
    usage = {"total_tokens": sum(outputs["num_input_tokens"].values())}
    return {"model": request.model or lease.version.name, "results": results, "usage": usage}


def _floats(vector: np.ndarray) -> object:
    """As text already, so that the whole reply is only joined on the event loop."""
    return msgspec.Raw(msgspec.json.encode(vector.tolist()))


def _base64(vector: np.ndarray) -> object:
    return base64.b64encode(vector.tobytes()).decode()
