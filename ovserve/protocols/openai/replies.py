"""Writes replies and deltas as OpenAI's choices."""

from collections import Counter

from ovserve.chat.replies import CallDelta, Delta, Logprob, Reply, Usage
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

    def __init__(self, *, logprobs: bool) -> None:
        self._logprobs = logprobs
        self._begun: set[int] = set()

    def whole(self, index: int, reply: Reply) -> Json:
        return self._choice(index, reply) | {"message": reply.message}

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
        entries = [_entry(token) | {"top_logprobs": list(map(_entry, token.alternatives))} for token in part.logprobs]
        logprobs = {"content": entries} if self._logprobs else None
        return {"index": index, "logprobs": logprobs, "finish_reason": part.finish_reason}


class CompletionChoices:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, *, logprobs: bool) -> None:
        self._logprobs = logprobs
        self._offsets: Counter[int] = Counter()

    def whole(self, index: int, part: Reply | Delta) -> Json:
        logprobs = self._table(index, part.logprobs) if self._logprobs else None
        return {"index": index, "text": part.text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def chunk(self, delta: Delta) -> Json:
        return self.whole(delta.index, delta)

    def _table(self, index: int, tokens: list[Logprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{other.text: other.logprob for other in (*token.alternatives, token)} for token in tokens],
            "text_offset": offsets,
        }


def _call(piece: CallDelta) -> Json:
    first = {"id": piece.id, "type": "function"} if piece.id else {}
    return {
        "index": piece.index,
        **first,
        "function": ({"name": piece.name} if first else {}) | {"arguments": piece.arguments},
    }


def _entry(token: Logprob) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.bytes)}
