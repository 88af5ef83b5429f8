"""What grammars may cost an engine."""

import itertools
from concurrent.futures import as_completed
from dataclasses import replace
from types import SimpleNamespace

import pytest
from msgspec.structs import replace as replace_field

from ovserve import RequestError
from ovserve.chat.constraints import Constraints
from ovserve.chat.formats.hermes import Hermes
from ovserve.chat.tokenizer import Tokenizer
from ovserve.chat.tools import ToolUse
from ovserve.common.constraint import LARGEST, Constraint
from ovserve.engine import guide as guide_module
from ovserve.engine.grammar import BUDGET, Grammars
from ovserve.engine.grammar_tokenizer import grammar_tokenizer

DIGITS = Constraint('start: /[0-9]+/ "!"')


@pytest.fixture(scope="module")
def tokenizer(toy):
    return Tokenizer(toy.folder, toy.manifest.vocabulary)


@pytest.fixture
def grammars(toy):
    return Grammars(toy.folder, toy.manifest.vocabulary)


def ready(grammars, constraint):
    (guide := grammars.guide(constraint)).ready.result(10)
    return guide


def test_a_grammar_is_compiled_once_for_each_salt(grammars, monkeypatch):
    salts, compile_ = [], grammars._compile
    monkeypatch.setattr(grammars, "_compile", lambda constraint: salts.append(constraint.salt) or compile_(constraint))
    for salt in ("a", "a", "b"):
        for guide in [ready(grammars, replace(DIGITS, salt=salt)) for _ in range(3)]:
            guide.close()
    assert salts == ["a", "b"]


def test_replies_wait_for_room_and_a_small_grammar_doesnt_wait_for_them(grammars):
    large = list(map(grammars.guide, [replace(DIGITS, size=LARGEST // 4, salt="large")] * 20))
    large.append(grammars.guide(replace(DIGITS, size=LARGEST, salt="largest")))
    large[0].ready.result(10)
    ready(grammars, DIGITS)
    running = [guide for guide in large if guide.ready.done()]
    assert 1 < len(running) < BUDGET / (LARGEST // 4)
    large.pop(-2).close()  # one that gave up while it waited
    guides = {guide.ready: guide for guide in large}
    for done in as_completed(guides, 10):
        done.result()
        guides[done].close()


def test_a_matcher_that_has_grown_is_replaced_by_one_in_the_same_place(grammars, tokenizer, monkeypatch):
    monkeypatch.setattr(guide_module, "GROWTH", -(1 << 20))
    guide = ready(grammars, DIGITS)
    for token in tokenizer.encode("12!"):
        assert token in guide.allowed()
        guide.consume(token)
    assert set(guide.allowed()) == set(tokenizer.vocabulary.end_tokens)


def test_a_grammar_that_is_too_slow_fails_its_own_request(grammars, monkeypatch):
    guide = ready(grammars, DIGITS)
    monkeypatch.setattr(guide_module.time, "thread_time", itertools.count(step=0.4).__next__)
    guide.allowed()
    with pytest.raises(RequestError, match="too long for each token"):
        for _ in range(3):
            guide.allowed()


def test_a_grammar_sees_the_text_that_a_reply_shows_for_each_token(toy, tokenizer):
    padded = replace_field(toy.manifest.vocabulary, size=tokenizer.vocabulary.size + 1)
    seen = grammar_tokenizer(toy.folder, padded, Hermes().markers)
    texts = [b"" if seen.is_special_token(token) else seen.decode_bytes([token]) for token in range(seen.vocab_size)]
    shown = [tokenizer.token_bytes(token).replace(b"\xff", b"") for token in range(tokenizer.vocabulary.size)]
    assert texts == [*shown, b""]


def test_text_and_thinking_have_no_mask(grammars, tokenizer):
    write = Constraints(tokenizer, Hermes(), SimpleNamespace(lacks=frozenset())).write
    assert write(None, ToolUse([], {"f": {"type": "thing"}}), may_think=True, thinking=False) is None
    thinker = ready(grammars, write({"type": "json_object"}, ToolUse(), may_think=True, thinking=True))
    assert thinker.allowed() is None and set(tokenizer.vocabulary.end_tokens) < set(thinker.banned)

    tools = ToolUse([], {"f": {"properties": {"a": {"const": 1}}}, "g": {}}, strict=frozenset("f"))
    guide = ready(grammars, write(None, tools, may_think=True, thinking=False))
    for text, is_free in [
        ("Hello <tool_", True),
        ("call>", False),
        (" is a tag.<tool_call>", False),
        ('\n{"name": "g"', True),
        (', "arguments": {"b": 2}}\n</tool_call><tool_call>{{"name":"f", "arguments": {"a": 1}}}', False),
        ("\n</tool_call>", True),
    ]:
        for token in tokenizer.encode(text):
            assert (allowed := guide.allowed()) is None or token in allowed
            guide.consume(token)
        assert (guide.allowed() is None) == is_free, text
