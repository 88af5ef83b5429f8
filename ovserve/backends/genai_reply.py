"""One reply on openvino-genai, which can neither force a token nor start a grammar part of the way through.

So a reply may be several of its requests, each with all the tokens before it as its prompt.
"""

import json
import secrets
from typing import Any

from ovserve.common.events import Choice, Prompt, Sampled
from ovserve.common.request import GREEDY_BELOW, SamplingParams
from ovserve.engine.rules import Rules


class GenaiReply:
    def __init__(
        self, prompt: Prompt, options: SamplingParams, index: int, context_length: int, ends: set[int]
    ) -> None:
        self.tokens, self._start = list(prompt.tokens), len(prompt.tokens)
        self._options, self._index, self._model_ends = options, index, ends
        self._final_length = min(context_length, self._start + (options.max_tokens or context_length))
        self._rules, self._constraint = Rules(prompt, 0, frozenset()), prompt.constraint
        self._format = form = None if not prompt.constraint or prompt.constraint.calls_only else prompt.constraint
        self._ends = (set() if options.ignore_eos and not form else ends) | set(options.stop_token_ids)
        self._thinking = bool(form and form.thinking)
        # One token is drawn freely, to see whether the model wants to think.
        self._probing = bool(form and not form.thinking and form.think_start is not None)

    def config(self, genai: Any) -> Any:
        """For a request that goes on from `tokens`."""
        options, written = self._options, len(self.tokens) - self._start
        config = genai.GenerationConfig(max_new_tokens=self._final_length - len(self.tokens))
        config.do_sample = options.temperature >= GREEDY_BELOW and options.top_p > 0 and options.min_p < 1
        if config.do_sample:
            config.temperature, config.top_p, config.min_p = options.temperature, options.top_p, options.min_p
            config.top_k = options.top_k if options.top_k > 0 else config.top_k
            seed = hash((options.seed, self._index, written) if written else (options.seed, self._index))
            config.rng_seed = secrets.randbits(32) if options.seed is None else seed % 2**32
        for name in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
            setattr(config, name, getattr(options, name))
        is_held = self._format and not (self._thinking or self._probing)
        # A grammar ends with one of these. It has nothing else to allow then, so they can't be held back.
        if stops := self._model_ends if is_held else self._ends or self._model_ends:
            config.stop_token_ids, config.eos_token_id = stops, min(stops)
        config.min_new_tokens = 0 if is_held else max(0, min(options.min_tokens - written, config.max_new_tokens))
        config.min_new_tokens *= bool(self._ends)
        config.ignore_eos = not self._ends
        if self._constraint and is_held:
            config.structured_output_config = genai.StructuredOutputConfig(grammar=self._constraint.grammar)
        elif self._constraint and not self._format:
            start = self._constraint.trigger
            call = {"begin": start, "content": {"type": "grammar", "grammar": self._constraint.grammar}, "end": ""}
            tags = {"type": "structural_tag", "format": {"type": "triggered_tags", "triggers": [start], "tags": [call]}}
            config.structured_output_config = genai.StructuredOutputConfig(structural_tags_config=json.dumps(tags))
        return config

    def take(self, token: int) -> tuple[list[Sampled], bool]:
        """What the reply gains from a token that was drawn, and whether it needs another request to go on."""
        form, events = self._format, list[Sampled]()
        if form and self._probing:
            self._probing, self._thinking = False, token == form.think_start
            if not self._thinking:
                return [], True
        pending, is_forced = ([token], False) if self._rules.forced is None else ([self._rules.forced], True)
        while pending and not (events and events[-1].finish_reason):
            token = pending.pop()
            if form and self._thinking and token in (form.think_end, *self._model_ends, *form.banned_in_thinking):
                # The answer is still owed, however the model leaves its thinking.
                token, self._thinking, is_forced = token if form.think_end is None else form.think_end, False, True
                pending += form.blank_lines[-1:]
            events.append(self._append(token))
            if self._rules.forced is not None:
                pending, is_forced = [self._rules.forced], True
        return events, is_forced

    def _append(self, token: int) -> Sampled:
        self.tokens.append(token)
        self._rules.count(token)
        is_early = len(self.tokens) - self._start <= self._options.min_tokens and token not in self._model_ends
        if token in self._ends and not is_early:
            return Sampled(Choice(token), "stop")
        return Sampled(Choice(token), "length" if len(self.tokens) >= self._final_length else None)
