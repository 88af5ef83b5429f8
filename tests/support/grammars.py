"""A schema's grammar in each of its three forms, matched a byte at a time."""

import json

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ovserve.chat.formats.hermes import Hermes
from ovserve.chat.formats.qwen3_coder import Qwen3Coder
from ovserve.chat.replies import Delta, join_calls
from ovserve.chat.response_format import ResponseFormat, write_grammar
from ovserve.chat.streaming.markup import MarkupParser
from ovserve.chat.tools import ToolUse
from ovserve.common.constraint import LIMITS, Constraint

CHAT_FORMATS = {"answer": Hermes(), "xml": Qwen3Coder(), "json": Hermes()}
FORMS = tuple(CHAT_FORMATS)
_BYTES = LLTokenizer("byte")
_CLOSERS = np.frombuffer(b'"]}<,\n', np.uint8)
# Texts that a walk must have to get on, or that may mislead the parser, and that would never come by chance.
_WORDS = [b"\n</parameter>\n"] * 6 + [b'.txt"', b".txt\n</parameter>\n", b"<think>", b"</tool_call>", b"None", b"cat"]
_WEIGHTS = np.where(np.arange(256) < 127, 1, 0.02)
_WEIGHTS[_CLOSERS], _WEIGHTS[list(b" \t")] = 12, 0.3


def matcher_of(grammar):
    matcher = LLMatcher(_BYTES, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=LLParserLimits(**LIMITS))
    assert not matcher.get_error()
    return matcher


def matches(matcher, text):
    matcher, data = matcher.deep_copy(), list(text.encode())
    return matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


def xml(name="f", /, **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def parse(pieces, finish="stop", stops=(), chat_format=CHAT_FORMATS["json"], **options):
    parser, deltas = MarkupParser(chat_format, stops, **options), []
    for index, piece in enumerate([*pieces, ""]):
        deltas.append(Delta(0, finish_reason=finish if index == len(pieces) else None))
        parser.feed(piece, deltas[-1])
    calls = [(call.name, call.arguments) for call in join_calls(c for d in deltas for c in d.tool_calls)]
    return "".join(d.reasoning for d in deltas), "".join(d.text for d in deltas), calls


class Enforced:
    def __init__(self, schema, form, *, strict=False):
        self.form, self.tools = form, {} if form == "answer" else {"f": schema}
        wanted = None if self.tools else ResponseFormat("json_schema", schema=schema, strict=strict)
        use = ToolUse([], self.tools, bool(self.tools), False, frozenset(self.tools if strict else ()))
        written = write_grammar(wanted, use, CHAT_FORMATS[form], lark=True)
        self.unenforced, self.matcher = written.unenforced, matcher_of(written.text)
        self.constraint = Constraint(written.text, tools=written.tools)

    def spell(self, value):
        text = json.dumps(value, ensure_ascii=False)
        if self.form == "xml":
            return xml(**{k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in value.items()})
        return text if self.form == "answer" else f'<tool_call>\n{{"name": "f", "arguments": {text}}}\n</tool_call>'

    def accepts(self, value):
        return matches(self.matcher, self.spell(value))

    def read(self, text):
        """What a client is given."""
        _, answer, calls = parse(
            [text], tools=self.tools, constraint=self.constraint, chat_format=CHAT_FORMATS[self.form]
        )
        if self.tools:
            ((_, arguments),) = calls
            assert not answer
        return json.loads(arguments if self.tools else answer)

    def walk(self, random, longest=1500):
        """A text that the masks allow, or None if it didn't end in time. It fails where they allow nothing."""
        matcher, text = self.matcher.deep_copy(), bytearray()
        while len(text) < longest:
            if matcher.is_accepting() and (matcher.is_stopped() or random.random() < 0.3):
                return text.decode()
            chosen = list(random.choice(_WORDS))
            if random.random() < 0.6 or matcher.validate_tokens(chosen) < len(chosen):
                allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[:256]
                assert allowed.any() or matcher.is_accepting(), (text, matcher.get_error())
                if not (totals := (allowed * _WEIGHTS).cumsum())[-1]:
                    return text.decode()
                chosen = [int(totals.searchsorted(random.random() * totals[-1], side="right"))]
            assert matcher.consume_tokens(chosen), (text, matcher.get_error())
            text += bytes(chosen)
        return None
