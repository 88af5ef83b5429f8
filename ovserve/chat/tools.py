"""The tools of a request, and what the model may or must do with them."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from ovserve.chat.parsing.arguments import ToolSchemas
from ovserve.common.request import MAX_TOOLS, Chat, parse
from ovserve.errors import RequestError


class _Function(Struct):
    name: Annotated[str, Meta(pattern=r"^[^\s<>\"'\\]{1,200}\Z")]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Choice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: _Function | None = None
    allowed_tools: _Allowed | None = None


class SentTools(Struct):
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | _Choice | None = None


@dataclass(frozen=True)
class ToolUse:
    definitions: list[dict[str, Any]] = field(default_factory=list)  # as they were sent, for the template
    schemas: dict[str, dict[str, Any]] = field(default_factory=dict)  # of those that may be called
    required: bool = False
    parallel: bool = True
    strict: frozenset[str] = frozenset()


def read_tools(chat: Chat) -> ToolUse:
    request = parse({"tools": chat.tools or [], "tool_choice": chat.tool_choice}, SentTools)
    schemas = {tool.function.name: tool.function.parameters or {} for tool in request.tools}
    choice, parallel = request.tool_choice, chat.parallel_tool_calls is not False
    required, chosen = choice == "required", list(schemas) if choice != "none" else []
    if isinstance(choice, _Choice):
        if choice.allowed_tools:
            required, chosen = (
                choice.allowed_tools.mode == "required",
                [t.function.name for t in choice.allowed_tools.tools],
            )
        else:
            required, parallel, chosen = True, False, [choice.function.name] if choice.function else []
    if unknown := [name for name in chosen if name not in schemas]:
        raise RequestError(f"`tool_choice` names '{unknown[0]}', which is not among the tools.", "tool_choice")
    if required and not chosen:
        raise RequestError("`tool_choice` asks for a call, but there is no tool for it.", "tool_choice")
    # A grammar keeps a required call to the chosen tools, so the prompt can stay the same, and hit the prefix cache.
    shown = [
        sent
        for sent, tool in zip(chat.tools or [], request.tools, strict=True)
        if required or tool.function.name in chosen
    ]
    strict = frozenset(tool.function.name for tool in request.tools if tool.function.strict).intersection(chosen)
    return ToolUse(shown, ToolSchemas({name: schemas[name] for name in chosen}), required, parallel, strict)
