"""Reads the messages that clients send back, in whatever shape they have kept them.

A client sends its whole history with every turn, so refusing one old item would end the conversation. Only the newest
message is refused; what can't be read in the others becomes a note that the model sees.
"""

import json
import re
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any

from msgspec import Meta, Struct

from ovserve.chat.messages import ImageSource, Message, decode_arguments
from ovserve.common.request import MAX_MESSAGES, parse
from ovserve.errors import RequestError

# Claude Code starts its system prompt with a line that changes in every request, and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
_ROLES = {role: role for role in ("system", "user", "assistant", "tool", "thinking")}
_ROLES |= {"developer": "system", "human": "user", "reasoning": "thinking"}
_ROLES |= dict.fromkeys(("model", "ai", "bot"), "assistant") | dict.fromkeys(("function", "ipython"), "tool")
_TEXTS = ("text", "input_text", "output_text", "summary_text", "refusal")
_THOUGHTS = ("thinking", "reasoning", "reasoning_text", "reasoning.text", "reasoning.summary")
_IMAGES = ("image_url", "image", "input_image")
# What a provider's own servers left in the chat, and our model has no use for.
_BOOKKEEPING = ("redacted_thinking", "_tool_use", "_tool_result", "reasoning.encrypted", "step-start", "fallback")


class _Url(Struct):
    url: str | None = None


class _Source(Struct):
    type: str = ""
    data: str | None = None
    url: str | None = None
    content: Any = None


class _Part(Struct):
    """Of OpenAI's chats and responses, or of Anthropic's messages, which some clients send to every route."""

    type: str = "text"
    text: Any = None
    refusal: str | None = None
    thinking: Any = None
    summary: Any = None
    image_url: str | _Url | None = None
    image: str | None = None
    source: str | _Source | None = None
    title: str | None = None
    content: Any = None
    id: str | None = None
    name: str | None = None
    tool_name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool | None = None


class _Function(Struct):
    name: str | None = None
    arguments: Any = None
    input: Any = None  # a custom tool's


class _Call(Struct):
    function: _Function | None = None
    custom: _Function | None = None
    id: str | int | None = None


class _Message(Struct):
    role: str
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    thinking: Any = None
    reasoning_details: Any = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None
    tool_call_id: str | int | None = None


class SentMessages(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]


def normalise(sent: list[dict[str, Any]]) -> list[Message]:
    """At most one system message, which is first; a user's message after it; and results in their calls' order."""
    messages: list[Message] = []
    stands_in = False  # the last message is a late system message, in a user's place
    for message in _in_call_order(_read(sent)):
        role, last = message.role, messages[-1].role if messages else None
        # A late system message stays where it is, since moving it to the top would miss the prefix cache.
        if (role == "system" and last not in (None, "assistant")) or (role == "user" and stands_in):
            messages[-1].extend(message.parts)
            stands_in &= role == "system"
        else:
            stands_in = role == "system" and last is not None
            messages.append(Message("user", message.parts) if stands_in else message)
    if all(message.role != "user" for message in messages):
        messages.insert(messages[0].role == "system", Message("user", []))
    return messages


def _in_call_order(messages: list[Message]) -> list[Message]:
    """Templates don't write ids, so only its place tells which call a result is for."""
    ordered: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        calls = ordered[-1].calls if is_result and ordered else []
        places = {call["id"]: place for place, call in enumerate(calls)}
        ordered += sorted(run, key=lambda message: places.get(message.tool_call_id, len(places)))
    return ordered


def _read(sent: list[dict[str, Any]]) -> list[Message]:
    """Their roles are system, user, assistant and tool."""
    messages: list[Message] = []
    thoughts: list[str] = []  # from messages of their own, for the assistant's next
    parsed = _parsed(sent)
    for message in parsed:
        role, is_last = _ROLES.get(message.role.lower()), message is parsed[-1]
        if role is None and is_last:
            roles = "system, developer, user, assistant or tool"
            raise RequestError(f"A message's `role` must be {roles}, not '{message.role[:40]}'.", "messages")
        if role == "thinking":
            thoughts.append(_text_of(message.content))
            continue
        parts = _parts_of(message.content or message.refusal or message.content, refuses=is_last and role != "tool")
        results = [_result(part) for part in parts if part.type == "tool_result"]
        messages += results
        # What follows a tool's result is often the client's own attachment, which its user can't take back.
        refuses = is_last and role != "tool" and not (messages and messages[-1].role == "tool")
        own = Message(role or "user", _content(parts, role or "user", refuses=refuses))
        if role is None:
            own.parts.insert(0, f"[{message.role[:40]}] ")
        if role == "assistant":
            own.reasoning, own.calls = _reasoning(message, parts, thoughts), _calls(message, parts)
        own.tool_call_id, thoughts = None if message.tool_call_id is None else str(message.tool_call_id), []
        messages += [own] * (bool(own.parts) or not results)
    return messages or [Message("user", [])]


