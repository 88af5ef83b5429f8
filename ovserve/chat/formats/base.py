"""What a chat format tells the template, the grammars and the streaming parser."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ovserve.chat.grammars.calls import diverging
from ovserve.chat.grammars.expressions import Expression, Text
from ovserve.chat.grammars.schemas import Schema
from ovserve.chat.grammars.values import Grammar
from ovserve.chat.messages import Message
from ovserve.chat.parsing.arguments import ToolSchemas
from ovserve.chat.parsing.calls import CallSink, Emit
from ovserve.chat.parsing.reader import Reader, Reading

Json = dict[str, Any]


@dataclass(frozen=True)
class ThinkingMarkers:
    """A reply that thinks is `start`, `after_start`, the thinking, `before_end`, `end`, `after_end` and the answer."""

    start: str  # one token; a model whose vocabulary lacks it never thinks
    end: str  # one token
    after_start: str = ""  # line breaks, perhaps after the name of a channel
    before_end: str = ""  # line breaks
    after_end: str = ""  # line breaks
    # If the answer has a channel too, each way to open it. The first is the one that follows thinking.
    answer_starts: tuple[str, ...] = ()

    @property
    def opening(self) -> str:
        """What shows that thinking has begun."""
        return self.start + self.after_start.rstrip("\n")

    @property
    def closing(self) -> str:
        """All that lies between the thinking and the answer."""
        return "".join((self.before_end, self.end, self.after_end, *self.answer_starts[:1]))

    @property
    def blank_lines(self) -> tuple[str, ...]:
        """The tokens that may follow `end` without being part of the answer."""
        return tuple(self.after_end[: length + 1] for length in range(len(self.after_end)))


THINK_TAGS = ThinkingMarkers("<think>", "</think>", after_start="\n", before_end="\n", after_end="\n\n")


class ChatFormat(ABC):
    """How a family of chat templates marks turns, thinking and tool calls. It keeps no state."""

    user_header: str  # starts a user's turn, with an added token
    assistant_header: str
    thinking: ThinkingMarkers = THINK_TAGS
    call_start: str  # wherever it appears in free text, the grammar of strict tools takes over
    call_end: str = ""
    call_separator: str | None = ""  # None if a reply has one call at most
    other_call_starts: tuple[str, ...] = ()  # `parse_call` is tried at these too; no start may begin inside another
    other_markers: tuple[str, ...] = ()  # further special tokens that the parser or a grammar must see

    @property
    def markers(self) -> tuple[str, ...]:
        """A special token adds no text to a reply, unless it is one of these."""
        own = (self.thinking.start, self.thinking.end, self.call_start, self.call_end, *self.other_markers)
        return tuple(filter(None, own))

    # The template

    @abstractmethod
    def matches(self, template: str) -> bool:
        """Whether a template's source is of this format."""

    def template_inputs(self, messages: list[Message], tools: list[Json]) -> tuple[list[Json], list[Json]]:
        """The messages and the tools, as the template takes them."""
        return [message.for_template() for message in messages], tools

    # The grammar of a call

    @abstractmethod
    def call_head(self, name: str) -> str:
        """How a forced call starts, with `call_start` in it. No tool's head may be the start of another's."""

    @abstractmethod
    def call_tail(self, schema: Schema, grammar: Grammar, *, forced: bool) -> Expression:
        """All that follows the head: arguments that fit the schema, and the end of the call."""

    def lazy_head(self, name: str) -> Expression:
        """The head after its `call_start`, in every spelling that a model may choose when nothing forces it."""
        return Text(self._after_start(name))

    def other_heads(self, names: Collection[str]) -> Expression:
        """Text after a `call_start`, up to the character which shows that it calls none of these tools."""
        return diverging(map(self._after_start, names))

    def _after_start(self, name: str) -> str:
        return self.call_head(name).partition(self.call_start)[2]

    # The parser. These are coroutines, which wait for more text whenever the reader does.

    @abstractmethod
    def parse_call(self, reader: Reader, calls: CallSink) -> Reading[bool]:
        """Reads from one of the starts of a call. If it gives False, what it has read is part of the answer."""

    def skip_call_end(self, reader: Reader) -> Reading[None]:
        """Drops the markup that follows a call's arguments."""
        for marker in (self.call_end, self.call_separator or ""):
            yield from reader.space()
            yield from reader.skip(marker.strip())
        if reader.ended and self.call_end.startswith(reader.text):
            reader.text = ""

    def parse_thinking(self, reader: Reader, tools: ToolSchemas, emit: Emit) -> Reading[bool]:
        """Emits the thinking, and reads its end. False if the reply ended first."""
        return bool((yield from reader.until(emit, self.thinking.end)))
