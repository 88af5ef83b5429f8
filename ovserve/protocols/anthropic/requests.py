"""Reads a request of the Messages API as a chat."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ovserve.common.request import MAX_MESSAGES, Chat, parse
from ovserve.protocols.fields import NO_LOGPROBS, read_fields
from ovserve.protocols.http import Json

_OWN = ("messages", "system", "tools", "tool_choice", "output_config")


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Tool(Struct):
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str
    budget_tokens: int | None = None


class _Output(Struct):
    format: Json | None = None
    effort: str | None = None


class Body(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: str | None = None
    stream: bool | None = None
    system: str | list[Json] | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None


@dataclass(frozen=True)
class MessageRequest:
    model: str | None
    stream: bool
    chat: Chat
    options: Json


def read(body: Json) -> MessageRequest:
    sent = parse(body, Body)
    output, choice = sent.output_config or _Output(), sent.tool_choice or _Choice("auto")
    formatted = body | {"output_format": output.format} if output.format else body
    fields = read_fields(formatted, _OWN, (*NO_LOGPROBS, "n", "echo", "suffix"))
    messages = [_Message("system", sent.system), *sent.messages] if sent.system else sent.messages
    named = {"type": "function", "function": {"name": choice.name}}
    chat = fields.chat(
        messages=messages,
        # One with no schema runs on Anthropic's servers, or is known only to its models.
        tools=[_function(tool) for tool in sent.tools or [] if tool.input_schema is not None],
        tool_choice={"any": "required", "tool": named}.get(choice.type, choice.type),
        parallel_tool_calls=False if choice.disable_parallel_tool_use else None,
        reasoning_effort=(output.effort or fields.template.get("reasoning_effort", "high"))
        if fields.thinks
        else "none",
        continue_final_message=messages[-1].role == "assistant",
    )
    return MessageRequest(sent.model, bool(sent.stream), chat, fields.options)


def _function(tool: _Tool) -> Json:
    sent = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema, "strict": tool.strict}
    return {"type": "function", "function": {key: value for key, value in sent.items() if value is not None}}
