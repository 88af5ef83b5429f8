"""Reads a request of the Responses API as a chat."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct

from ovserve.common.request import MAX_MESSAGES, Alternatives, Chat, parse
from ovserve.protocols.fields import read_fields
from ovserve.protocols.http import Json
from ovserve.protocols.openai.response_items import TOOL_SEARCH, Item, Tool, flat_name, flat_tools, read_items

_OWN = ("input", "instructions", "tools", "tool_choice", "text")
_LOGPROBS = "message.output_text.logprobs"


class _Choice(Struct):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: str = "auto"
    tools: list["_Choice"] | None = None


class _Text(Struct):
    format: Json | None = None


class Body(Struct):
    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)]
    model: str | None = None
    stream: bool | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Tool] | None = None
    tool_choice: str | _Choice | None = None
    reasoning: Json | None = None
    text: _Text | None = None
    include: list[str] | None = None
    top_logprobs: Alternatives | None = None


@dataclass(frozen=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    kind: str = "function"  # or `custom`, which takes free text; or `tool_search`


@dataclass(frozen=True)
class ResponseRequest:
    body: Json
    model: str | None
    stream: bool
    chat: Chat
    options: Json
    callees: dict[str, Callee]  # by the name that the model knows


def read(body: Json) -> ResponseRequest:
    sent = parse(body, Body)
    own: Json = {"logprobs": True} if sent.top_logprobs or _LOGPROBS in (sent.include or ()) else {}
    own |= {"output_format": sent.text.format} if sent.text and sent.text.format else {}
    fields = read_fields(body | own, _OWN, ("n", "echo", "suffix", "prompt_logprobs"))
    items = [Item(content=sent.input)] if isinstance(sent.input, str) else sent.input
    # A search, or the client, may bring more tools in the middle of a conversation.
    later = [tool for item in items if item.type != "mcp_list_tools" for tool in item.tools or []]
    tools = flat_tools([*(sent.tools or []), *later])
    items = [Item(role="system", content=sent.instructions)] * bool(sent.instructions) + items
    chat = fields.chat(
        messages=read_items(items, searches=TOOL_SEARCH in tools),
        tools=[_function(name, tool) for name, (tool, _) in tools.items()],
        tool_choice=_choice(sent.tool_choice),
    )
    callees = {name: Callee(tool.name, namespace, tool.type) for name, (tool, namespace) in tools.items()}
    return ResponseRequest(body, sent.model, bool(sent.stream), chat, fields.options, callees)


def _function(name: str, tool: Tool) -> Json:
    grammar = (tool.format or {}).get("definition")
    description = "\n\n".join(
        filter(None, [tool.description, grammar and f"The input follows this grammar:\n{grammar}"])
    )
    free_text = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    function: Json = {"name": name} | ({"description": description} if description else {})
    function |= {"parameters": free_text if tool.type == "custom" else tool.parameters or {}}
    return {"type": "function", "function": function | ({"strict": True} if tool.strict else {})}


def _choice(choice: str | _Choice | None) -> Any:
    if not isinstance(choice, _Choice):
        return choice
    if choice.type == "allowed_tools":
        tools = [_choice(tool) for tool in choice.tools or [] if tool.name]
        return {"type": choice.type, "allowed_tools": {"mode": choice.mode, "tools": tools}}
    return {"type": "function", "function": {"name": flat_name(choice.name or choice.type, choice.namespace)}}
