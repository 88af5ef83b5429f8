"""Renders messages with the model's chat template. Only the template itself can write a control token."""

import json
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ovserve.chat.messages import normalise
from ovserve.chat.tokenizer import Literals
from ovserve.converters.manifest import Vocabulary
from ovserve.errors import ModelError, RequestError
from ovserve.request import Chat

_RESERVED = ("messages", "tools", "add_generation_prompt")


class ChatTemplate:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source, vocabulary.template_variables)
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"The chat template is not valid Jinja: {error}.") from error
        special = [token.text for token in vocabulary.added if token.special]
        # Tags such as <think> and <tool_response> aren't flagged as special, but they structure a chat too.
        markup = [token.text for token in vocabulary.added if token.text in source and token.text.strip()]
        self._user_text = Literals(special + markup)
        self._assistant_text = Literals(special)

    def render(self, chat: Chat) -> str:
        variables = chat.chat_template_kwargs or {}
        if reserved := [name for name in _RESERVED if name in variables]:
            raise RequestError(f"`chat_template_kwargs` can't set `{reserved[0]}`.", "chat_template_kwargs")
        messages = [
            # Clients send the model's own tags back in its earlier turns.
            _protect(message, self._assistant_text if message["role"] == "assistant" else self._user_text)
            for message in normalise(chat.messages)
        ]
        try:
            return self._template.render(
                _protect(variables, self._user_text), messages=messages, add_generation_prompt=True
            )
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"The model's chat template refused the messages: {error}", "messages") from error


def _protect(value: Any, literals: Literals) -> Any:
    if isinstance(value, str):
        return literals.protect(value)
    if isinstance(value, dict):
        return {_protect(key, literals): _protect(item, literals) for key, item in value.items()}
    return [_protect(item, literals) for item in value] if isinstance(value, list | tuple) else value


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which isn't what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
