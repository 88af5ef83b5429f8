"""A loaded model: its template, tokenizer and engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from ovserve.chat.constraints import Constraints
from ovserve.chat.defaults import family_sampling
from ovserve.chat.generation import Generation
from ovserve.chat.infill import Infill
from ovserve.chat.preprocessor import Preprocessor
from ovserve.chat.streaming.markup import MarkupParser
from ovserve.chat.thinking import ThinkingTokens
from ovserve.chat.tools import ToolUse, read_tools
from ovserve.common.config import EngineConfig
from ovserve.common.constraint import Constraint
from ovserve.common.events import Prompt, ThinkingBudget, TokenEngine
from ovserve.common.manifest import CONFIG, MANIFEST, TextSettings, read_record
from ovserve.common.request import Chat, Implied, SamplingParams, parse_options
from ovserve.errors import RequestError


class LoadedModel:
    def __init__(self, folder: Path, engine: TokenEngine, settings: EngineConfig) -> None:
        """It takes over the engine."""
        self.engine, self._settings = engine, settings
        try:
            text = read_record(folder / MANIFEST, TextSettings)
            self._sampling, self._config = text.sampling, read_record(folder / CONFIG, dict)
            self._preprocessor = Preprocessor(folder, text, self._config, settings, engine)
            self.tokenizer, self._format = self._preprocessor.tokenizer, self._preprocessor.chat_format
            self._constraints = Constraints(self.tokenizer, self._format, engine)
            self._infill = Infill(self.tokenizer)
            self._thinking = ThinkingTokens(self.tokenizer, self._format.thinking)
        except BaseException:
            self.close()
            raise

    @property
    def chats(self) -> bool:
        return self._preprocessor.template is not None

    def chat(self, chat: Chat, options: Mapping[str, Any]) -> Generation:
        if field := next((name for name in ("echo", "suffix") if options.get(name)), None):
            raise RequestError(f"`{field}` is for a plain completion, not for a chat.", field)
        prompt = self._preprocessor.chat(chat, tools := read_tools(chat), salt=str(options.get("cache_salt") or ""))
        thinking, may_think = self._thinking.after(prompt.tokens, continued=bool(chat.continue_final_message))
        parsed = self._options(options, thinking=may_think)
        switches = {"may_think": may_think, "thinking": thinking}
        constraint = self._constraints.write(parsed.response_format, tools, **switches, salt=parsed.cache_salt)
        budget = self._budget(parsed, constraint, begun=thinking) if may_think else None
        prompt = replace(prompt, constraint=constraint, thinking_budget=budget, bad_words=self._bad_words(parsed))
        switches["parallel"] = tools.parallel
        markup = partial(
            MarkupParser, self._format, parsed.stop_strings, tools=tools.schemas, constraint=constraint, **switches
        )
        return Generation(self.engine, self.tokenizer, [prompt], parsed, markup, self._format.markers)

    def complete(
        self, prompts: list[str] | list[list[int]], options: Mapping[str, Any], files: Sequence[tuple[str, str]] = ()
    ) -> Generation:
        """With a `suffix` it fills in the middle, and the model also sees these `files`, each a name and a text."""
        asked = self._options(options, thinking=False)
        texts: list[str | list[int]] = [*prompts]
        if asked.suffix is not None:
            if asked.echo or not all(isinstance(prompt, str) for prompt in prompts):
                raise RequestError("`suffix` needs a prompt that is text, and can't be used with `echo`.", "suffix")
            texts = [self._infill.write(str(prompt), asked.suffix, files, "suffix") for prompt in prompts]
        encoded = [self._preprocessor.text(text, prefix=asked.add_special_tokens) for text in texts]
        begun = [self._thinking.after(each.tokens)[0] for each in encoded]
        parsed = self._options(options, thinking=True) if all(begun) else asked
        if asked.suffix is not None:
            parsed = msgspec.structs.replace(parsed, stop_token_ids=parsed.stop_token_ids + self._infill.ends)
        constraint = self._constraints.write(
            parsed.response_format, ToolUse(), may_think=False, thinking=False, salt=parsed.cache_salt
        )
        whole = partial(replace, constraint=constraint, bad_words=self._bad_words(parsed))
        budgets = [self._budget(parsed, constraint, begun=each) for each in begun]
        echoes = [text if isinstance(text, str) else self.tokenizer.decode(text) for text in texts * parsed.echo]
        ready = [whole(prompt, thinking_budget=budget) for prompt, budget in zip(encoded, budgets, strict=True)]
        markup = partial(MarkupParser, self._format, parsed.stop_strings, constraint=constraint)
        return Generation(self.engine, self.tokenizer, ready, parsed, markup, self._format.markers, echoes)

    def prompt(self, chat: Chat) -> Prompt:
        """It may be longer than the context."""
        return self._preprocessor.chat(chat, read_tools(chat), bounded=False)

    def encode(self, text: str) -> list[int]:
        return self._preprocessor.encode(text)

    def close(self) -> None:
        self.engine.close()

    def _budget(self, options: SamplingParams, constraint: Constraint | None, *, begun: bool) -> ThinkingBudget | None:
        if (
            constraint and not constraint.calls_only and constraint.think_start is None
        ):  # all of the reply is its answer
            return None
        return self._thinking.budget(options.thinking_budget, begun=begun)

    def _bad_words(self, options: SamplingParams) -> tuple[tuple[int, ...], ...]:
        """A word is other tokens after a space than at the start of a line."""
        words = {form for word in options.bad_words for form in (word, word.lstrip(), f" {word.lstrip()}")}
        return tuple(tuple(self.tokenizer.encode(word)) for word in words if word.strip() or word in options.bad_words)

    def _options(self, given: Mapping[str, Any], *, thinking: bool) -> SamplingParams:
        defaults, limit = self._sampling or family_sampling(self._config, thinking=thinking), self._settings.max_tokens
        lacks = self.engine.lacks
        implied = {name: each.value for name, each in given.items() if isinstance(each, Implied)}
        given = {**given, **{name: None if name in lacks else value for name, value in implied.items()}}
        options = parse_options({**defaults, "max_tokens": limit}, given)
        if limit and (options.max_tokens or 0) > limit:
            raise RequestError(f"`max_tokens` may be at most {limit} for this model.", "max_tokens")
        if options.max_tokens is not None and options.min_tokens > options.max_tokens:
            raise RequestError("`min_tokens` may be at most `max_tokens`.", "min_tokens")
        if options.echo and options.prompt_logprobs is None:
            options = msgspec.structs.replace(options, prompt_logprobs=options.logprobs)
        for name in sorted(lacks.intersection(SamplingParams.__struct_fields__)):
            if getattr(options, name) not in (None, {}, (), "") and (name != "repetition_window" or options.penalises):
                raise RequestError(f"`{name}` can't be honoured on openvino-genai, which runs this model.", name)
        return options
