import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovserve.chat.parsing.markup import MarkupParser
from ovserve.chat.parsing.reply import ReplyParser
from ovserve.chat.parsing.stops import StopFilter
from ovserve.chat.replies import Delta, join_calls
from ovserve.chat.tokenizer import Tokenizer
from ovserve.engine.events import Choice, Sampled

SCHEMA = {
    "$defs": {"count": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}},
    "properties": {
        "text": {"type": "string"},
        "count": {"$ref": "#/$defs/count"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["integer", "string"]},
        "on": {"type": "boolean"},
        "list": {"type": "array"},
        "choice": {"enum": ["1", "2"]},
        "loop": {"$ref": "#/$defs/loop"},
    },
}
TOOLS = {"f": SCHEMA, "g": {}}


def parse(pieces, finish="stop", stops=(), **options):
    parser, deltas = MarkupParser(stops, **{"tools": TOOLS} | options), []
    for index, piece in enumerate([*pieces, ""]):
        deltas.append(Delta(0, finish_reason=finish if index == len(pieces) else None))
        parser.feed(piece, deltas[-1])
    calls = [(call.name, call.arguments) for call in join_calls(c for d in deltas for c in d.tool_calls)]
    return "".join(d.reasoning for d in deltas), "".join(d.text for d in deltas), calls


def both_ways(text, **options):
    reasoning, answer, calls = parse([text], **options)
    assert parse(list(text), **options) == (reasoning, answer, calls)
    return reasoning, answer, [(name, json.loads(arguments)) for name, arguments in calls]


def xml(name="f", **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        *(
            ("text", text, text)
            for text in (
                "make && ./a.out < in",
                "007",
                "null",
                "",
                "\n  a\n",
                '"q" \\n',
                "a </parameter> b",
                "</function> <tool_call>",
            )
        ),
        *(("count", text, 5) for text in ("5", " 5 ", "5.0", '"5"', "005")),
        ("count", "five", "five"),
        ("count", "NaN", "NaN"),
        ("maybe", "None", None),
        ("maybe", "nullify", "nullify"),
        ("maybe", "12", "12"),
        ("either", "007", "007"),
        ("either", "7", 7),
        ("on", "True", True),
        ("on", "false", False),
        ("list", '["é", {"a": 1}]', ["é", {"a": 1}]),
        ("list", "__import__('os')", "__import__('os')"),
        ("choice", "1", "1"),
        ("loop", "1", 1),
        ("unknown", '{"a": 1}', {"a": 1}),
    ],
)
def test_arguments_are_typed_by_the_schema(key, written, value):
    assert both_ways(xml(**{key: written})) == ("", "", [("f", {key: value})])


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call><function=f><parameter=text>a</parameter><parameter=count>1</parameter></function></tool_call>",
        '<tool_call>\n<function="f">\n<parameter= text >\na\n</parameter>\n\n'
        "<parameter=count>\n1\n</parameter>\n</tool_call>\n",
        "<function=f>\n<parameter=text>\na\n<parameter=count>\n1\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=text>\na\n</parameter>\n<parameter=count>\n1",
        '<tool_call>\n{"name": "f", "arguments": {"text": "a", "count": 1}}\n</tool_call>',
        '<tool_call>{ "name" : "f", "parameters": {"text": "a", "count": 1,}\n</tool_call>',
        '<tool_call>\n{"name": "f", "arguments": {"text": "a", "count": 1\n</tool_call>',
        '<tool_call>\n{"arguments": {"text": "a", "count": 1}, "name": "f"}',
        '<tool_call>\n{"name": "f", "arguments": "{\\"text\\": \\"a\\", \\"count\\": 1}"}\n</tool_call>',
    ],
)
def test_what_models_really_write(text):
    assert both_ways(f"I will call it.\n\n{text}") == ("", "I will call it.", [("f", {"text": "a", "count": 1})])


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a\n\nb\n</think>\n\nc\n", {"thinking": True}, ("a\n\nb", "c\n", [])),
        ("a</think>c", {"thinking": True}, ("a", "c", [])),
        ("\n<think>\na\n</think>\n\nc", {"may_think": True}, ("a", "c", [])),
        ("\n a <think> tag", {"may_think": True}, ("", "\n a <think> tag", [])),
        ("<think>a</think>b", {}, ("", "<think>a</think>b", [])),
        (f"a\n{xml('g')}\n</think>\n", {"thinking": True}, ("a", "", [("g", {})])),
        ("a <tool_call> tag</think>b", {"thinking": True}, ("a <tool_call> tag", "b", [])),
        (xml(), {"tools": None}, ("", xml(), [])),
        ("Write <tool_call> or <function=h>.", {}, ("", "Write <tool_call> or <function=h>.", [])),
        ("<tool_call>{oops}</tool_call>", {}, ("", "<tool_call>{oops}</tool_call>", [])),
        (f"{xml()}\n{xml('g')}\nDone.", {}, ("", "Done.", [("f", {}), ("g", {})])),
        (f"{xml()}\n{xml('g')}", {"parallel": False}, ("", "", [("f", {})])),
        (
            '<tool_call>{"name":"g","arguments":{"a":"x\ny\\.","b":True}}',
            {},
            ("", "", [("g", {"a": "x\ny\\.", "b": True})]),
        ),
        (
            f"Q: a</think>{xml(text='Q:')}b Q: c",
            {"thinking": True, "stops": ("Q:",)},
            ("Q: a", "b ", [("f", {"text": "Q:"})]),
        ),
    ],
)
def test_thinking_text_and_calls(text, options, expected):
    assert both_ways(text, **options) == expected


