"""Renders messages with the model's chat template. Only the template itself can write a control token."""

import re
from collections.abc import Collection
from functools import partial
from typing import Any

from ovserve.chat.formats import detect_format
from ovserve.chat.messages import Message
from ovserve.chat.sandbox import SandboxedTemplate
from ovserve.chat.tokenizer import Literals
from ovserve.common.manifest import LITERAL_MARK, Vocabulary
from ovserve.common.request import Chat
from ovserve.errors import RequestError

_FREE_FIELDS = ("parameters", "arguments")
_RESERVED = ("messages", "tools", "add_generation_prompt")
_SWITCHES = ("enable_thinking", "thinking")
_TRUTHS = dict.fromkeys(("true", "1", "enabled"), True) | dict.fromkeys(("false", "0", "disabled"), False)
_CUTS = re.compile(r"\breplace\b|\bjoin\s*\(.*\bsplit\b|\bsplit\b.*\bjoin\b")


class ChatTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self._template = SandboxedTemplate(source, vocabulary.template_variables)
        self.chat_format = detect_format(source)
        special = [token.text for token in vocabulary.added if token.special]
        # The tags of thinking and of tools often aren't flagged as special, but they structure a chat too.
        markup = [token.text for token in vocabulary.added if token.text in source and token.text.strip()]
        # One that takes text out of a message, as SmolLM3's does `/think`, would join what was on both sides.
        literals = partial(_SplitLiterals, markers=self.chat_format.markers) if _CUTS.search(source) else Literals
        self._user_text, self._assistant_text = literals(special + markup), literals(special)
        self._thinking = thinking = self.chat_format.thinking
        self._thinks = any(token.text == thinking.start for token in vocabulary.added)
        opening, end = map(re.escape, (thinking.opening, thinking.end))
        self._empty_thinking = re.compile(rf"{opening}\n{{0,2}}(?:{end}\n{{0,2}})?\Z")
        self._most_effort = "xhigh" if "xhigh" in source else "high"

    def render(self, chat: Chat, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        variables = chat.chat_template_kwargs or {}
        if reserved := [name for name in _RESERVED if name in variables]:
            raise RequestError(f"`chat_template_kwargs` can't set `{reserved[0]}`.", "chat_template_kwargs")
        variables = self._with_thinking(variables, chat.reasoning_effort)
        if chat.continue_final_message:
            *messages, last = messages
            if last.role != "assistant" or last.calls:
                raise RequestError("Only an assistant's text can be continued.", "messages")
            variables |= dict.fromkeys(_SWITCHES, False)
        inputs, tools = self.chat_format.template_inputs(messages, tools)
        protected = [
            # Clients send the model's own tags back in its earlier turns.
            _protect(message, self._assistant_text if message["role"] == "assistant" else self._user_text)
            for message in inputs
        ]
        variables = _protect(variables | ({"tools": tools} if tools else {}), self._user_text)
        opens_turn = chat.add_generation_prompt is not False or bool(chat.continue_final_message)
        rendered = self._template.render(variables | {"messages": protected, "add_generation_prompt": opens_turn})
        return self._continued(rendered, last) if chat.continue_final_message else rendered

    def _continued(self, rendered: str, message: Message) -> str:
        """Adds the start of a reply, with its thinking, which is left open if no answer follows it."""
        markers, plain, reasoning = self._thinking, self._assistant_text.protect, message.reasoning or ""
        text: str = message.for_template()["content"]
        if text.lstrip().startswith(markers.opening):
            begun = markers.opening + plain(text.lstrip().removeprefix(markers.opening))
        elif self._thinks and (reasoning or markers.answer_starts):
            rest = plain(reasoning.strip()) + markers.closing + plain(text) if text else plain(reasoning)
            begun = markers.start + markers.after_start + rest
        else:  # the template of a model that always thinks has left the thinking open
            return rendered + markers.closing * rendered.rstrip().endswith(markers.opening) + plain(text)
        return self._empty_thinking.sub("", rendered) + begun

    def _with_thinking(self, given: dict[str, Any], effort: str | None) -> dict[str, Any]:
        """Templates differ in the name of their switch, and clients send whichever they know."""
        effort = str(given.get("reasoning_effort") or effort or "")
        sent = (each.get("type") if isinstance(each := given.get(name), dict) else each for name in _SWITCHES)
        switches = (_TRUTHS.get(str(each).lower()) for each in sent)
        thinks = next((on for on in switches if on is not None), effort not in ("none", "minimal") if effort else None)
        variables = {name: value for name, value in given.items() if value is not None or name not in _SWITCHES}
        if thinks is not None:
            variables |= dict.fromkeys(_SWITCHES, thinks)
        if effort in ("none", "minimal"):
            variables.pop("reasoning_effort", None)
        elif effort:
            variables.setdefault("reasoning_effort", effort if effort in ("low", "medium") else self._most_effort)
        return variables


class _SplitLiterals(Literals):
    """Also marks the first character of a token wherever the rest of one follows it, however far away."""

    def __init__(self, tokens: Collection[str], markers: Collection[str]) -> None:
        super().__init__(tokens)
        self._tags = [token for token in tokens if not token[0].isalnum()]
        self._marker = "|".join(map(re.escape, markers))

    def protect(self, text: str, *, free: bool = False) -> str:
        text = super().protect(text, free=free)
        for first in {tag[0] for tag in self._tags if _is_spread_over(tag, text)}:
            # Whole markers that are still plain are an assistant's own.
            text = re.sub(rf"(?!{self._marker}){re.escape(first)}", rf"\g<0>{LITERAL_MARK}", text)
        return text


def _is_spread_over(tag: str, text: str) -> bool:
    place = 0
    return all(place := text.find(character, place) + 1 for character in tag)


def _protect(value: Any, literals: Literals, *, free: bool = False) -> Any:
    if isinstance(value, str):
        return literals.protect(value, free=free)
    if isinstance(value, dict):
        return {
            _protect(key, literals, free=free): _protect(item, literals, free=free or key in _FREE_FIELDS)
            for key, item in value.items()
        }
    return [_protect(item, literals, free=free) for item in value] if isinstance(value, list | tuple) else value
