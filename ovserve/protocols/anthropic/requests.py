"""Reads a request of the Messages API as a chat."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from ovserve.errors import RequestError
from ovserve.protocols.http import Json
from ovserve.request import MAX_MESSAGES, Chat, parse

_SAME_NAMES = ("max_tokens", "temperature", "top_p", "top_k", "cache_salt")
# What another model left in the chat, and ours has no use for.
_SKIPPED = ("redacted_thinking", "server_tool_use", "_tool_result", "tool_reference")


class _Source(Struct):
    type: str
    data: str = ""
    url: str = ""


class _Block(Struct):
    type: str
    text: str = ""
    thinking: str = ""
    source: _Source | None = None
    id: str | None = None
    name: str = ""
    input: Json | None = None
    tool_use_id: str | None = None
    content: Any = None
    is_error: bool | None = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _Tool(Struct):
    name: str = ""
    description: str | None = None
    input_schema: Json | None = None


class _Choice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str


class _Output(Struct):
    format: Json | None = None
    effort: str | None = None


class Body(Struct):
    messages: Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)]
    model: str | None = None
    stream: bool | None = None
    system: str | list[_Block] | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: Json | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None


@dataclass(frozen=True)
class MessageRequest:
    model: str | None
    stream: bool
    chat: Chat
    options: Json


def read(body: Json) -> MessageRequest:
    fields = parse(body, Body)
    sent = [_Message("system", fields.system), *fields.messages] if fields.system else fields.messages
    messages, output = [part for message in sent for part in _messages(message)], fields.output_config or _Output()
    choice, thinks = fields.tool_choice or _Choice("auto"), fields.thinking and fields.thinking.type != "disabled"
    named = {"type": "function", "function": {"name": choice.name}}
    chat = {
        "messages": messages,
        # One with no schema runs on Anthropic's servers, or is known only to its models.
        "tools": [_function(tool) for tool in fields.tools or [] if tool.input_schema is not None],
        "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "reasoning_effort": (output.effort or "high") if thinks else "none",
        "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
        "chat_template_kwargs": fields.chat_template_kwargs,
    }
    options = {name: getattr(fields, name) for name in _SAME_NAMES}
    options |= {"stop": fields.stop_sequences, "response_format": output.format or fields.output_format}
    return MessageRequest(fields.model, bool(fields.stream), parse(chat, Chat), options)


def _function(tool: _Tool) -> Json:
    described = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": {key: value for key, value in described.items() if value is not None}}


def _messages(message: _Message) -> list[Json]:
    """A user's message may hold the results of tools, which come first."""
    blocks = _blocks(message.content)
    results = [
        {
            "role": "tool",
            "tool_call_id": block.tool_use_id,
            "content": [{"type": "text", "text": "Error: "}] * bool(block.is_error) + _parts(_blocks(block.content)),
        }
        for block in blocks
        if block.type == "tool_result"
    ]
    own: Json = {"role": message.role, "content": _parts(blocks)}
    own["tool_calls"] = [
        {"id": b.id, "function": {"name": b.name, "arguments": b.input}} for b in blocks if b.type == "tool_use"
    ]
    own["reasoning_content"] = "\n".join(block.thinking for block in blocks if block.type == "thinking") or None
    return results if results and not own["content"] else [*results, own]


def _blocks(content: Any) -> list[_Block]:
    return [_Block("text", content)] if isinstance(content, str) else parse(content or [], list[_Block])


def _parts(blocks: list[_Block]) -> list[Json]:
    parts: list[Json] = []
    for block in blocks:
        if block.type == "text" or (block.type == "document" and block.source and block.source.type == "text"):
            follows_text = bool(parts) and parts[-1]["type"] == "text"
            parts.append(
                {"type": "text", "text": "\n" * follows_text + (block.source.data if block.source else block.text)}
            )
        elif block.type == "image" and block.source:
            parts.append({"type": "image", "image": block.source.data or block.source.url})
        elif block.type not in ("thinking", "tool_use", "tool_result") and not block.type.endswith(_SKIPPED):
            raise RequestError(f"Content of type '{block.type}' is not supported; send text or images.", "messages")
    return parts