DELETE, AS_JSON = xml(text="rm -r build"), '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    ("thought", "rest"),
    [
        ("I could write <tool_call><function=f> here.", "</think>No."),
        (f"{DELETE}\nNo, that is unsafe.", "</think>No."),
        (f"{DELETE}\nNo, that is unsafe.", ""),
        (DELETE, "\n</think>\n\nNo."),
        (f"{DELETE}\n{AS_JSON}", "</think>No."),
        (xml("undeclared"), "</think>"),
        (AS_JSON.replace('"g"', '"undeclared"'), ""),
        (DELETE.removesuffix("\n</function>\n</tool_call>"), "</think>"),
        ('<tool_call>{"name": "f", "arguments": {"text": "rm', ""),
    ],
)
def test_a_call_that_was_only_thought_about_is_not_made(thought, rest):
    assert both_ways(thought + rest, thinking=True) == (thought, "No." * ("No." in rest), [])


def test_only_the_calls_that_end_the_reply_count_in_the_thinking():
    both = [("f", {"text": "rm -r build"}), ("g", {})]
    for ending in ("", "\n</think>\n\n"):
        assert both_ways(f"So:\n{DELETE}\n{AS_JSON}{ending}", thinking=True) == ("So:", "", both)
    assert both_ways(f"{DELETE}</think>{AS_JSON}", thinking=True) == (DELETE, "", both[1:])
    assert both_ways(f"{DELETE} No.\n{AS_JSON}", thinking=True) == (f"{DELETE} No.", "", both[1:])
    assert both_ways(DELETE.removesuffix("</tool_call>"), thinking=True) == ("", "", both[:1])
    assert both_ways(DELETE, thinking=True, finish="length") == (DELETE, "", [])


@pytest.mark.parametrize(
    "text", [xml(text="a long text"), '<tool_call>{"name": "f", "arguments": {"text": "a long text"}}']
)
def test_a_call_that_is_cut_off_is_streamed_so_far_and_never_looks_whole(text):
    ((_, arguments),) = parse([text[: text.index(" text")]], "length")[2]
    assert arguments.rstrip('"') == '{"text": "a long'


FRAGMENTS = [
    *(
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<function=f>",
        "<function=",
        "</function>",
        "</parameter>",
    ),
    *("<parameter=text>", "<parameter=maybe>", "<parameter=count>", "<parameter=", '{"name": "f", "arguments": {'),
    *'{}[]",:\\<>\n 1é',
    *("\r\n", "null", "True", "stop", '"name"', "<tool", "</p", xml("g"), AS_JSON),
]


@settings(max_examples=1500, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25), st.data(), st.booleans(), st.sampled_from(["stop", "length"]))
def test_any_text_parses_alike_however_it_is_cut(fragments, data, thinking, finish):
    text = data.draw(st.sampled_from(["", "<tool_call>", "<tool_call><function=f>"])) + "".join(fragments)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    options = {"finish": finish, "stops": ("stop",), "thinking": thinking, "may_think": True}
    whole = parse([text], **options)
    assert parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)], **options) == whole
    assert parse(list(text), **options) == whole


@given(
    st.text().filter(lambda text: "</" not in text and "<parameter=" not in text), st.integers(), st.lists(st.text())
)
def test_any_arguments_come_back_in_both_forms(text, count, items):
    arguments = {"text": text, "count": count, "list": items}
    as_json = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': arguments})}\n</tool_call>"
    assert both_ways(xml(text=text, count=count, list=json.dumps(items)) + as_json)[2] == [("f", arguments)] * 2


@given(st.lists(st.text("abc", max_size=4), min_size=1), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stops_dont_depend_on_the_pieces(pieces, stops):
    whole = "".join(pieces)
    ends = (end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops)))
    end = next(ends, None)
    expected = whole if end is None else whole[: end - max(len(stop) for stop in stops if whole[:end].endswith(stop))]
    stop_filter, text = StopFilter(tuple(stops)), ""
    for index, piece in enumerate(pieces):
        if not stop_filter.matched:
            text += stop_filter.feed(piece, last=index == len(pieces) - 1)
    assert (text, bool(stop_filter.matched)) == (expected, end is not None)


def test_split_characters_are_joined_and_nothing_else_is_held(toy):
    tokenizer, text = Tokenizer(toy.folder, toy.manifest.vocabulary), "\n  𠜎 👩‍🔬 \ufffd"
    parser = ReplyParser(0, tokenizer, MarkupParser(()))
    assert "".join(parser.feed(Sampled(Choice(token), None)).text for token in tokenizer.encode(text)) == text
