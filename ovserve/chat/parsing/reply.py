"""Turns one reply's tokens into deltas."""

import codecs

from ovserve.chat.parsing.markup import END_THINK, THINK, MarkupParser
from ovserve.chat.parsing.xml_calls import CALL, END_CALL
from ovserve.chat.replies import Delta, Logprob
from ovserve.chat.tokenizer import Tokenizer
from ovserve.engine.events import Choice, Sampled


class ReplyParser:
    def __init__(self, index: int, tokenizer: Tokenizer, markup: MarkupParser) -> None:
        self._index, self._tokenizer, self._markup = index, tokenizer, markup
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # Some tokenizers flag these as special, and a special token has no text.
        self._tags = {tokenizer.added.get(tag) for tag in (THINK, END_THINK, CALL, END_CALL)}
        self.tokens = self.reasoning_tokens = self.cached_tokens = 0

    def feed(self, sampled: Sampled) -> Delta:
        token, markup, is_end = sampled.choice.token, self._markup, sampled.finish_reason == "stop"
        delta = Delta(self._index, tokens=[token], finish_reason=sampled.finish_reason)
        spell = self._tokenizer.spelling if token in self._tags else self._tokenizer.token_bytes
        was_thinking = markup.thinking
        markup.feed(self._decoder.decode(b"" if is_end else spell(token), final=bool(delta.finish_reason)), delta)

        self.tokens, self.cached_tokens = self.tokens + 1, sampled.cached_tokens
        if was_thinking or markup.thinking:
            self.reasoning_tokens += 1
        elif sampled.choice.logprob is not None and not is_end:
            delta.logprobs.append(self._logprob(sampled.choice))
        if markup.stops.matched is not None:
            delta.finish_reason, delta.stop_string = "stop", markup.stops.matched
        elif markup.calls and (is_end or markup.finished):
            delta.finish_reason = "tool_calls"
        return delta

    def _logprob(self, choice: Choice) -> Logprob:
        assert choice.logprob is not None
        spelling = self._tokenizer.spelling
        alternatives = tuple(Logprob(token, spelling(token), logprob) for token, logprob in choice.alternatives)
        return Logprob(choice.token, spelling(choice.token), choice.logprob, alternatives)
