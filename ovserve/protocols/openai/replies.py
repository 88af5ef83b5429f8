"""Writes replies and deltas as OpenAI's choices."""

from collections import Counter

from ovserve.chat.replies import CallDelta, Completion, Delta, Logprob, Reply, Usage
from ovserve.common.request import SamplingParams
from ovserve.protocols.http import Json


def usage(counts: Usage) -> Json:
    return {
        "prompt_tokens": counts.prompt_tokens,
        "completion_tokens": counts.completion_tokens,
        "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
    }


class ChatChoices:
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, options: SamplingParams) -> None:
        self._logprobs = options.logprobs is not None
        self._begun: set[int] = set()

    def whole(self, completion: Completion) -> Json:
        choices = [self._choice(n, reply) | {"message": reply.message} for n, reply in enumerate(completion.choices)]
        return {"choices": choices} | _prompt_logprobs(completion)

    def chunk(self, delta: Delta) -> Json:
        fields: Json = {} if delta.index in self._begun else {"role": "assistant", "content": ""}
        self._begun.add(delta.index)
        fields |= {
            name: text for name, text in (("content", delta.text), ("reasoning_content", delta.reasoning)) if text
        }
        if delta.tool_calls:
            fields["tool_calls"] = list(map(_call, delta.tool_calls))
        return self._choice(delta.index, delta) | {"delta": fields}

    def _choice(self, index: int, part: Reply | Delta) -> Json:
        logprobs = {"content": logprob_entries(part.logprobs)} if self._logprobs else None
        return {"index": index, "logprobs": logprobs, "finish_reason": part.finish_reason}


class CompletionChoices:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, options: SamplingParams) -> None:
        self._options = options
        self._offsets: Counter[int] = Counter()

    def whole(self, completion: Completion) -> Json:
        choices = [self._choice(index, reply) for index, reply in enumerate(completion.choices)]
        if not self._options.echo or self._options.prompt_logprobs != self._options.logprobs:
            choices = [each | _prompt_logprobs(reply) for each, reply in zip(choices, completion.choices, strict=True)]
        return {"choices": choices}

    def chunk(self, delta: Delta) -> Json:
        return self._choice(delta.index, delta)

    def _choice(self, index: int, part: Reply | Delta) -> Json:
        tokens = part.prompt_logprobs * self._options.echo + part.logprobs
        logprobs = None if self._options.logprobs is None else self._table(index, tokens)
        return {"index": index, "text": part.text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _table(self, index: int, tokens: list[Logprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else _by_text(token) for token in tokens],
            "text_offset": offsets,
        }


def logprob_entries(tokens: list[Logprob]) -> list[Json]:
    """As a chat has them. The Responses API and Ollama have the same shape."""
    return [_entry(token) | {"top_logprobs": list(map(_entry, token.alternatives))} for token in tokens]


def _by_text(token: Logprob) -> Json:
    """Parts of characters all have one text, under which the likeliest of them stands."""
    likeliest: Json = {}
    for other in (*token.alternatives, token):
        likeliest.setdefault(other.text, other.logprob)
    return likeliest


def _prompt_logprobs(reply: Reply) -> Json:
    """In vLLM's shape."""

    def by_id(token: Logprob) -> Json:
        ranked = [(token.rank, token), *enumerate(token.alternatives, 1)]
        return {str(each.token): {"logprob": each.logprob, "rank": n, "decoded_token": each.text} for n, each in ranked}

    return {"prompt_logprobs": [None, *map(by_id, reply.prompt_logprobs[1:])]} if reply.prompt_logprobs else {}


def _call(piece: CallDelta) -> Json:
    first = {"id": piece.id, "type": "function"} if piece.id else {}
    return {
        "index": piece.index,
        **first,
        "function": ({"name": piece.name} if first else {}) | {"arguments": piece.arguments},
    }


def _entry(token: Logprob) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.bytes)}
