"""Turns a chat or a text into an engine's prompt."""

from pathlib import Path
from typing import Any

from ovserve.chat.images import ImageReader
from ovserve.chat.media import read_media
from ovserve.chat.messages import ImageSource, normalise
from ovserve.chat.prompts import Boundaries, place_images
from ovserve.chat.template import ChatTemplate
from ovserve.chat.tokenizer import Tokenizer
from ovserve.chat.tools import ToolUse
from ovserve.converters.manifest import TEMPLATE, TextSettings
from ovserve.engine.events import Prompt
from ovserve.errors import ContextLengthError, RequestError
from ovserve.graphs.families import read_architecture
from ovserve.request import Chat
from ovserve.settings import Settings

MAX_IMAGES = 100
_CHARACTERS_FOR_A_TOKEN, _LEAST_PIECE, _SLACK_FOR_A_CUT = 6, 16_384, 64


class Preprocessor:
    def __init__(
        self, folder: Path, text: TextSettings, config: dict[str, Any], settings: Settings, context_length: int
    ) -> None:
        self._settings, self._context_length, self.template, self._images = settings, context_length, None, None
        self.tokenizer = Tokenizer(folder, text.vocabulary)
        self._boundaries = Boundaries(self.tokenizer)
        if (folder / TEMPLATE).is_file():
            self.template = ChatTemplate((folder / TEMPLATE).read_text(encoding="utf-8"), text.vocabulary)
        if text.images and (vision := read_architecture(config).vision):
            self._images = ImageReader(text.images, vision.token_side, settings.image_pixels)
            self._placeholder = vision.placeholder

    def chat(self, chat: Chat, tools: ToolUse, *, salt: str = "", bounded: bool = True) -> Prompt:
        """Unless it is `bounded`, it may be longer than the context."""
        if self.template is None:
            raise RequestError("This model has no chat template; ask for a plain completion.", "messages")
        messages = normalise(chat.messages)
        sources = [part for message in messages for part in message.parts if isinstance(part, ImageSource)]
        if sources and not self._images:
            raise RequestError("This model doesn't take images.", "messages")
        if len(sources) > MAX_IMAGES:
            raise RequestError(f"A request may have {MAX_IMAGES} images, not {len(sources)}.", "messages")
        text = self.template.render(chat, messages, tools.definitions)
        tokens = self.tokenizer.encode(self._within_reach(text) if bounded else text)
        if not (sources and self._images):
            return Prompt(tokens, (), self._boundaries.find(tokens))
        images, length = [], len(tokens)
        for source in sources:
            images.append(image := self._images.read(read_media(source.url, self._settings)))
            if (length := length + image.rows * image.columns - 1) >= self._context_length:
                raise ContextLengthError(length, self._context_length, at_least=True)  # before the rest take memory
        tokens, placed = place_images(tokens, images, self._placeholder)
        return Prompt(tokens, placed, self._boundaries.find(tokens))

    def text(self, prompt: str | list[int]) -> Prompt:
        """The caller is the template here, so control tokens in a prompt count as such."""
        tokens = self.encode(self._within_reach(prompt)) if isinstance(prompt, str) else prompt
        self.tokenizer.check(tokens, "prompt")
        return Prompt(tokens, (), self._boundaries.find(tokens))

    def encode(self, text: str) -> list[int]:
        tokens, prefix = self.tokenizer.encode(text), self.tokenizer.vocabulary.prompt_prefix
        return tokens if tokens[: len(prefix)] == prefix else prefix + tokens

    def _within_reach(self, text: str) -> str:
        """A text that is far too long is refused after only its start has been read."""
        context, tokens = self._context_length, 0
        piece = max(context, _LEAST_PIECE)
        for start in range(0, len(text), piece) if len(text) > _CHARACTERS_FOR_A_TOKEN * piece else ():
            # A cut may break a token into several.
            if (
                tokens := tokens + len(self.tokenizer.encode(text[start : start + piece])) - _SLACK_FOR_A_CUT
            ) >= context:
                raise ContextLengthError(tokens, context, at_least=True)
        return text
