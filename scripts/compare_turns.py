"""Times the first token of a chat's next turn, and of a new chat with the same system prompt, beside llama.cpp."""

import argparse
import json
import statistics
import tempfile
import time
import urllib.request
from collections import defaultdict
from itertools import product
from pathlib import Path

from ovserve.bench.load import SAMPLING
from ovserve.bench.prompts import unique_prompt
from ovserve.cli.common import print_table
from ovserve.system.machine import available_cores
from peers import OVSERVE, Command, started

SYSTEM_TOKENS, QUESTION_TOKENS, REPLY_TOKENS = 1200, 24, 32


def first_token_seconds(url: str, messages: list[tuple[str, str]]) -> float:
    body = SAMPLING | {"stream": True, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
    body["messages"] = [{"role": role, "content": content} for role, content in messages]  # type: ignore[assignment]
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    begun, arrivals = time.perf_counter(), []
    with urllib.request.urlopen(request) as response:
        for line in response:
            delta = json.loads(line[5:])["choices"][0]["delta"] if line.startswith(b"data: {") else {}
            arrivals += [time.perf_counter() - begun] * bool(delta.get("content") or delta.get("reasoning_content"))
    return arrivals[0]


def chats() -> dict[str, list[tuple[str, str]]]:
    """Words stand in for the reply, so that both servers are sent the same."""
    system, first = ("system", unique_prompt(SYSTEM_TOKENS)), ("user", unique_prompt(QUESTION_TOKENS))
    following = [("assistant", unique_prompt(REPLY_TOKENS)), ("user", unique_prompt(QUESTION_TOKENS))]
    return {
        "first turn": [system, first],
        "next turn": [system, first, *following],
        "new chat": [system, ("user", unique_prompt(QUESTION_TOKENS))],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="as for `ovserve serve`")
    parser.add_argument("--llama-server", default="llama-server", help="a native build of llama.cpp's server")
    parser.add_argument("--gguf", type=Path, nargs="+", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    commands: dict[str, Command] = {"ovserve": [*OVSERVE, "serve", options.model, "--no-grpc", "--rest-port"]}
    for gguf in options.gguf:  # with its caches of prompts at their defaults
        flags = f"-t {available_cores()} -c 16384 --port".split()
        commands[f"llama.cpp {gguf.stem}"] = [options.llama_server, "-m", gguf, *flags]
    seconds = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, started(commands, Path(folder)) as servers:
        for turns, name in product([chats() for _ in range(options.rounds)], servers):
            with servers[name].running():
                for turn, messages in turns.items():
                    seconds[turn, name].append(first_token_seconds(servers[name].url, messages))
    rows = [("first token, s", *commands, "lead")]
    for turn in chats():
        ours, *theirs = medians = [statistics.median(seconds[turn, name]) for name in commands]
        rows.append((turn, *(f"{median:.3f}" for median in medians), f"{min(theirs) / ours:.2f}x"))
    print_table(rows)


if __name__ == "__main__":
    main()
