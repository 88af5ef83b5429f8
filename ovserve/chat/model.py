"""A loaded model: its template, tokenizer and engine."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ovserve.chat.defaults import family_sampling
from ovserve.chat.formats import write_grammar
from ovserve.chat.generation import Generation
from ovserve.chat.images import ImageReader
from ovserve.chat.media import read_media
from ovserve.chat.messages import ImageSource, normalise
from ovserve.chat.parsing.markup import END_THINK, THINK, MarkupParser
from ovserve.chat.parsing.xml_calls import CALL
from ovserve.chat.prompts import Boundaries, place_images
from ovserve.chat.template import ChatTemplate
from ovserve.chat.tokenizer import Tokenizer
from ovserve.chat.tools import ToolUse, read_tools
from ovserve.converters.manifest import CONFIG, MANIFEST, TEMPLATE, TextSettings, read_record
from ovserve.engine.events import Constraint, Prompt, TokenEngine
from ovserve.errors import ContextLengthError, RequestError
from ovserve.graphs.families import read_architecture
from ovserve.request import Chat, Options, parse_options
from ovserve.settings import Settings

MAX_IMAGES = 100
_CHARACTERS_FOR_A_TOKEN, _LEAST_PIECE, _SLACK_FOR_A_CUT = 6, 16_384, 64


class LoadedModel:
    def __init__(self, folder: Path, engine: TokenEngine, settings: Settings) -> None:
        """It takes over the engine."""
        self.engine, self._settings, self._template, self._images = engine, settings, None, None
        try:
            text = read_record(folder / MANIFEST, TextSettings)
            self._sampling, self._config = text.sampling, read_record(folder / CONFIG, dict)
            self.tokenizer = Tokenizer(folder, text.vocabulary)
            self._boundaries = Boundaries(self.tokenizer)
            if (folder / TEMPLATE).is_file():
                self._template = ChatTemplate((folder / TEMPLATE).read_text(encoding="utf-8"), text.vocabulary)
            if text.images and (vision := read_architecture(self._config).vision):
                self._images = ImageReader(text.images, vision.token_side, settings.image_pixels)
                self._placeholder = vision.placeholder
        except BaseException:
            self.close()
            raise

    @property
    def chats(self) -> bool:
        return self._template is not None

    def chat(self, chat: Chat, options: Mapping[str, Any]) -> Generation:
        prompt = self._prompt(chat, tools := read_tools(chat), bounded=True)
        # The template may have begun the thinking, or have begun and ended it.
        last, opens = self._last_visible(prompt.tokens), self.tokenizer.added.get(THINK)
        thinking = opens is not None and last == opens
        may_think = (
            opens is not None and last != self.tokenizer.added.get(END_THINK) and not chat.continue_final_message
        )
        parsed = self._options(options, thinking=thinking or may_think)
        prompt = replace(prompt, constraint=self._constraint(parsed, tools, may_think=may_think, thinking=thinking))
        switches = {"may_think": may_think, "thinking": thinking, "parallel": tools.parallel}
        markup = partial(MarkupParser, parsed.stop_strings, tools=tools.schemas, **switches)
        return Generation(self.engine, self.tokenizer, [prompt], parsed, markup)

    def complete(self, prompts: list[str] | list[list[int]], options: Mapping[str, Any]) -> Generation:
        """The caller is the template here, so control tokens in a prompt count as such."""
        encoded = [self.encode(self._within_reach(prompt)) if isinstance(prompt, str) else prompt for prompt in prompts]
        for tokens in encoded:
            self.tokenizer.check(tokens, "prompt")
        opens = self.tokenizer.added.get(THINK)
        parsed = self._options(options, thinking=all(self._last_visible(tokens) == opens for tokens in encoded))
        constraint = self._constraint(parsed, ToolUse(), may_think=False, thinking=False)
        whole = [Prompt(tokens, (), self._boundaries.find(tokens), constraint) for tokens in encoded]
        return Generation(self.engine, self.tokenizer, whole, parsed, partial(MarkupParser, parsed.stop_strings))

    def prompt(self, chat: Chat) -> Prompt:
        """It may be longer than the context."""
        return self._prompt(chat, read_tools(chat), bounded=False)

    def _prompt(self, chat: Chat, tools: ToolUse, *, bounded: bool) -> Prompt:
        if self._template is None:
            raise RequestError("This model has no chat template; ask for a plain completion.", "messages")
        messages = normalise(chat.messages)
        sources = [part for message in messages for part in message.parts if isinstance(part, ImageSource)]
        if sources and not self._images:
            raise RequestError("This model doesn't take images.", "messages")
        if len(sources) > MAX_IMAGES:
            raise RequestError(f"A request may have {MAX_IMAGES} images, not {len(sources)}.", "messages")
        text = self._template.render(chat, messages, tools.definitions)
        tokens = self.tokenizer.encode(self._within_reach(text) if bounded else text)
        if not (sources and self._images):
            return Prompt(tokens, (), self._boundaries.find(tokens))
        images, length = [], len(tokens)
        for source in sources:
            images.append(image := self._images.read(read_media(source.url, self._settings)))
            if (length := length + image.rows * image.columns - 1) >= self.engine.context_length:
                raise ContextLengthError(
                    length, self.engine.context_length, at_least=True
                )  # before the rest take memory
        tokens, placed = place_images(tokens, images, self._placeholder)
        return Prompt(tokens, placed, self._boundaries.find(tokens))

    def encode(self, text: str) -> list[int]:
        tokens, prefix = self.tokenizer.encode(text), self.tokenizer.vocabulary.prompt_prefix
        return tokens if tokens[: len(prefix)] == prefix else prefix + tokens

    def close(self) -> None:
        self.engine.close()

    def _within_reach(self, text: str) -> str:
        """A text that is far too long is refused after only its start has been read."""
        context, tokens = self.engine.context_length, 0
        piece = max(context, _LEAST_PIECE)
        for start in range(0, len(text), piece) if len(text) > _CHARACTERS_FOR_A_TOKEN * piece else ():
            # A cut may break a token into several.
            if (
                tokens := tokens + len(self.tokenizer.encode(text[start : start + piece])) - _SLACK_FOR_A_CUT
            ) >= context:
                raise ContextLengthError(tokens, context, at_least=True)
        return text

    def _last_visible(self, tokens: list[int]) -> int | None:
        return next((token for token in reversed(tokens) if self.tokenizer.spelling(token).strip()), None)

    def _options(self, given: Mapping[str, Any], *, thinking: bool) -> Options:
        defaults, limit = self._sampling or family_sampling(self._config, thinking=thinking), self._settings.max_tokens
        options = parse_options({**defaults, "max_tokens": limit}, given)
        if limit and (options.max_tokens or 0) > limit:
            raise RequestError(f"`max_tokens` may be at most {limit} for this model.", "max_tokens")
        for name in ("logit_bias", "logprobs"):
            if getattr(options, name) not in (None, {}):
                self._require(name)
        return options

    def _constraint(self, options: Options, tools: ToolUse, *, may_think: bool, thinking: bool) -> Constraint | None:
        added, form = self.tokenizer.added, self._template.call_form if self._template else "json"
        if not (written := write_grammar(options.response_format, tools, form, added)):
            return None
        self._require(written[1])
        if not may_think:
            return Constraint(written[0])
        blank_lines = tuple(tokens[0] for text in ("\n", "\n\n") if len(tokens := self.tokenizer.encode(text)) == 1)
        unthinkable = (added[CALL],) if CALL in added else ()
        return Constraint(written[0], thinking, added[THINK], added.get(END_THINK), blank_lines, unthinkable)

    def _require(self, field: str) -> None:
        if field in self.engine.lacks:
            raise RequestError(f"`{field}` can't be honoured on openvino-genai, which runs this model.", field)
