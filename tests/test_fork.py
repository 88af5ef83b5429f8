"""In a forked child the Python API gives an error where it would hang, and leaves the parent's model alone."""

from tests.support.forks import lines_of


def test_llms(toy):
    program = """
def load(kind=ovserve.LLM):
    return kind(sys.argv[1], device="CPU")

def add(llm):
    return llm.chat("What is 2 + 2?", temperature=0).text

in_child(lambda: add(load()))
llm, other = load(), load(ovserve.AsyncLLM)
next(stream := llm.stream_completion([5], max_tokens=300, ignore_eos=True))
in_child(
    lambda: add(llm), lambda: llm.complete("a"), lambda: list(stream), lambda: asyncio.run(other.chat("a")),
    load, lambda: ovserve.Repository(sys.argv[1]).pull("tests/data/toy"), llm.close, lambda: asyncio.run(other.close()),
)
print(list(stream)[-1].usage.completion_tokens, add(llm))
"""
    refusals = ["EngineError True"] * 4 + ["ModelError True"] * 2
    expected = ["The sum is 4.", "status 0", *refusals, "None", "None", "status 0", "300 The sum is 4."]
    assert lines_of(program, toy.folder) == expected
