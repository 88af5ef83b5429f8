import json
import re

import pytest
from llguidance import LLMatcher, LLTokenizer

import ovserve
from ovserve.chat.formats import _json, write_grammar
from ovserve.chat.tools import ToolUse
from tests.support.models import user

SCHEMA = {
    "type": "object",
    "properties": {"sum": {"$ref": "#/$defs/small"}, "mood": {"enum": ["glad", "sad"]}},
    "required": ["sum", "mood"],
    "additionalProperties": False,
    "$defs": {"small": {"type": "integer", "minimum": 0, "maximum": 99}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def required(**types):
    return {
        "type": "object",
        "properties": {key: {"type": kind} for key, kind in types.items()},
        "required": list(types),
    }


TOOLS = [
    tool("get_weather", required(city="string")),
    tool("set_light", required(room="string", on="boolean")),
    tool("report", SCHEMA),
]


def matches(grammar, text):
    matcher = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(grammar), log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def fits(text):
    value = json.loads(text)
    return list(value) == ["sum", "mood"] and 0 <= value["sum"] <= 99 and value["mood"] in ("glad", "sad")


@pytest.fixture(scope="module")
def smol_llm(smol):
    with ovserve.LLM(smol.folder) as llm:
        yield llm


@pytest.mark.parametrize("effort", ["none", "high"])
@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 1, "top_k": 0, "seed": 1, "n": 4}])
def test_a_schema_and_a_regex_hold_with_thinking_on_and_off(qwen_llm, effort, sampling):
    def ask(response_format):
        reply = qwen_llm.chat("What is 37 + 45?", response_format=response_format, reasoning_effort=effort, **sampling)
        assert {(c.finish_reason, c.reasoning[:5]) for c in reply.choices} == {("stop", "Ones:" * (effort == "high"))}
        return [choice.text for choice in reply.choices]

    assert all(map(fits, ask(FORMAT)))
    assert all(re.fullmatch(r"The sum/is \d\d!", text) for text in ask({"type": "regex", "regex": r"The sum/is \d\d!"}))


def test_a_real_model_writes_any_object_and_a_plain_completion_is_held_too(smol_llm):
    question = "Give the name and the age of Bob, who is 3, in JSON."
    reply = smol_llm.chat(question, response_format={"type": "json_object"}, temperature=0, max_tokens=200)
    assert isinstance(json.loads(reply.text), dict)
    assert fits(smol_llm.complete("Answer: ", response_format=FORMAT, temperature=2).text)


@pytest.mark.parametrize("effort", ["none", "high"])
def test_tool_choice_in_all_its_forms(qwen_llm, effort):
    def ask(text, **options):
        reply = qwen_llm.chat(text, tools=TOOLS, temperature=0, reasoning_effort=effort, max_tokens=300, **options)
        assert reply.finish_reason == ("tool_calls" if reply.tool_calls else "stop")
        return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] or reply.text

    weather, both = (
        "What is the weather in Paris and Tokyo?",
        [("get_weather", {"city": c}) for c in ("Paris", "Tokyo")],
    )
    assert ask(weather) == ask(weather, tool_choice="required") == ask(weather, response_format=FORMAT) == both
    assert ask(weather, parallel_tool_calls=False) == both[:1]
    assert ask("Turn off the kitchen light.", tool_choice="required") == [
        ("set_light", {"room": "kitchen", "on": False})
    ]
    assert ask(weather, tool_choice="none") == "I have no tool for that."
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert ask(weather, tool_choice=allowed) == "I have no tool for that."
    ((name, arguments),) = ask("What is 2 + 2?", tool_choice={"type": "function", "function": {"name": "report"}})
    assert (name, fits(json.dumps(arguments))) == ("report", True)


def test_a_model_that_never_learnt_tools_can_be_made_to_call_one(smol_llm):
    (call,) = smol_llm.chat("Report 7.", tools=TOOLS[2:], tool_choice="required", parallel_tool_calls=False).tool_calls
    assert (call.name, fits(call.arguments)) == ("report", True)


