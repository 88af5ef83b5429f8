"""What the formats with ChatML's turns and `<tool_call>` tags share.

Their models mix up the two forms of a call's body, so both forms are parsed, whichever the template teaches.
"""

from ovserve.chat.formats import xml_calls
from ovserve.chat.formats.base import ChatFormat
from ovserve.chat.formats.xml_calls import CALL, CLOSERS, END_CALL, END_FUNCTION, END_PARAMETER, FUNCTION
from ovserve.chat.parsing import json_calls
from ovserve.chat.parsing.arguments import ToolSchemas
from ovserve.chat.parsing.calls import CallSink, Emit
from ovserve.chat.parsing.reader import Reader, Reading
from ovserve.chat.parsing.values import repaired

_FENCES = ("```json", "```xml", "```")
# What models write after a call's arguments. Past its closing tag, only more tags are dropped.
_STRAY_TAGS = (END_FUNCTION, "</function_invocation>", "</invoke>", END_PARAMETER, END_CALL)
_LEFTOVERS = ("}", "]", "```", *_STRAY_TAGS)


class ChatML(ChatFormat):
    user_header, assistant_header = "<|im_start|>user\n", "<|im_start|>assistant\n"
    call_start, call_end, call_separator = CALL, END_CALL, "\n"
    other_call_starts = xml_calls.FUNCTIONS
    body_start: str  # of the form that its grammar writes

    def parse_call(self, reader: Reader, calls: CallSink) -> Reading[bool]:
        extras = ""
        if tagged := bool((yield from reader.skip(CALL))):
            yield from reader.space()
            while extra := (yield from reader.skip(CALL, *_FENCES)):
                extras += extra + (yield from reader.space())
        enforced = self.body_start if calls.enforced and tagged and not extras else None
        if opener := (yield from reader.skip(*xml_calls.FUNCTIONS)):
            return (yield from xml_calls.read_call(reader, calls, tagged=tagged, enforced=enforced == opener))
        if (yield from reader.peek("{", "[")):
            return (yield from json_calls.read_call(reader, calls, CLOSERS, enforced=enforced == "{"))
        return reader.drop_if_cut(FUNCTION.startswith(reader.text))

    def skip_call_end(self, reader: Reader) -> Reading[None]:
        leftovers: tuple[str, ...] = _LEFTOVERS
        yield from reader.space()
        while skipped := (yield from reader.skip(*leftovers)):
            leftovers = _STRAY_TAGS if skipped == END_CALL else leftovers
            yield from reader.space()
        yield from super().skip_call_end(reader)

    def parse_thinking(self, reader: Reader, tools: ToolSchemas, emit: Emit) -> Reading[bool]:
        while (marker := (yield from reader.until(emit, self.thinking.end, *[CALL] * bool(tools)))) == CALL:
            if calls := (yield from self._last_calls(reader, tools, emit)):
                reader.text = calls
                break
        return marker is not None

    def _last_calls(self, reader: Reader, tools: ToolSchemas, think: Emit) -> Reading[str]:
        """Models forget to end their thinking before a call, but they also write calls that they then decide against.

        So calls there count only if they are whole and the reply ends with them. Anything else is thinking.
        """
        read, following = list[str](), CALL
        while following == CALL:
            pieces = [CALL, (yield from reader.space())]
            closer = ""
            if (yield from reader.peek(FUNCTION, "{")):
                closer = (yield from reader.until(pieces.append, END_CALL, self.thinking.end, CALL)) or ""
            is_whole = _is_whole_call("".join(pieces), tools)
            if closer == END_CALL:
                pieces += closer, (yield from reader.space())
            else:
                reader.put_back(closer)
            read += pieces
            following = (yield from reader.skip(CALL, self.thinking.end)) if is_whole else ""
        following += yield from reader.space()
        if is_whole and not reader.text and not reader.cut:
            return "".join(read)
        think("".join(read))
        reader.put_back(following)
        return ""


def _is_whole_call(text: str, tools: ToolSchemas) -> bool:
    body = text.removeprefix(CALL).strip()
    if body.startswith(FUNCTION):
        name = xml_calls.clean_name(body.removeprefix(FUNCTION).partition(">")[0])
        return name in tools and body.endswith(END_FUNCTION)
    calls = json_calls.calls_in(repaired(body, closers=CLOSERS, whole=True), tools, CLOSERS)
    return bool(calls) and all(name in tools for name, _ in calls)
