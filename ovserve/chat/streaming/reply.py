"""Turns one reply's tokens into deltas."""

import codecs
from collections.abc import Iterable

from ovserve.chat.replies import Delta, Logprob
from ovserve.chat.streaming.markup import MarkupParser
from ovserve.chat.tokenizer import Tokenizer
from ovserve.common.events import Choice, Sampled
from ovserve.common.request import SamplingParams


class TokenRoles:
    """What added tokens mean in the replies to one request."""

    def __init__(self, tokenizer: Tokenizer, options: SamplingParams, markers: Iterable[str] = ()) -> None:
        added, stops = tokenizer.added, options.stop_strings
        # A stop string that is a tag must end the reply even where the tag is markup, and never reaches the answer.
        self.stop_strings = {added[stop]: stop for stop in stops if stop in added}
        self.stop_ids = frozenset(options.stop_token_ids)
        # A special token has no text, but some tokenizers flag a format's markers as special, and a stop may spell one.
        self.spelled = {added[marker] for marker in markers if marker in added}
        if stops or not options.skip_special_tokens:
            wanted = "\0".join(stops)
            self.spelled |= {id for text, id in added.items() if text in wanted or not options.skip_special_tokens}


class ReplyParser:
    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        markup: MarkupParser,
        options: SamplingParams,
        roles: TokenRoles,
        echo: str,
    ) -> None:
        self._index, self._tokenizer, self._markup = index, tokenizer, markup
        self._options, self._roles, self._echo = options, roles, echo
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.tokens = self.reasoning_tokens = self.cached_tokens = 0

    def feed(self, sampled: Sampled, prompt: list[int]) -> Delta:
        delta, is_first = Delta(self._index, finish_reason="length"), not self.tokens
        self.cached_tokens = sampled.cached_tokens
        if self._options.max_tokens != 0:
            self._read(sampled, delta)
        if is_first:
            delta.text = self._echo + delta.text
            if self._options.prompt_logprobs is not None:
                delta.prompt_logprobs = list(map(self._logprob, (Choice(prompt[0]), *sampled.prompt_logprobs)))
        return delta

    def _read(self, sampled: Sampled, delta: Delta) -> None:
        token, markup, options = sampled.choice.token, self._markup, self._options
        markup.stops.active = self.tokens >= options.min_tokens
        stop = self._roles.stop_strings.get(token) if markup.stops.active else None
        is_end, was_thinking = sampled.finish_reason == "stop" or stop is not None, markup.thinking
        delta.tokens, delta.finish_reason = [token], "stop" if is_end else sampled.finish_reason
        spell = self._tokenizer.spelling if token in self._roles.spelled else self._tokenizer.token_bytes
        markup.feed(self._decoder.decode(b"" if is_end else spell(token), final=bool(delta.finish_reason)), delta)

        self.tokens += 1
        if was_thinking or markup.thinking:
            self.reasoning_tokens += 1
        # Evaluators that echo a prompt drop the last logprob unseen, so there an end token must have one too.
        elif sampled.choice.logprob is not None and (options.echo or not is_end):
            delta.logprobs.append(self._logprob(sampled.choice))
        delta.reasoning *= options.include_reasoning
        if markup.stops.matched is not None:
            delta.finish_reason, delta.stop_string = "stop", markup.stops.matched
        elif markup.calls and (is_end or markup.finished):
            delta.finish_reason = "tool_calls"
        elif sampled.finish_reason != "stop":
            delta.stop_string = stop
        if options.include_stop_str_in_output:
            is_stop_id = is_end and token in self._roles.stop_ids
            delta.text += delta.stop_string or spell(token).decode(errors="replace") * is_stop_id

    def _logprob(self, choice: Choice) -> Logprob:
        spelling = self._tokenizer.spelling
        alternatives = tuple(Logprob(token, spelling(token), logprob) for token, logprob in choice.alternatives)
        return Logprob(choice.token, spelling(choice.token), choice.logprob, alternatives, choice.rank)
