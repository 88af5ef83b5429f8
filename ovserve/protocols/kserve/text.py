"""An LLM under Triton's convention: `text_input` or `messages` in, and `text_output` out."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from ovserve.backends.backend import Tensors
from ovserve.chat.generation import Generation
from ovserve.chat.model import LoadedModel
from ovserve.chat.replies import Completion, Delta, Reply, Usage
from ovserve.common.json_text import decode_json
from ovserve.common.request import Chat, parse
from ovserve.common.tensors import TEXT, Port, Signature, Tensor
from ovserve.errors import RequestError
from ovserve.protocols.field_table import FIELDS
from ovserve.protocols.fields import NO_LOGPROBS, read_fields
from ovserve.protocols.http import Json

SIGNATURE = Signature(
    (
        *(Port(name, TEXT, (1,), True) for name in ("text_input", "messages", "sampling_parameters")),
        *(Port(name, "BOOL", (1,), True) for name in ("stream", "exclude_input_in_output")),
    ),
    (
        *(Port(name, TEXT, (-1,)) for name in ("text_output", "reasoning_output", "tool_calls", "finish_reason")),
        *(Port(name, "UINT32", (-1,)) for name in ("num_input_tokens", "num_output_tokens")),
    ),
)
# Triton's own parameters, and requests for outputs that are always given.
_IGNORED = ("id", "priority", "timeout", "binary_data_output", "triton_", "return_num_", "return_finish_reason")
_CONVERSATION = ("messages", "tools", "tool_choice")
_JSON_FIELDS = (
    "sampling_parameters",
    "logit_bias",
    "response_format",
    "messages",
    "tools",
    "tool_choice",
    "chat_template_kwargs",
)


class Fields(Struct):
    text_input: str | None = None
    stream: bool = False
    exclude_input_in_output: bool = True
    parameters: dict[str, Any] | None = None
    sampling_parameters: dict[str, Any] | None = None


@dataclass(frozen=True)
class TextRequest:
    prompt: str | Chat
    options: Json
    stream: bool
    echo: str

    def prepare(self, model: LoadedModel) -> Generation:
        if isinstance(self.prompt, Chat):
            return model.chat(self.prompt, self.options)
        return model.complete([self.prompt], self.options)

    def whole(self, completion: Completion) -> Json:
        """Each field has one entry for each of the `n` replies."""
        return _fields(dict(enumerate(completion.choices)), len(completion.choices), self.echo) | _counts(
            completion.usage
        )

    async def parts(self, deltas: AsyncIterator[Delta]) -> AsyncGenerator[Json]:
        async for delta in deltas:
            if delta.text or delta.reasoning or delta.tool_calls or delta.finish_reason:
                fields = _fields({delta.index: delta}, self.options.get("n") or 1, "")
                yield fields | _counts(delta.usage) if delta.usage else fields


def read(given: Mapping[str, Any]) -> TextRequest:
    """Options may stand beside the prompt, in `parameters`, or in `sampling_parameters`."""
    given = _decoded(given)
    given = _decoded(parse(given, Fields).parameters or {}) | given
    given = _decoded(parse(given, Fields).sampling_parameters or {}) | given
    fields = parse(given, Fields)
    if (fields.text_input is None) == (given.get("messages") is None):
        raise RequestError("Send either `text_input` or `messages`.", "text_input")
    # Here a name that nothing knows is refused, as Triton's own parameters are few.
    given = {name: value for name, value in given.items() if not name.startswith(_IGNORED)}
    unknown = given.keys() - FIELDS.keys() - set(Fields.__struct_fields__)
    conversation = {name: given.get(name) for name in _CONVERSATION} if fields.text_input is None else {}
    asked = read_fields(given, conversation, NO_LOGPROBS)
    options = asked.options | {name: given[name] for name in unknown}
    prompt = asked.chat(**conversation) if fields.text_input is None else fields.text_input
    return TextRequest(
        prompt, options, fields.stream, "" if fields.exclude_input_in_output else fields.text_input or ""
    )


def from_tensors(inputs: Tensors, parameters: Mapping[str, Any]) -> TextRequest:
    values = {name: tensor.values() for name, tensor in inputs.items()}
    if several := [name for name, items in values.items() if len(items) != 1 and name != "stop"]:
        raise RequestError(f"`{several[0]}` must have one element; send a request for each prompt.", "inputs")
    return read({**parameters, **{name: items if name == "stop" else items[0] for name, items in values.items()}})


def to_tensors(fields: Json) -> Tensors:
    return {
        port.name: Tensor.of_texts(fields[port.name])
        if port.datatype == TEXT
        else Tensor.of(np.array(fields.get(port.name, []), np.uint32))
        for port in SIGNATURE.outputs
    }


def _decoded(given: Mapping[str, Any]) -> Json:
    """A tensor or a parameter can carry an object only as JSON in a string."""
    decoded = dict(given)
    for name in _JSON_FIELDS:
        if isinstance(text := given.get(name), str) and (name != "tool_choice" or text.startswith("{")):
            try:
                decoded[name] = decode_json(text, object)
            except (msgspec.DecodeError, RecursionError) as error:
                raise RequestError(f"`{name}` must be JSON: {error}.", name) from error
    return decoded


def _fields(parts: Mapping[int, Reply | Delta], count: int, echo: str) -> Json:
    replies = [parts.get(index) or Delta(index) for index in range(count)]
    return {
        "text_output": [echo + reply.text for reply in replies],
        "reasoning_output": [reply.reasoning for reply in replies],
        "tool_calls": [msgspec.json.encode(reply.tool_calls).decode() for reply in replies],
        "finish_reason": [reply.finish_reason or "" for reply in replies],
    }


def _counts(usage: Usage) -> Json:
    return {"num_input_tokens": [usage.prompt_tokens], "num_output_tokens": [usage.completion_tokens]}