def test_a_call_that_is_cut_off_finishes_with_length(qwen_llm):
    whole = qwen_llm.chat("What is the weather in Paris?", tools=TOOLS, temperature=0)
    cut = qwen_llm.chat("What is the weather in Paris?", tools=TOOLS, temperature=0, max_tokens=len(whole.tokens) - 12)
    assert (cut.finish_reason, cut.tool_calls[0].name, cut.tool_calls[0].arguments.endswith("}")) == (
        "length",
        "get_weather",
        False,
    )


@pytest.mark.parametrize(
    ("options", "field", "message"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format", "lacks"),
        ({"response_format": {"type": "yaml"}}, "response_format", "yaml"),
        ({"response_format": {"type": "regex", "regex": "(a"}}, "response_format", "regex"),
        *(
            ({"response_format": {"type": "json_schema", "schema": schema}}, "response_format", message)
            for schema, message in (
                ({"type": "thing"}, "thing"),
                ({"$ref": "#/absent"}, "absent"),
                ({"type": "array", "uniqueItems": True}, "uniqueItems"),
                ({"type": "integer", "minimum": 2, "maximum": 1}, "atisfiable"),
            )
        ),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "absent"}}}, "tool_choice", "absent"),
        ({"tools": [tool("two words", {})]}, "tools", "name"),
    ],
)
def test_a_bad_format_or_tool_is_the_requests_error(qwen_llm, options, field, message):
    with pytest.raises(ovserve.RequestError, match=message) as caught:
        qwen_llm.chat(user("Hi"), **options)
    assert caught.value.field == field


@pytest.mark.parametrize(("text", "valid"), [(r'"\u4f60"', True), (r'"\ud83d\ude00"', True), (r'"\ud83d"', False)])
def test_a_string_may_escape_any_character(text, valid):
    assert matches(f"start: {_json({'type': 'string'}, lenient=False)}", text) == valid


CITY, ZIP = required(city="string"), required(zip="integer")
KINDS = {"properties": {"kind": {"enum": ["city", "zip"]}}, "required": ["kind"], "$defs": {"zip": ZIP}}
KINDS["oneOf"] = [
    {"properties": {"kind": {"const": "city"}}, "allOf": [CITY]},
    {"properties": {"kind": {"const": "zip"}}, "$ref": "#/$defs/zip"},
]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"oneOf": [CITY, ZIP]}, [{"city": "a"}, {"zip": 1}], [{}, {"city": "a", "zip": 1}, {"zip": "a"}]),
        ({"anyOf": [CITY, {"type": "null"}]}, [{"city": "a"}], [{}]),
        ({"allOf": [CITY, ZIP]}, [{"city": "a", "zip": 1}], [{"city": "a"}, {"zip": 1}]),
        (KINDS, [{"kind": "city", "city": "a"}, {"kind": "zip", "zip": 1}], [{"kind": "zip", "city": "a"}]),
        ({"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}], [{}]),
        ({"required": ["a"], "allOf": [{"$ref": "#"}]}, [{"a": 1}], [{}]),
    ],
)
def test_a_forced_call_fits_one_branch_of_its_schema(schema, valid, invalid):
    grammar, _ = write_grammar(None, ToolUse([], {"f": schema}, required=True), "xml", {})

    def accepts(arguments):
        body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
        return matches(grammar, f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>")

    assert list(map(accepts, valid + invalid)) == [True] * len(valid) + [False] * len(invalid)


def test_a_schema_with_a_million_branches_is_refused():
    schema = {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(20)]}
    with pytest.raises(ovserve.RequestError, match="too many branches"):
        write_grammar(None, ToolUse([], {"f": schema}, required=True), "xml", {})


def test_the_toy_calls_a_tool_whose_parameters_are_a_union(qwen_llm):
    options = {"tools": [tool("get_weather", {"oneOf": [CITY, ZIP]})], "tool_choice": "required", "temperature": 0}
    (call,) = qwen_llm.chat("What is the weather in Paris?", reasoning_effort="none", **options).tool_calls
    assert json.loads(call.arguments) == {"city": "Paris"}
