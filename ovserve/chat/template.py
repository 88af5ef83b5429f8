"""Renders messages with the model's chat template. Only the template itself can write a control token."""

from typing import Any

from ovserve.chat.messages import Message, with_tools_as_text
from ovserve.chat.sandbox import SandboxedTemplate
from ovserve.chat.tokenizer import Literals
from ovserve.chat.tools import CallForm
from ovserve.converters.manifest import Vocabulary
from ovserve.errors import RequestError
from ovserve.request import Chat

_FREE_FIELDS = ("parameters", "arguments")
_RESERVED = ("messages", "tools", "add_generation_prompt")


class ChatTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self._template = SandboxedTemplate(source, vocabulary.template_variables)
        special = [token.text for token in vocabulary.added if token.special]
        # Tags such as <think> and <tool_response> aren't flagged as special, but they structure a chat too.
        markup = [token.text for token in vocabulary.added if token.text in source and token.text.strip()]
        self._user_text = Literals(special + markup)
        self._assistant_text = Literals(special)
        self._writes_calls = "<tool_call>" in source
        self.call_form: CallForm = "xml" if self._writes_calls and "<function=" in source else "json"
        self._most_effort = "xhigh" if "xhigh" in source else "high"

    def render(self, chat: Chat, messages: list[Message], tools: list[dict[str, Any]]) -> str:
        variables = chat.chat_template_kwargs or {}
        if reserved := [name for name in _RESERVED if name in variables]:
            raise RequestError(f"`chat_template_kwargs` can't set `{reserved[0]}`.", "chat_template_kwargs")
        variables = self._thinking_variables(chat.reasoning_effort) | variables
        begun = ""
        if chat.continue_final_message:
            *messages, last = messages
            if last.role != "assistant" or last.calls:
                raise RequestError("Only an assistant's text can be continued.", "messages")
            begun, variables = last.for_template()["content"], variables | {"enable_thinking": False}
        if not self._writes_calls:
            messages, tools = with_tools_as_text(messages, tools), []
        protected = [
            # Clients send the model's own tags back in its earlier turns.
            _protect(message.for_template(), self._assistant_text if message.role == "assistant" else self._user_text)
            for message in messages
        ]
        variables = _protect(variables | ({"tools": tools} if tools else {}), self._user_text)
        rendered = self._template.render(variables | {"messages": protected, "add_generation_prompt": True})
        return rendered + self._assistant_text.protect(begun)

    def _thinking_variables(self, effort: str | None) -> dict[str, Any]:
        if effort in (None, "none", "minimal"):
            return {} if effort is None else {"enable_thinking": False}
        return {
            "enable_thinking": True,
            "reasoning_effort": effort if effort in ("low", "medium") else self._most_effort,
        }


def _protect(value: Any, literals: Literals, *, free: bool = False) -> Any:
    if isinstance(value, str):
        return literals.protect(value, free=free)
    if isinstance(value, dict):
        return {
            _protect(key, literals, free=free): _protect(item, literals, free=free or key in _FREE_FIELDS)
            for key, item in value.items()
        }
    return [_protect(item, literals, free=free) for item in value] if isinstance(value, list | tuple) else value
