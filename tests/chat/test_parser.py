import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovserve.chat.parser import ReplyParser
from ovserve.chat.stops import StopFilter
from ovserve.engine.events import Choice, Sampled


@given(st.lists(st.text("abc", max_size=4), min_size=1), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stops_dont_depend_on_the_pieces(pieces, stops):
    whole = "".join(pieces)
    ends = (end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops)))
    end = next(ends, None)
    expected = whole if end is None else whole[: end - max(len(stop) for stop in stops if whole[:end].endswith(stop))]
    stop_filter, text = StopFilter(tuple(stops)), ""
    for index, piece in enumerate(pieces):
        if not stop_filter.stopped:
            text += stop_filter.feed(piece, last=index == len(pieces) - 1)
    assert (text, stop_filter.stopped) == (expected, end is not None)


@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning", "text"),
    [
        ("<think>\n", "a\n\nb\n</think>\n\nc\n", "a\n\nb", "c\n"),
        ("assistant\n", "<think>\na\n</think>\n\nc", "a", "c"),
        ("<think>\n", "cut short", "cut short", ""),
        ("<think>\n\n</think>\n\n", "a <think> tag", "", "a <think> tag"),
        ("assistant\n", "\n  \ufffd 𠜎 👩‍🔬", "", "\n  \ufffd 𠜎 👩‍🔬"),
        (None, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_replies_are_parsed(llm, prompt, reply, reasoning, text):
    tokenizer = llm._model.tokenizer
    parser = ReplyParser(0, tokenizer, (), prompt and tokenizer.encode(prompt))
    *tokens, last = tokenizer.encode(reply)
    deltas = [parser.feed(Sampled(Choice(token), None)) for token in tokens]
    deltas.append(parser.feed(Sampled(Choice(last), "length")))
    assert ("".join(d.reasoning for d in deltas), "".join(d.text for d in deltas)) == (reasoning, text)
