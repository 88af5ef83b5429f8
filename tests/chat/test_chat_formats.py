"""A made-up chat format, which shares no marker with the real ones, works once it is in the registry."""

import json
from contextlib import closing

import pytest

import ovserve
from ovserve.chat import formats
from ovserve.chat.formats.base import ChatFormat, ThinkingMarkers
from ovserve.chat.grammars.calls import json_arguments
from ovserve.chat.model import LoadedModel
from ovserve.chat.parsing import json_calls
from ovserve.chat.replies import collect
from ovserve.common.config import EngineConfig
from ovserve.common.events import Choice, Sampled
from ovserve.common.request import Chat
from ovserve.engine.grammar import Grammars
from tests.support.models import copy_toy, unpack, user

# All are special tokens of the toy, and so have no text unless a format asks for it.
NOTES, END_NOTES, SAY, TURN = "<|box_start|>", "<|box_end|>", "<|quad_start|>", "<|quad_end|>"
CALL, ARGUMENTS = "<|object_ref_start|>", "<|object_ref_end|>"
TEMPLATE = (
    "{% for tool in tools %}{{ tool.function.name }};{% endfor %}"
    f"{{% for message in messages %}}{TURN}{{{{ message.role }}}}:{{{{ message.content }}}}{{% endfor %}}"
    f"{TURN}assistant:{{% if enable_thinking %}}{NOTES}notes\n{{% endif %}}"
)
CITY = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
TOOLS = [{"function": {"name": "visit", "parameters": CITY, "strict": True}}, {"function": {"name": "wait"}}]
VISIT, WAIT = f'{CALL}visit{ARGUMENTS}{{"city": "Rome"}}', f"{CALL}wait{ARGUMENTS}{{}}"
BOTH = [("visit", {"city": "Rome"}), ("wait", {})]


class Boxes(ChatFormat):
    """Its thinking and its answer are named channels, and its calls have no closing marker."""

    user_header, assistant_header = f"{TURN}user:", f"{TURN}assistant:"
    thinking = ThinkingMarkers(NOTES, END_NOTES, after_start="notes\n", answer_starts=(f"{SAY}say:",))
    call_start, other_markers = CALL, (ARGUMENTS, SAY)

    def matches(self, template):
        return NOTES in template

    def call_head(self, name):
        return f"{CALL}{name}{ARGUMENTS}"

    def call_tail(self, schema, grammar, *, forced):
        return json_arguments(schema, grammar)

    def parse_call(self, reader, calls):
        names = {self.call_head(name): name for name in calls.tools}
        if not (head := (yield from reader.skip(*names))):
            return reader.drop_if_cut(any(head.startswith(reader.text) for head in names))
        return (yield from json_calls.read_arguments(reader, calls, names[head], enforced=calls.enforced))


class Scripted:
    """An engine that says what it is told to."""

    context_length, lacks = 1000, frozenset()

    def submit(self, prompt, options, index, deliver):
        self.prompt = prompt
        for token in self.tokens:
            deliver(Sampled(Choice(token), None))
        deliver(Sampled(Choice(0), "stop"))
        return lambda: None


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boxes")
    (copy_toy(folder / "boxes") / "chat_template.jinja").write_text(TEMPLATE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "FORMATS", (Boxes(), *formats.FORMATS))
        yield ovserve.Repository(folder / "repo").pull(str(folder / "boxes"))


@pytest.fixture(scope="module")
def model(boxes):
    return LoadedModel(boxes.folder, Scripted(), EngineConfig())


def deltas(model, text, **fields):
    model.engine.tokens = model.tokenizer.encode(text)
    return list(model.chat(Chat(user("Hi"), tools=TOOLS, **fields), {}).stream())


def calls_of(reply):
    return [(call.name, json.loads(call.arguments)) for call in reply.tool_calls]


@pytest.mark.parametrize(
    ("template", "name"),
    [("<tool_call><function=", "Qwen3Coder"), ("<tool_call>", "Hermes"), ("<function=", "Generic"), ("", "Generic")],
)
def test_the_template_decides_the_format(template, name):
    assert type(formats.detect_format(template)).__name__ == name


