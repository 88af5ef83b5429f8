"""`run`: the answer goes to standard output, and the thinking to standard error."""

import sys
from argparse import Namespace
from contextlib import closing, suppress
from typing import Any

from ovserve.cli.common import given_fields
from ovserve.common.config import EngineConfig
from ovserve.errors import ContextLengthError
from ovserve.llm import LLM
from ovserve.system.posix import shows_styles
from ovserve.system.streams import read_input

Message = dict[str, Any]


def run(options: Namespace) -> None:
    prompt = options.prompt
    if sys.stdin and not sys.stdin.isatty():  # what is piped in comes first, as a question is usually about it
        prompt = "\n\n".join(text for text in (read_input(), prompt) if text)
    system = [{"role": "system", "content": options.system}] if options.system else []
    images = [{"type": "image", "image": path.read_bytes()} for path in options.image or []]
    with LLM(options.model, options.repo, **given_fields(options, EngineConfig, exclude=["max_tokens"])) as llm:
        if prompt is None:
            _chat(llm, system, images, options)
        else:
            _answer(llm, [*system, _question(prompt, images)], options)


def _question(text: str, images: list[Message]) -> Message:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}


def _chat(llm: LLM, system: list[Message], images: list[Message], options: Namespace) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing)
    print("/clear starts again, Ctrl-C stops a reply, and Ctrl-D or /bye leaves.", file=sys.stderr)
    turns: list[Message] = []
    with suppress(EOFError):
        while (line := input(">>> ").strip()) != "/bye":
            if line == "/clear":
                turns.clear()
            elif line:
                question = _question(line, [] if turns else images)
                try:
                    answer = _answer(llm, [*system, *turns, question], options)
                except KeyboardInterrupt:
                    print()
                except ContextLengthError as error:
                    print(f"{error} Type /clear to start again.", file=sys.stderr)
                else:
                    turns += [question, {"role": "assistant", "content": answer}]


def _answer(llm: LLM, messages: list[Message], options: Namespace) -> str:
    stream = llm.stream(
        messages,
        max_tokens=options.max_tokens,
        temperature=options.temperature,
        seed=options.seed,
        chat_template_kwargs={} if options.think is None else {"enable_thinking": options.think},
    )
    answer, thinking = "", False
    with closing(stream):
        for delta in stream:
            if delta.reasoning:
                thinking = True
                print(
                    f"\033[2m{delta.reasoning}\033[0m" if shows_styles(sys.stderr) else delta.reasoning,
                    end="",
                    file=sys.stderr,
                    flush=True,
                )
            if thinking and (delta.text or delta.finish_reason):
                thinking = False
                print("\n", file=sys.stderr)
            print(delta.text, end="", flush=True)
            answer += delta.text
    print()
    if delta.finish_reason == "length" and options.max_tokens is None:
        print(f"The reply filled the context of {llm.context_length} tokens.", file=sys.stderr)
    return answer
