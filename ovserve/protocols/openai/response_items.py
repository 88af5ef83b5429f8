"""Reads the items of a Responses request as a chat's messages."""

from typing import Any

from msgspec import Struct

from ovserve.chat.history import note
from ovserve.errors import RequestError
from ovserve.protocols.http import Json

TOOL_SEARCH = "tool_search"
# What OpenAI's own servers did for another model, or say to themselves.
_HOSTED = {"web_search_call", "file_search_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"}
_HOSTED |= {"additional_tools", "configuration_update", "reasoning_deadline"}


class Tool(Struct):
    type: str = ""
    name: str = ""
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: Json | None = None
    execution: str | None = None
    tools: list["Tool"] | None = None


class Item(Struct):
    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: Any = None
    summary: Any = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    action: Any = None
    operation: Any = None
    output: Any = None
    error: Any = None
    status: str | None = None
    tools: list[Tool] | None = None


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def flat_tools(tools: list[Tool]) -> dict[str, tuple[Tool, str | None]]:
    """Those that the client runs, each with its namespace, by the name that the model knows."""
    pairs = [(tool, group.name if group.tools else None) for group in tools for tool in group.tools or [group]]
    # The other kinds run on OpenAI's servers, and clients offer them whatever the model.
    return {
        flat_name(tool.name or tool.type, namespace): (tool, namespace)
        for tool, namespace in pairs
        if tool.type in ("function", "custom") or (tool.type == TOOL_SEARCH and tool.execution == "client")
    }


def read_items(items: list[Item], *, searches: bool) -> list[Json]:
    """`searches` says whether the model is offered the tool that finds other tools."""
    messages: list[Json] = []

    def assistant(*, fresh: bool = False) -> Json:
        """The thinking, text and calls of one turn are items of their own."""
        if fresh or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for item in items:
        kind = item.type or ("item_reference" if item.id and not item.role else "message")
        if kind in _HOSTED or (kind.startswith(TOOL_SEARCH) and not searches):
            continue
        if kind == "message" and item.role == "assistant":
            assistant(fresh=bool(messages and messages[-1].get("content")))["content"] = item.content
        elif kind == "message":
            messages.append({"role": item.role or "user", "content": item.content})
        elif kind == "reasoning":
            assistant(fresh=True)["reasoning_content"] = item.content or item.summary
        elif kind.endswith("_call") and (item.call_id or item.name):
            assistant()["tool_calls"].append({"id": item.call_id or item.id, "function": _function(item, kind)})
            messages += [_result(item)] * (kind == "mcp_call")
        elif kind.endswith("_output"):
            messages.append(_result(item))
        elif kind == "compaction_trigger" or (kind == "item_reference" and not str(item.id).startswith("rs_")):
            advice = "as nothing is stored; set `store` to false, and send the items themselves"
            raise RequestError(f"An item of type '{kind}' is not supported, {advice}.", "input")
        elif kind != "item_reference":
            messages.append({"role": "system", "content": item.content or note(kind)})
    return messages


def _function(item: Item, kind: str) -> Json:
    name = flat_name(item.name or kind.removesuffix("_call"), item.namespace)
    arguments = item.arguments or item.action or item.operation
    return {"name": name, "arguments": arguments if item.input is None else {"input": item.input}}


def _result(item: Item) -> Json:
    output = item.output if item.output is not None else item.error or item.status
    if item.tools is not None:
        output = f"These tools can now be called: {', '.join(flat_tools(item.tools)) or 'none'}."
    elif isinstance(output, dict) and "image_url" in output:  # a computer's screenshot
        output = [output | {"type": "input_image"}]
    return {"role": "tool", "tool_call_id": item.call_id or item.id, "content": output}
