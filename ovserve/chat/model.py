"""A loaded model: its template, tokenizer and engine."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ovserve.chat.constraints import Constraints
from ovserve.chat.defaults import family_sampling
from ovserve.chat.generation import Generation
from ovserve.chat.parsing.markup import END_THINK, THINK, MarkupParser
from ovserve.chat.preprocessor import Preprocessor
from ovserve.chat.tools import ToolUse, read_tools
from ovserve.converters.manifest import CONFIG, MANIFEST, TextSettings, read_record
from ovserve.engine.events import Prompt, TokenEngine
from ovserve.errors import RequestError
from ovserve.request import Chat, Options, parse_options
from ovserve.settings import Settings


class LoadedModel:
    def __init__(self, folder: Path, engine: TokenEngine, settings: Settings) -> None:
        """It takes over the engine."""
        self.engine, self._settings = engine, settings
        try:
            text = read_record(folder / MANIFEST, TextSettings)
            self._sampling, self._config = text.sampling, read_record(folder / CONFIG, dict)
            self._preprocessor = Preprocessor(folder, text, self._config, settings, engine.context_length)
            self.tokenizer, template = self._preprocessor.tokenizer, self._preprocessor.template
            self._constraints = Constraints(self.tokenizer, template.call_form if template else "json", engine.lacks)
        except BaseException:
            self.close()
            raise

    @property
    def chats(self) -> bool:
        return self._preprocessor.template is not None

    def chat(self, chat: Chat, options: Mapping[str, Any]) -> Generation:
        prompt = self._preprocessor.chat(chat, tools := read_tools(chat), salt=str(options.get("cache_salt") or ""))
        # The template may have begun the thinking, or have begun and ended it.
        last, opens = self._last_visible(prompt.tokens), self.tokenizer.added.get(THINK)
        thinking = opens is not None and last == opens
        may_think = (
            opens is not None and last != self.tokenizer.added.get(END_THINK) and not chat.continue_final_message
        )
        parsed = self._options(options, thinking=thinking or may_think)
        constraint = self._constraints.write(parsed.response_format, tools, may_think=may_think, thinking=thinking)
        prompt = replace(prompt, constraint=constraint)
        switches = {"may_think": may_think, "thinking": thinking, "parallel": tools.parallel}
        markup = partial(MarkupParser, parsed.stop_strings, tools=tools.schemas, **switches)
        return Generation(self.engine, self.tokenizer, [prompt], parsed, markup)

    def complete(self, prompts: list[str] | list[list[int]], options: Mapping[str, Any]) -> Generation:
        encoded, opens = list(map(self._preprocessor.text, prompts)), self.tokenizer.added.get(THINK)
        parsed = self._options(options, thinking=all(self._last_visible(each.tokens) == opens for each in encoded))
        constraint = self._constraints.write(parsed.response_format, ToolUse(), may_think=False, thinking=False)
        whole = [replace(prompt, constraint=constraint) for prompt in encoded]
        return Generation(self.engine, self.tokenizer, whole, parsed, partial(MarkupParser, parsed.stop_strings))

    def prompt(self, chat: Chat) -> Prompt:
        """It may be longer than the context."""
        return self._preprocessor.chat(chat, read_tools(chat), bounded=False)

    def encode(self, text: str) -> list[int]:
        return self._preprocessor.encode(text)

    def close(self) -> None:
        self.engine.close()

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

    def _require(self, field: str) -> None:
        if field in self.engine.lacks:
            raise RequestError(f"`{field}` can't be honoured on openvino-genai, which runs this model.", field)
