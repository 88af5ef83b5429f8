"""Splits a reply's text into thinking, answer and tool calls. Whatever it can't make sense of is answer."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

from ovserve.chat.grammars.calls import END_FUNCTION, FUNCTION, head
from ovserve.chat.parsing import json_calls, xml_calls
from ovserve.chat.parsing.arguments import ANY, Schemas
from ovserve.chat.parsing.reader import Reader, Reading
from ovserve.chat.parsing.stops import StopFilter
from ovserve.chat.parsing.values import JsonRepair, decoded, dumps, repaired
from ovserve.chat.replies import CallDelta, Delta
from ovserve.common.constraint import CALL, END_CALL, Constraint
from ovserve.common.constraint import END_THINK as END_THINK
from ovserve.common.constraint import THINK as THINK

_FENCES = ("```json", "```xml", "```")
# What models write after a call, besides its closing tag.
_LEFTOVERS: tuple[str, ...] = (
    "}",
    "]",
    "```",
    END_FUNCTION,
    "</function_invocation>",
    "</invoke>",
    "</parameter>",
    END_CALL,
)
Emit = Callable[[str], None]


class MarkupParser:
    def __init__(
        self,
        stops: tuple[str, ...],
        *,
        may_think: bool = False,
        thinking: bool = False,
        tools: Mapping[str, dict[str, Any]] | None = None,
        parallel: bool = True,
        constraint: Constraint | None = None,
    ) -> None:
        """The prompt may have begun the `thinking`. `tools` has their schemas; with none, a call is just text."""
        self.thinking, self.calls, self.finished = thinking, 0, False
        self.stops, self._parallel = StopFilter(stops), parallel
        self._tools = tools if isinstance(tools, Schemas) else Schemas(tools or {})
        self._reader, self._out = Reader(), Delta(0)
        self._held = ""  # white space, which is dropped if a tag follows
        self._last_name = ""
        self._spoke = self._answered = False  # at all, and since the last call
        self._checked = constraint.tools if constraint else frozenset()  # their arguments must fit
        self._enforced = constraint.form if constraint else None  # the form in which a grammar sees to that
        is_formatted = constraint and not constraint.calls_only
        self._parsing = self._parse_formatted(constraint) if constraint and is_formatted else self._parse(may_think)

    def feed(self, text: str, out: Delta) -> None:
        """Adds what is now certain to `out`. If that has a finish reason, the text has ended."""
        reader, self._out = self._reader, out
        reader.feed(text)
        reader.ended, reader.cut = out.finish_reason is not None, out.finish_reason == "length"
        if not self.finished:
            next(self._parsing, None)

    def _parse(self, may_think: bool) -> Reading[None]:
        reader = self._reader
        if may_think and not self.thinking:
            space = yield from reader.space()
            self.thinking = bool((yield from reader.skip(THINK)))
            reader.put_back("" if self.thinking else space)
        if self.thinking:
            yield from self._thoughts()
        yield from self._answer(self._say, with_calls=bool(self._tools))

    def _parse_formatted(self, constraint: Constraint) -> Reading[None]:
        """The reply is calls, or else an answer in which a tag is just text.

        As for the grammar, only the tags' own tokens begin and end the thinking, so each piece must be one token.
        """
        reader = self._reader
        if not self.thinking and constraint.opens is not None and (yield from reader.ahead(1)) and reader.text == THINK:
            self.thinking, reader.text = True, ""
        if self.thinking:
            yield from self._skip_line_breaks()
            while (yield from reader.ahead(1)) and not reader.text.endswith(END_THINK):
                self._think(reader.take(len(reader.text)))
            self._held, self.thinking, reader.text = "", not reader.text, ""
            if (yield from reader.ahead(1)) and reader.text in ("\n", "\n\n"):
                reader.text = ""
        heads = [CALL + head(constraint.form, name) for name in self._tools]
        is_call = (yield from reader.peek(*heads)) or (reader.cut and any(h.startswith(reader.text) for h in heads))
        if is_call:
            yield from self._answer(str, with_calls=True)
        else:
            yield from self._answer(self._say, with_calls=False)

    def _answer(self, say: Callable[[str], object], *, with_calls: bool) -> Reading[None]:
        markers = (CALL, *xml_calls.FUNCTIONS) if with_calls else ()
        while not self.finished and (marker := (yield from self._reader.until(say, *markers))):
            self._reader.put_back(marker)
            self._reader.mark()
            if (yield from self._call()):
                self.finished |= not self._parallel and bool(self.calls)
                yield from self._skip_leftovers()
            else:
                say(self._reader.marked())
            if say is str and self._last_name not in self._checked:
                self._enforced = None  # the grammar leaves free all that follows the name of a tool that isn't strict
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
                reader.put_back(closer)
            read += pieces
            following = (yield from reader.skip(CALL, END_THINK)) if is_whole else ""
        following += yield from reader.space()
        if is_whole and not reader.text and not reader.cut:
            return "".join(read)
        self._think("".join(read))
        reader.put_back(following)
        return ""

    def _is_whole_call(self, text: str) -> bool:
        body = text.removeprefix(CALL).strip()
        if body.startswith(FUNCTION):
            name = xml_calls.clean_name(body.removeprefix(FUNCTION).partition(">")[0])
            return name in self._tools and body.endswith(END_FUNCTION)
        calls = json_calls.calls_in(repaired(body, whole=True), self._tools)
        return bool(calls) and all(name in self._tools for name, _ in calls)

    def _call(self) -> Reading[bool]:
        """False if it was no call after all. One that is cut off before its arguments is dropped."""
        reader, extras = self._reader, ""
        if tagged := bool((yield from reader.skip(CALL))):
            yield from reader.space()
            while extra := (yield from reader.skip(CALL, *_FENCES)):
                extras += extra + (yield from reader.space())
        form = self._enforced if tagged and not extras else None
        if opener := (yield from reader.skip(*xml_calls.FUNCTIONS)):
            return (yield from self._xml_call(tagged, enforced=form == "xml" and opener == FUNCTION))
        if (yield from reader.peek("{", "[")):
            return (yield from self._json_call(enforced=form == "json"))
        return self._drop_if_cut(FUNCTION.startswith(reader.text))

    def _drop_if_cut(self, is_at_end: bool) -> bool:
        if is_dropped := self._reader.cut and is_at_end:
            self._reader.text = self._held = ""
        return is_dropped

    def _xml_call(self, tagged: bool, *, enforced: bool) -> Reading[bool]:
        reader = self._reader
        if (written := (yield from reader.name(">"))) is None:
            return self._drop_if_cut(tagged and len(reader.text.split()) < 2)
        name = self._tools.resolve(xml_calls.clean_name(written))
        # Models leave out the outer tag, but only a known name tells that from prose.
        if not name or not (tagged or name in self._tools):
            return False

        def read(emit: Emit, exact: bool) -> Reading[None]:
            whole = yield from xml_calls.read_arguments(reader, self._tools.wanted(name), emit, exact=exact)
            emit("" if reader.cut and not whole else "}")

        return (yield from self._arguments(name, read, enforced=enforced and written == f"{name}>"))

    def _json_call(self, *, enforced: bool) -> Reading[bool]:
        reader, before = self._reader, len(self._reader.marked())
        if written := (yield from json_calls.read_head(reader)):
            name = self._tools.resolve(written)

            def read(emit: Emit, exact: bool) -> Reading[None]:
                return JsonRepair(reader, emit).value(ANY if exact else self._tools.wanted(name))

            return (yield from self._arguments(name, read, enforced=enforced and written == name))
        reader.put_back(reader.marked()[before:])
        repair = JsonRepair(reader, (pieces := list[str]()).append)
        yield from repair.value(ANY)
        if self._drop_if_cut(not (repair.closed or reader.text)):
            return True
        calls = [] if repair.guessed else json_calls.calls_in(decoded("".join(pieces)), self._tools)
        if not all(self._is_allowed(*call) for call in calls):
            return False
        for name, arguments in calls if self._parallel else calls[:1]:
            self._begin(name)(dumps(arguments))
        return bool(calls)

    def _arguments(self, name: str, read: Callable[[Emit, bool], Reading[None]], *, enforced: bool) -> Reading[bool]:
        """A strict tool's call that is too misshapen for the grammar to have noticed it is made only if it fits."""
        if enforced or name not in self._checked:
            yield from read(self._begin(name), name in self._checked)
            return True
        yield from read((pieces := list[str]()).append, False)
        if is_allowed := self._is_allowed(name, decoded("".join(pieces))):
            self._begin(name)("".join(pieces))
        return is_allowed

    def _is_allowed(self, name: str, arguments: Any) -> bool:
        return name not in self._checked or (arguments is not None and self._tools.wanted(name).fits(arguments))

    def _skip_leftovers(self) -> Reading[None]:
        reader, leftovers = self._reader, _LEFTOVERS
        while not self.finished:
            yield from reader.space()
            if not (skipped := (yield from reader.skip(*leftovers))):
                break
            leftovers = _LEFTOVERS[3:] if skipped == END_CALL else leftovers
        if reader.ended and END_CALL.startswith(reader.text):
            reader.text = ""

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
