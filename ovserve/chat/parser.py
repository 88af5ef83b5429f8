"""Turns one reply's tokens into deltas of reasoning and answer."""

import codecs

from ovserve.chat.replies import Delta, Logprob
from ovserve.chat.stops import StopFilter
from ovserve.chat.tokenizer import Tokenizer
from ovserve.engine.events import Choice, Sampled

_OPEN, _CLOSE = "<think>", "</think>"


class ReplyParser:
    def __init__(self, index: int, tokenizer: Tokenizer, stops: tuple[str, ...], chat_prompt: list[int] | None) -> None:
        """Without a chat prompt the reply is a plain continuation, and all of it is text."""
        self._index, self._tokenizer = index, tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._stops = StopFilter(stops)
        self._open, self._close = (tokenizer.added.get(tag) if chat_prompt else None for tag in (_OPEN, _CLOSE))
        # The template may have opened the thinking already.
        visible = (token for token in reversed(chat_prompt or []) if tokenizer.spelling(token).strip())
        self._thinking = self._open is not None and next(visible, None) == self._open
        self._blank = True  # the answer has only white space so far
        self._trim_start = self._thinking
        self._held_space = ""
        self.tokens = self.reasoning_tokens = 0

    def feed(self, sampled: Sampled) -> Delta:
        token, last = sampled.choice.token, sampled.finish_reason is not None
        delta = Delta(self._index, tokens=[token], finish_reason=sampled.finish_reason)
        self.tokens += 1
        switches = token == self._close if self._thinking else token == self._open and self._blank
        silent = switches or sampled.finish_reason == "stop"
        text = self._decoder.decode(b"" if silent else self._tokenizer.token_bytes(token), final=last or switches)
        if self._trim_start:
            text = text.lstrip("\n")
            self._trim_start = not text

        if self._thinking or switches:
            self.reasoning_tokens += 1
            text = self._held_space + text
            delta.reasoning = text.rstrip("\n")
            self._held_space = text[len(delta.reasoning) :]
        else:
            self._blank = self._blank and not text.strip()
            delta.text = self._stops.feed(text, last=last)
            if self._stops.stopped:
                delta.finish_reason = "stop"
            if sampled.choice.logprob is not None and not silent:
                delta.logprobs.append(self._logprob(sampled.choice))
        if switches:
            self._thinking, self._trim_start, self._held_space = not self._thinking, True, ""
        return delta

    def _logprob(self, choice: Choice) -> Logprob:
        assert choice.logprob is not None
        spelling = self._tokenizer.spelling
        alternatives = tuple(Logprob(token, spelling(token), logprob) for token, logprob in choice.alternatives)
        return Logprob(choice.token, spelling(choice.token), choice.logprob, alternatives)