def _parsed(sent: list[dict[str, Any]]) -> list[_Message]:
    """The second try keeps only the content of an older message that is malformed."""
    with suppress(RequestError):
        return parse({"messages": sent}, SentMessages).messages
    return parse({"messages": [*map(_or_note, sent[:-1]), *sent[-1:]]}, SentMessages).messages


def _or_note(message: dict[str, Any]) -> dict[str, Any]:
    try:
        parse(message, _Message)
    except RequestError:
        role = message.get("role")
        return {"role": role if isinstance(role, str) else "user", "content": message.get("content") or note("message")}
    return message


def note(kind: str) -> str:
    return f"[Content of type '{kind[:40]}' was left out here, as you can't read it.]"


def _parts_of(content: Any, *, refuses: bool = False) -> list[_Part]:
    """A tool's result may be any JSON, which is then its text."""
    items = content if isinstance(content, list) else [] if content is None else [content]
    if not all(isinstance(item, str) or _is_part(item) for item in items if item is not None):
        if refuses:
            raise RequestError("A message's `content` must be a text, or a list of parts with a `type`.", "messages")
        return [_Part(text=json.dumps(content, ensure_ascii=False))]
    if refuses and not all(isinstance(item.get("text"), str | None) for item in items if isinstance(item, dict)):
        raise RequestError("The `text` of a message's part must be a string.", "messages")
    return [_Part(text=item) if isinstance(item, str) else _part(item) for item in items if item is not None]


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and (isinstance(item.get("type"), str) or item.keys() == {"text"})


def _part(item: dict[str, Any]) -> _Part:
    try:
        return parse(item, _Part)
    except RequestError:
        return _Part(f"{item['type']}, malformed")


def _text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = (_text_of(part.thinking or part.summary or part.text or part.refusal) for part in _parts_of(content))
    return "\n".join(filter(None, texts))


def _content(parts: list[_Part], role: str, *, refuses: bool) -> list[str | ImageSource]:
    read: list[str | ImageSource] = []
    for part in parts:
        for item in _items(part, role, refuses=refuses):
            # A part is a paragraph or a file of its own, and clients don't end it with white space.
            read += ["\n"] * bool(isinstance(item, str) and read and isinstance(read[-1], str)) + [item] if item else []
    return read


def _items(part: _Part, role: str, *, refuses: bool) -> list[str | ImageSource]:
    kind, source = part.type, part.source if isinstance(part.source, _Source) else _Source()
    if kind in _TEXTS:
        text = _text_of(part.text) or part.refusal or ""
        return [_BILLING_LINE.sub("", text) if role == "system" else text]
    if kind in _IMAGES and role in ("user", "tool"):
        url = part.image_url.url if isinstance(part.image_url, _Url) else part.image_url
        return [ImageSource(url or part.image or source.data or source.url or "")]
    if kind == "document" and source.type in ("text", "content"):
        return [part.title or "", *_content(_parts_of(source.data or source.content), role, refuses=refuses)]
    if kind in ("search_result", "compaction") and part.content:
        return [part.title or "", part.source if isinstance(part.source, str) else "", _text_of(part.content)]
    if kind == "tool_reference":
        return [f"The tool {part.tool_name} can be called."]
    if kind in (*_THOUGHTS, "tool_use", "tool_result") or kind.endswith(_BOOKKEEPING):
        return []
    if refuses and kind in _IMAGES:
        raise RequestError(f"A message from the {role} can't hold an image.", "messages")
    if refuses:
        raise RequestError(f"Content of type '{kind[:60]}' is not supported; send text or images.", "messages")
    return [note(kind)]


def _result(part: _Part) -> Message:
    content = _content(_parts_of(part.content), "tool", refuses=False)
    return Message("tool", ["Error: ", *content] if part.is_error else content, tool_call_id=part.tool_use_id)


def _reasoning(message: _Message, parts: list[_Part], earlier: list[str]) -> str | None:
    """Clients that know several spellings send the same text under each."""
    own = (message.reasoning_content, message.reasoning, message.thinking, message.reasoning_details)
    in_parts = [_text_of(part.thinking or part.text or part.summary) for part in parts if part.type in _THOUGHTS]
    texts = (*map(_text_of, own), "\n".join(in_parts), "\n".join(earlier))
    return next(filter(None, texts), "" if message.reasoning_content == "" else None)


def _calls(message: _Message, parts: list[_Part]) -> list[dict[str, Any]]:
    sent = [*(message.tool_calls or []), *[_Call(message.function_call)] * bool(message.function_call)]
    sent += [_Call(_Function(part.name, part.input), id=part.id) for part in parts if part.type == "tool_use"]
    return [_call(call.function or call.custom or _Function(), call.id) for call in sent]


def _call(function: _Function, id: str | int | None) -> dict[str, Any]:
    sent = function.arguments if function.input is None else {"input": function.input}
    arguments = decode_arguments(sent) if isinstance(sent, str | dict | None) else None
    # As after a call that was cut off.
    arguments = {"input": sent} if arguments is None else arguments
    function_part = {"name": function.name or "unknown", "arguments": arguments}
    return {"id": "" if id is None else str(id), "type": "function", "function": function_part}
