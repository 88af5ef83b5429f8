"""Splits a reply's text into thinking, answer and tool calls. Whatever it can't make sense of is answer."""

import json
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from ovserve.chat.parsing import json_calls, xml_calls
from ovserve.chat.parsing.reader import Reader, Reading
from ovserve.chat.parsing.stops import StopFilter
from ovserve.chat.parsing.xml_calls import CALL, END_CALL, END_FUNCTION, FUNCTION
from ovserve.chat.replies import CallDelta, Delta

THINK, END_THINK = "<think>", "</think>"


class MarkupParser:
    def __init__(
        self,
        stops: tuple[str, ...],
        *,
        may_think: bool = False,
        thinking: bool = False,
        tools: Mapping[str, dict[str, Any]] | None = None,
        parallel: bool = True,
    ) -> None:
        """The prompt may have begun the `thinking`. `tools` has their schemas; with none, a call is just text."""
        self.thinking, self.calls, self.finished = thinking, 0, False
        self.stops, self._tools, self._parallel = StopFilter(stops), tools or {}, parallel
        self._reader, self._out, self._cut = Reader(), Delta(0), False
        self._held = ""  # white space, which is dropped if a tag follows
        self._spoke = self._answered = False  # at all, and since the last call
        self._parsing = self._parse(may_think)

    def feed(self, text: str, out: Delta) -> None:
        """Adds what is now certain to `out`. If that has a finish reason, the text has ended."""
        self._reader.text += text
        self._reader.ended, self._cut, self._out = out.finish_reason is not None, out.finish_reason == "length", out
        if not self.finished:
            next(self._parsing, None)

    def _parse(self, may_think: bool) -> Reading[None]:
        reader = self._reader
        if may_think and not self.thinking:
            space = yield from reader.space()
            self.thinking = bool((yield from reader.skip(THINK)))
            reader.text = reader.text if self.thinking else space + reader.text
        if self.thinking:
            yield from self._thoughts()
        markers = (CALL, FUNCTION) if self._tools else ()
        while not self.finished and (marker := (yield from reader.until(self._say, *markers))):
            if (yield from self._call(marker)):
                self.finished |= not self._parallel
        if not self.finished:
            self._out.text += self.stops.feed(self._held if self._answered or not self.calls else "", last=True)

    def _thoughts(self) -> Reading[None]:
        reader = self._reader
        yield from self._skip_line_breaks()
        while (marker := (yield from reader.until(self._think, END_THINK, *[CALL] * bool(self._tools)))) == CALL:
            if calls := (yield from self._last_calls()):
                reader.text = calls
                break
        self._held, self.thinking = "", marker is None
        yield from self._skip_line_breaks()

    def _last_calls(self) -> Reading[str]:
        """Models forget to end their thinking before a call, but they also write calls that they then decide against.

        So calls there count only if they are whole and the reply ends with them. Anything else is thinking.
        """
        reader, read, following = self._reader, list[str](), CALL
        while following == CALL:
            pieces = [CALL, (yield from reader.space())]
            closer = ""
            if (yield from reader.peek(FUNCTION, "{")):
                closer = (yield from reader.until(pieces.append, END_CALL, END_THINK, CALL)) or ""
            is_whole = self._is_whole_call("".join(pieces))
            if closer == END_CALL:
                pieces += closer, (yield from reader.space())
            else:
                reader.text = closer + reader.text
            read += pieces
            following = (yield from reader.skip(CALL, END_THINK)) if is_whole else ""
        following += yield from reader.space()
        if is_whole and not reader.text and not self._cut:
            return "".join(read)
        self._think("".join(read))
        reader.text = following + reader.text
        return ""

    def _is_whole_call(self, text: str) -> bool:
        body = text.removeprefix(CALL).strip()
        if body.startswith(FUNCTION):
            name = xml_calls.clean_name(body.removeprefix(FUNCTION).partition(">")[0])
            return name in self._tools and body.endswith(END_FUNCTION)
        return (call := json_calls.parse_whole(body)) is not None and call[0] in self._tools

    def _call(self, marker: str) -> Reading[bool]:
        """False if it was no call after all."""
        reader, read = self._reader, [marker]
        if marker == CALL:
            read += (yield from reader.space()), (yield from reader.skip(FUNCTION))
        if read[-1] == FUNCTION:
            read.append((yield from reader.name(">")) or "")
            # Models leave out the outer tag, but only a known name tells that from prose.
            name = xml_calls.clean_name(read[-1])
            if not name or not (marker == CALL or name in self._tools):
                return self._say_all(read)
            emit = self._begin(name)
            whole = yield from xml_calls.read_arguments(reader, self._tools.get(name, {}), emit)
            emit("" if self._cut and not whole else "}")
        elif not (yield from reader.peek("{")):
            return self._say_all(read)
        elif name := (yield from json_calls.read_head(reader, read)) or "":
            emit = self._begin(name)
            lacking = yield from json_calls.stream_object(reader, emit)
            emit("" if self._cut and not reader.text else lacking)
            yield from reader.space()
            yield from reader.skip("}")
        else:
            closer = yield from reader.until(read.append, END_CALL)
            if not (call := json_calls.parse_whole("".join(read[1:]))):
                return self._say_all([*read, closer or ""])
            self._begin(call[0])(json.dumps(call[1], ensure_ascii=False))
        yield from reader.space()
        if not (yield from reader.skip(END_CALL)) and reader.ended and END_CALL.startswith(reader.text):
            reader.text = ""
        return True

    def _begin(self, name: str) -> Callable[[str], None]:
        index, self._held, self._answered = self.calls, "", False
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

    def _say_all(self, pieces: list[str]) -> bool:
        self._say("".join(pieces))
        return False

    def _skip_line_breaks(self) -> Reading[None]:
        while (yield from self._reader.skip("\n")):
            pass