@pytest.mark.parametrize(
    ("text", "effort", "expected"),
    [
        (f"{NOTES}notes\nHm.{END_NOTES}{SAY}say:Yes.", None, ("Hm.", "Yes.", [])),
        (f"Hm.{END_NOTES}{VISIT}{WAIT}", "high", ("Hm.", "", BOTH)),
        (f"{SAY}say:Off we go. {VISIT}", None, ("", "Off we go.", BOTH[:1])),
        (f"{CALL}nobody", None, ("", f"{CALL}nobody", [])),
        ("<think>a</think><tool_call>{}", None, ("", "<think>a</think><tool_call>{}", [])),
    ],
)
def test_a_reply_is_parsed_by_the_formats_own_markers(model, text, effort, expected):
    reply = collect(deltas(model, text, reasoning_effort=effort))
    assert (reply.reasoning, reply.text, calls_of(reply)) == expected


def test_thinking_answer_and_arguments_are_streamed(model):
    stream = deltas(model, f'{NOTES}notes\na b{END_NOTES}{SAY}say:c d{CALL}wait{ARGUMENTS}{{"why": "e f g"}}')
    assert [delta.reasoning for delta in stream if delta.reasoning] == ["a", " b"]
    assert [delta.text for delta in stream if delta.text] == ["c", " d"]
    assert " f" in [call.arguments for delta in stream for call in delta.tool_calls]
    assert stream[-1].finish_reason == "tool_calls"


def test_the_prompt_has_the_formats_turns_and_thinking(model):
    begun = {"role": "assistant", "content": "So", "reasoning_content": "Hm."}
    prompt = model.prompt(Chat([*user("Hi"), begun], tools=TOOLS, continue_final_message=True))
    decode, asked = model.tokenizer.decode, f"visit;wait;{TURN}user:"
    assert prompt.tokens == model.tokenizer.encode(f"{asked}Hi{TURN}assistant:{NOTES}notes\nHm.{END_NOTES}{SAY}say:So")
    assert [decode(prompt.tokens[:end]) for end in prompt.boundaries] == [asked, f"{asked}Hi{TURN}assistant:"]


def test_a_strict_tool_is_held_from_the_formats_start_of_a_call(boxes, model):
    deltas(model, "")
    with closing(Grammars(boxes.folder, boxes.manifest.vocabulary).guide(model.engine.prompt.constraint)) as guide:
        guide.ready.result(10)
        for text, is_free in [("<tool_call>", True), (WAIT, True), (VISIT[:-6], False), (VISIT[-6:], True)]:
            for token in model.tokenizer.encode(text):
                assert (allowed := guide.allowed()) is None or token in allowed
                guide.consume(token)
            assert (guide.allowed() is None) == is_free, text


@pytest.mark.parametrize("engine", ["auto", "genai"])
def test_a_forced_call_and_a_response_format_follow_the_thinking(boxes, engine, tmp_path):
    """The toy has never seen this format, so all of it comes from the grammar and the budget."""
    folder = boxes.folder if engine == "auto" else unpack("qwen2", tmp_path)
    if engine == "genai":
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    options = {"reasoning_effort": "high", "thinking_budget": 3, "temperature": 0, "max_tokens": 200}
    with ovserve.LLM(folder, engine=engine) as llm:
        called = llm.chat("Hi", tools=TOOLS, tool_choice={"function": {"name": "visit"}}, **options)
        chosen = llm.chat("Hi", response_format={"type": "choice", "choice": ["red"]}, **options)
        spelled = llm._model.tokenizer.decode(called.tokens)
    assert (called.text, calls_of(called), called.finish_reason) == ("", BOTH[:1], "tool_calls")
    assert called.reasoning and f"{END_NOTES}{CALL}visit{ARGUMENTS}" in spelled
    assert (chosen.text, bool(chosen.reasoning), chosen.finish_reason) == ("red", True, "stop")
