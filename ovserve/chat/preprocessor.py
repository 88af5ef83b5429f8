"""Turns a chat or a text into an engine's prompt."""

import sys
from pathlib import Path
from typing import Any

from ovserve.chat.attachments import Attachments
from ovserve.chat.formats import read_format
from ovserve.chat.history import normalise
from ovserve.chat.images import ImageReader
from ovserve.chat.messages import Message
from ovserve.chat.prompts import Boundaries, place_images
from ovserve.chat.template import ChatTemplate
from ovserve.chat.tokenizer import Tokenizer
from ovserve.chat.tools import ToolUse
from ovserve.common.allowance import borrowed, refund, spend
from ovserve.common.config import EngineConfig
from ovserve.common.events import Prompt, TokenEngine
from ovserve.common.manifest import TEMPLATE, TextSettings
from ovserve.common.request import Chat
from ovserve.errors import ContextLengthError, RequestError
from ovserve.graphs.families import read_architecture

_TOKEN_BYTES, _MARK_BYTES = 24, 150
_CHARACTERS_FOR_A_TOKEN, _LEAST_PIECE, _SLACK_FOR_A_CUT = 6, 16_384, 64


class Preprocessor:
    def __init__(
        self, folder: Path, text: TextSettings, config: dict[str, Any], settings: EngineConfig, engine: TokenEngine
    ) -> None:
        self._engine, self.template = engine, None  # its context is known only once it has loaded
        self.tokenizer = Tokenizer(folder, text.vocabulary)
        self.chat_format = read_format(folder)
        self._boundaries = Boundaries(self.tokenizer, self.chat_format)
        if (folder / TEMPLATE).is_file():
            self.template = ChatTemplate((folder / TEMPLATE).read_text(encoding="utf-8"), text.vocabulary)
        self._attachments = Attachments(None, settings, 0)
        if text.images and (vision := (model := read_architecture(config)).vision):
            # Its pixels are in the server and in the worker, where its features are too.
            token_bytes = 2 * 3 * vision.token_side**2 + 4 * model.hidden + _TOKEN_BYTES
            reader = ImageReader(text.images, vision.token_side, settings.image_pixels)
            self._attachments, self._placeholder = Attachments(reader, settings, token_bytes), vision.placeholder

    def chat(self, chat: Chat, tools: ToolUse, *, salt: str = "", bounded: bool = True) -> Prompt:
        """Unless it is `bounded`, it may be longer than the context, and is only for counting."""
        if self.template is None:
            raise RequestError("This model has no chat template; ask for a plain completion.", "messages")
        messages = normalise(chat.messages)
        images = self._attachments.read(messages, salt, self._engine.context_length if bounded else None)
        with borrowed(_size_while_rendering(messages)):
            text = self.template.render(chat, messages, tools.definitions)
        spend(sys.getsizeof(text))
        tokens = self.tokenizer.encode(self._within_reach(text) if bounded else text)
        refund(sys.getsizeof(text))
        if not images:
            return Prompt(tokens, (), self._boundaries.find(tokens))
        spend(sum(image.rows * image.columns for image in images) * _TOKEN_BYTES * (not bounded))
        tokens, placed = place_images(tokens, images, self._placeholder)
        return Prompt(tokens, placed, self._boundaries.find(tokens))

    def text(self, prompt: str | list[int], *, prefix: bool = True) -> Prompt:
        """The caller is the template here, so control tokens in a prompt count as such."""
        encode = self.encode if prefix else self.tokenizer.encode
        tokens = encode(self._within_reach(prompt)) if isinstance(prompt, str) else prompt
        self.tokenizer.check(tokens, "prompt")
        return Prompt(tokens, (), self._boundaries.find(tokens))

    def encode(self, text: str) -> list[int]:
        tokens, prefix = self.tokenizer.encode(text), self.tokenizer.vocabulary.prompt_prefix
        return tokens if tokens[: len(prefix)] == prefix else prefix + tokens

    def _within_reach(self, text: str) -> str:
        """A text that is far too long is refused after only its start has been read."""
        context, tokens = self._engine.context_length, 0
        piece = max(context, _LEAST_PIECE)
        for start in range(0, len(text), piece) if len(text) > _CHARACTERS_FOR_A_TOKEN * piece else ():
            # A cut may break a token into several.
            if (
                tokens := tokens + len(self.tokenizer.encode(text[start : start + piece])) - _SLACK_FOR_A_CUT
            ) >= context:
                raise ContextLengthError(tokens, context, at_least=True)
        return text


def _size_while_rendering(messages: list[Message]) -> int:
    """Texts are joined, and marked where they spell a tag. What the template makes of them it counts itself."""
    texts = (text for message in messages for text in (*message.parts, message.reasoning) if isinstance(text, str))
    return sum(2 * sys.getsizeof(text) + text.count("<") * _MARK_BYTES for text in texts)
