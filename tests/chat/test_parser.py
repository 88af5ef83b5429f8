import json
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovserve.chat.streaming.markup import MarkupParser
from ovserve.chat.streaming.reply import ReplyParser, TokenRoles
from ovserve.chat.streaming.stops import StopFilter
from ovserve.chat.tokenizer import Tokenizer
from ovserve.common.constraint import Constraint
from ovserve.common.events import Choice, Sampled
from ovserve.common.request import SamplingParams
from tests.support import grammars
from tests.support.grammars import CHAT_FORMATS, xml

SCHEMA = {
    "$defs": {"count": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}},
    "properties": {
        "text": {"type": "string"},
        "count": {"$ref": "#/$defs/count"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["integer", "string"]},
        "on": {"type": "boolean"},
        "list": {"type": "array"},
        "rows": {"items": {"properties": {"n": {"type": "integer"}, "id": {"type": "string"}}}},
        "small": {"type": ["integer", "string"], "maximum": 9},
        "same": {"$ref": "#/properties/text"},
        "choice": {"enum": ["1", "2"]},
        "loop": {"$ref": "#/$defs/loop"},
    },
}
TOOLS = {"f": SCHEMA, "g": {}}


parse = partial(grammars.parse, tools=TOOLS)


def both_ways(text, **options):
    reasoning, answer, calls = parse([text], **options)
    assert parse(list(text), **options) == (reasoning, answer, calls)
    return reasoning, answer, [(name, json.loads(arguments)) for name, arguments in calls]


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
        ("list", "['milk', 'eggs']", ["milk", "eggs"]),
        (
            "list",
            """[{"a": False, 'b': None}, (1, 2,), 'it\\'s', 'Bob's "x"']""",
            [{"a": False, "b": None}, [1, 2], "it's", 'Bob\'s "x"'],
        ),
        ("list", '["a\n\tb", "C:\\users\\d", "\\ud83d\\ude00", "False"]', ["a\n\tb", "C:\\users\\d", "😀", "False"]),
        ("list", "[{old: `a\n'b'`, new: 'use `c`'}]", [{"old": "a\n'b'", "new": "use `c`"}]),
        ("list", '[{"a": "say "hi", twice", "b": 1}', [{"a": 'say "hi", twice', "b": 1}]),
        ("list", '```json\n["a"\n"b"]\n```', ["a", "b"]),
        ("list", '"[1, 2]"', [1, 2]),
        ("list", '["a"</function> b', '["a"</function> b'),
        ("list", "[see below]", "[see below]"),
        ("list", "[1] and more", "[1] and more"),
        ("rows", "[{'n': '5', 'id': 7}]", [{"n": 5, "id": "7"}]),
        ("text", "['a']", "['a']"),
        ("unknown", "['a']", "['a']"),
        ("on", "TRUE", True),
        ("small", "9", 9),
        ("small", "10", "10"),
        ("same", "1", "1"),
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
        '<tool_call>\n{{"name": "f", "arguments": {"text": "a", "count": 1}}}\n</tool_call>',
        '<tool_call>\n{{"name": "f", "arguments": {{"text": "a", "count": 1}}}}\n</tool_call>',
        "<tool_call>\n{'name': 'f', 'arguments': {'text': 'a', 'count': 1}}\n</tool_call>",
        '<tool_call>\n```json\n{"name": "functions.f", "arguments": {text: "a", count: "1"}}}\n```\n</tool_call>',
        '<tool_call>\n<tool_call>[{"type": "function", "function": {"name": "F", "args": {"text": "a", "count": 1}}}]',
        '<tool_call>{"name": "f", "text": "a", "count": 1}</tool_call>',
        '<tool_call><function=f>{"text": "a", "count": 1}</function></tool_call>',
        '<tool_call><function name="f"><parameter name="text">a</text><parameter name="count">1</count></function>',
        xml(text="a", count=1).replace("</function>", "</function>\n</function>\n</function_invocation>"),
        *(
            xml(text="a", count=1).replace("</parameter>", tag)
            for tag in ("</parameter1>", "</parameter/>", "</parameter")
        ),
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


@pytest.mark.parametrize(
    "stray", ["</parameter>", "</function>", "</tool_call>", "</text>", "</function>\n</tool_call>"]
)
@pytest.mark.parametrize("rest", [{}, {"count": 1}])
def test_a_stray_closing_tag_doesnt_reach_the_file(stray, rest):
    for written in (
        xml(text=f"<p>a</p>\n{stray}", **rest),
        xml(text="<p>a</p>", **rest).replace("</parameter>", f"</parameter>\n{stray}", 1),
    ):
        assert both_ways(written) == ("", "", [("f", {"text": "<p>a</p>"} | rest)])


