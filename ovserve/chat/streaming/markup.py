"""Splits a reply's text into thinking, answer and tool calls. Whatever it can't make sense of is answer."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

from ovserve.chat.formats.base import ChatFormat
from ovserve.chat.parsing.arguments import ToolSchemas
from ovserve.chat.parsing.calls import CallSink, Emit
from ovserve.chat.parsing.reader import Reader, Reading
from ovserve.chat.replies import CallDelta, Delta
from ovserve.chat.streaming.stops import StopFilter
from ovserve.common.constraint import Constraint


class MarkupParser:
    def __init__(
        self,
        chat_format: ChatFormat,
        stops: tuple[str, ...] = (),
        *,
        may_think: bool = False,
        thinking: bool = False,
        tools: Mapping[str, dict[str, Any]] | None = None,
        parallel: bool = True,
        constraint: Constraint | None = None,
    ) -> None:
        """The prompt may have begun the `thinking`. `tools` has their schemas; with none, a call is just text."""
        self.thinking, self.calls, self.finished = thinking, 0, False
        self._format, self.stops, self._parallel = chat_format, StopFilter(stops), parallel
        self._tools = tools if isinstance(tools, ToolSchemas) else ToolSchemas(tools or {})
        self._reader, self._out = Reader(), Delta(0)
        self._held = ""  # white space, which is dropped if a marker follows
        self._last_name = ""
        self._spoke = self._answered = False  # at all, and since the last call
        self._sink = CallSink(self._tools, self._begin, constraint, parallel=parallel)
        if constraint and not constraint.calls_only:
            self._parsing = self._parse_constrained(may_think=constraint.think_start is not None)
        else:
            self._parsing = self._parse(may_think=may_think)

    def feed(self, text: str, out: Delta) -> None:
        """Adds what is now certain to `out`. If that has a finish reason, the text has ended."""
        reader, self._out = self._reader, out
        reader.feed(text)
        reader.ended, reader.cut = out.finish_reason is not None, out.finish_reason == "length"
        if not self.finished:
            next(self._parsing, None)

    def _parse(self, *, may_think: bool) -> Reading[None]:
        reader, markers = self._reader, self._format.thinking
        if may_think and not self.thinking:
            space = yield from reader.space()
            self.thinking = bool((yield from reader.skip(markers.opening)))
            reader.put_back("" if self.thinking else space)
        if self.thinking:
            yield from self._skip_line_breaks()
            has_ended = yield from self._format.parse_thinking(reader, self._tools, self._think)
            self._held, self.thinking = "", not has_ended
            yield from self._skip_line_breaks()
        if may_think:
            yield from reader.skip(*markers.answer_starts)
        yield from self._answer(self._say, with_calls=bool(self._tools))

    def _parse_constrained(self, *, may_think: bool) -> Reading[None]:
        """The reply is calls, or else an answer in which a marker is just text.

        As for the grammar, only the markers' own tokens begin and end the thinking, so each piece must be one token.
        """
        reader, markers = self._reader, self._format.thinking
        if may_think and not self.thinking and (yield from reader.ahead(1)) and reader.text == markers.start:
            self.thinking, reader.text = True, ""
            yield from reader.skip(markers.opening.removeprefix(markers.start))
        if self.thinking:
            yield from self._skip_line_breaks()
            while (yield from reader.ahead(1)) and not reader.text.endswith(markers.end):
                self._think(reader.take(len(reader.text)))
            self._held, self.thinking, reader.text = "", not reader.text, ""
            if (yield from reader.ahead(1)) and reader.text in markers.blank_lines:
                reader.text = ""
        heads = list(map(self._format.call_head, self._tools))
        if (yield from reader.peek(*heads)) or (reader.cut and any(head.startswith(reader.text) for head in heads)):
            yield from self._answer(str, with_calls=True)
        else:
            yield from reader.skip(*markers.answer_starts[:1] if may_think else ())
            yield from self._answer(self._say, with_calls=False)

    def _answer(self, say: Callable[[str], object], *, with_calls: bool) -> Reading[None]:
        reader, chat_format, sink = self._reader, self._format, self._sink
        starts = (chat_format.call_start, *chat_format.other_call_starts) if with_calls else ()
        while not self.finished and (start := (yield from reader.until(say, *starts))):
            reader.put_back(start)
            reader.mark()
            if (yield from chat_format.parse_call(reader, sink)):
                self._held = ""
                self.finished |= not self._parallel and bool(self.calls)
                if not self.finished:
                    yield from chat_format.skip_call_end(reader)
            else:
                say(reader.marked() or reader.take(len(start)))
            if say is str and self._last_name not in sink.strict:
                sink.enforced = False  # the grammar leaves free all that follows the name of a tool that isn't strict
        if not self.finished:
            self._out.text += self.stops.feed(self._held if self._answered or not self.calls else "", last=True)

    def _begin(self, name: str) -> Emit:
        index, self._held, self._answered, self._last_name = self.calls, "", False, name
        if not self.finished:  # by a stop string, earlier in the same piece
            self.calls += 1
            self._out.text += self.stops.feed("", last=True)
            self._out.tool_calls.append(CallDelta(index, f"call_{secrets.token_hex(12)}", name))

        def emit(arguments: str) -> None:
            if arguments and index < self.calls:
                if not self._out.tool_calls:
                    self._out.tool_calls.append(CallDelta(index))
                self._out.tool_calls[-1].arguments += arguments

        return emit

    def _think(self, text: str) -> None:
        text = self._held + text
        self._out.reasoning += (certain := text.rstrip("\n"))
        self._held = text[len(certain) :]

    def _say(self, text: str) -> None:
        text = self._held + text
        certain = text.rstrip() if self._tools else text
        self._held = text[len(certain) :]
        if certain and not self.finished:
            certain = certain if self._answered or not self.calls else "\n" * self._spoke + certain.lstrip()
            self._out.text += self.stops.feed(certain, last=False)
            self._answered = self._spoke = True
            self.finished = self.stops.matched is not None

    def _skip_line_breaks(self) -> Reading[None]:
        while (yield from self._reader.skip("\n")):
            pass
