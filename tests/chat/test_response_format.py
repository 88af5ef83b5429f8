import json
import re

import pytest

import ovserve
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
            ({"response_format": {"type": "json_schema", "schema": schema, "strict": True}}, "response_format", message)
            for schema, message in (
                ({"type": "thing"}, "thing"),
                ({"$ref": "#/absent"}, "absent"),
                ({"type": "array", "uniqueItems": True}, "uniqueItems"),
                ({"type": "integer", "minimum": 2, "maximum": 1}, "atisfiable"),
            )
        ),
        ({"response_format": {"type": "choice", "choice": []}}, "response_format", "length >= 1"),
        *(
            ({"response_format": {"type": "grammar", "grammar": grammar}}, "response_format", message)
            for grammar, message in (
                ('root ::= "a', "not valid: Unexpected end"),
                ("root ::= other", "no rule `other`"),
                ("root ::= root", "No text matches"),
                ("start: absent", "absent"),
                ("start: <|absent|>", "absent"),
                ("root ::= " + "(" * 5000, "too complex"),
                # These would overflow llguidance's stack, and fill the memory.
                ("start: T0\n" + "".join(f'T{n}: "a" T{n + 1}\n' for n in range(20_000)) + 'T20000: "b"', "can't be"),
                (f'start: %regex {{"substring_chars": "{"".join(map(str, range(150_000)))}"}}', "too much memory"),
            )
        ),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "absent"}}}, "tool_choice", "absent"),
        ({"tools": [tool("two words", {})]}, "tools", "name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_format_or_tool_is_the_requests_error(qwen_llm, options, field, message):
    with pytest.raises(ovserve.RequestError, match=message) as caught:
        qwen_llm.chat(user("Hi"), max_tokens=2, **options)
    assert caught.value.field == field


ONE_CITY = required(city="string") | {"properties": {"city": {"enum": ["Rome"]}}}
WEATHER = "What is the weather in Paris?"


def strict(name, parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


def test_the_toy_calls_a_tool_whose_parameters_are_a_union(qwen_llm):
    union = {"oneOf": [required(city="string"), required(zip="integer")]}
    options = {"tools": [tool("get_weather", union)], "tool_choice": "required", "temperature": 0}
    assert calls_of(qwen_llm.chat(WEATHER, reasoning_effort="none", **options)) == [("get_weather", {"city": "Paris"})]


@pytest.mark.parametrize("effort", ["none", "high"])
def test_under_auto_only_a_strict_tools_arguments_are_held(qwen_llm, effort):
    def ask(text, *tools):
        return qwen_llm.chat(text, tools=list(tools), temperature=0, reasoning_effort=effort, max_tokens=300)

    held, broken = strict("get_weather", ONE_CITY), tool("set_light", {"type": "thing", "$ref": "#/absent"})
    assert calls_of(ask(WEATHER, tool("get_weather", ONE_CITY))) == [("get_weather", {"city": "Paris"})]
    assert calls_of(ask(WEATHER, held, broken)) == [("get_weather", {"city": "Rome"})]
    assert calls_of(ask(WEATHER, TOOLS[0], strict("set_light", ONE_CITY))) == [("get_weather", {"city": "Paris"})]
    assert ask("Repeat: lamp", held).text == "lamp"


@pytest.mark.parametrize("effort", ["none", "high"])
@pytest.mark.parametrize("tools", [None, TOOLS[:1]])
@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"type": "regex", "regex": "<think>[a-z]{3}</think>[a-z]{3}"}, "<think>[a-z]{3}</think>[a-z]{3}"),
        ({"type": "choice", "choice": ["<tool_call>{}</tool_call>"]}, "<tool_call>{}</tool_call>"),
        ({"type": "json_schema", "schema": {"const": "</think><|im_end|>e\u0301"}}, '"</think><.im_end.>e\u0301"'),
        ({"type": "json_schema", "schema": {"const": "<function=get_weather>"}}, '"<function=get_weather>"'),
    ],
)
def test_a_tag_in_a_format_is_text(qwen_llm, wanted, pattern, tools, effort):
    options = {"temperature": 0, "reasoning_effort": effort, "max_tokens": 200, "tools": tools}
    reply = qwen_llm.chat("Repeat: lamp", response_format=wanted, **options)
    assert re.fullmatch(pattern, reply.text) or (tools and not reply.text and reply.tool_calls), reply


def test_a_model_that_may_think_takes_the_tag_for_the_answers_only_if_the_format_starts_with_it(llm):
    def ask(regex):
        wanted = {"type": "regex", "regex": regex}
        return llm.chat("Repeat: lamp", response_format=wanted, temperature=0, max_tokens=100)

    reply = ask("<think>[a-z]{3}</think>[a-z]{3}")
    assert re.fullmatch("<think>[a-z]{3}</think>[a-z]{3}", reply.text)
    assert ask("lamp<think>").text == "lamp<think>"


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"type": "choice", "choice": ["yes", "yes!", "no way"]}, "yes|yes!|no way"),
        (
            {"type": "grammar", "grammar": 'root ::= [a-z]{1,4} "s" tail # note\ntail ::= "\\u00e9" | [^\\x00-y]'},
            "[a-z]{1,4}s[^a-y]",
        ),
        ({"type": "grammar", "grammar": 'root ::= "(" [0-9] ")" | "[" root "]"'}, r"\[*\(\d\)\]*"),
        ({"type": "grammar", "grammar": 'start: WORD "=" /[0-9]/\nWORD: "a" | "bc"'}, r"(a|bc)=\d"),
    ],
)
def test_choices_and_grammars(llm, wanted, pattern):
    reply = llm.complete("Repeat: ", response_format=wanted, temperature=1.5, seed=0, n=4, max_tokens=200)
    assert all(re.fullmatch(pattern, choice.text) for choice in reply.choices), reply