@pytest.mark.parametrize(
    "text",
    [
        *(f"a\n{tags}\nb" for tags in ("</parameter>", "</tool_call>", "</parameter>\n</function>\n</tool_call>")),
        *(f"It ends with {tag}" for tag in ("</parameter>", "</function>", "</tool_call>")),
        "<function>\n<parameter>\n1\n</parameter>\n</function>",
        "<text>\n</text>\n</parameters>\n</html>",
        "Write <function=name> first.",
        xml(count=2, text="b"),
        f"Two calls:\n{xml(count=2)}\n{xml('g')}\nThat is all.",
    ],
)
@pytest.mark.parametrize("rest", [{}, {"count": 1}])
def test_a_file_may_be_about_the_tags(text, rest):
    assert both_ways(xml(text=text, **rest)) == ("", "", [("f", {"text": text} | rest)])
    assert both_ways(f"{xml(text=text, **rest)}\n{xml('g', a=1)}\nDone.")[1:] == (
        "Done.",
        [("f", {"text": text} | rest), ("g", {"a": 1})],
    )


@pytest.mark.parametrize(
    "call", [xml(text="a"), '<tool_call>\n{"name": "f", "arguments": {"text": "a"}}\n</tool_call>']
)
@pytest.mark.parametrize("forced", [False, True])
def test_no_markup_is_left_wherever_max_tokens_cuts_a_call(call, forced):
    constraint = Constraint("", tools=frozenset(TOOLS)) if forced else None
    chat_format = CHAT_FORMATS["xml" if "<function" in call else "json"]
    for end in range(1 if forced else len("<tool_call>"), len(call)):
        _, answer, calls = parse(list(call[:end]), "length", constraint=constraint, chat_format=chat_format)
        assert not answer and all(name == "f" for name, _ in calls), call[:end]


@pytest.mark.parametrize(("count", "is_made"), [("1", True), ("one", False)])
@pytest.mark.parametrize(
    "template",
    [
        "<function=f>\n<parameter=count>\n%s\n</parameter>\n</function>",
        '<tool_call>{"name": "f", "arguments": {"count": "%s"}}',
    ],
)
def test_a_strict_tools_call_that_the_grammar_missed_is_made_only_if_it_fits(template, count, is_made):
    constraint = Constraint("", trigger="<tool_call>", tools=frozenset("f"))
    expected = ("", "", [("f", {"count": 1})]) if is_made else ("", template % count, [])
    assert both_ways(template % count, constraint=constraint, chat_format=CHAT_FORMATS["xml"]) == expected


def test_under_a_format_only_the_tags_own_tokens_set_the_thinking_apart():
    constraint = Constraint("", think_start=1, think_end=2)
    assert parse(["<", "think>", "a</think>"], constraint=constraint) == ("", "<think>a</think>", [])
    pieces = ["<think>", "\n", "a</", "think>", "\n", "</think>", "\n\n", "\n", "<tool_call>"]
    assert parse(pieces, constraint=constraint) == ("a</think>", "\n<tool_call>", [])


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
    *("<parameter=list>", "<parameter=small>", "</text>", "</", "\\ud83d", "\\ude00", "```", "a:"),
    *"'()`",
    *'{}[]",:\\<>\n 1é',
    *("\r\n", "null", "True", "stop", '"name"', "<tool", "</p", xml("g"), AS_JSON),
]


@settings(max_examples=1500, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25), st.data(), st.booleans(), st.sampled_from(["stop", "length"]))
def test_any_text_parses_alike_however_it_is_cut(fragments, data, thinking, finish):
    text = data.draw(
        st.sampled_from(["", "<tool_call>", "<tool_call><function=f>", xml(text="")[:41], AS_JSON[:40]])
    ) + "".join(fragments)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    options = {"finish": finish, "stops": ("stop",), "thinking": thinking, "may_think": True}
    whole = parse([text], **options)
    assert parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)], **options) == whole
    assert parse(list(text), **options) == whole
    assert finish == "length" or all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])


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
    markup = MarkupParser(CHAT_FORMATS["json"])
    parser = ReplyParser(0, tokenizer, markup, SamplingParams(), TokenRoles(tokenizer, SamplingParams()), "")
    assert "".join(parser.feed(Sampled(Choice(token), None), []).text for token in tokenizer.encode(text)) == text
