"""How the cost of a request grows with each thing that has a limit, and how soon one past the limit is refused.

What makes a prompt longer is sent to /tokenize, which does all but run the model.
"""

import argparse
import json
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

from time_interfaces import record, screenshot

from ovserve.bench.prompts import unique_prompt
from ovserve.cli.common import print_table
from peers import OVSERVE, started

Json = dict[str, Any]
CHAT, TOKENIZE = "/v1/chat/completions", "/tokenize"


def chat(content: Any = "Hi", **fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 8, "ignore_eos": True} | fields


def turns(count: int) -> Json:
    return chat(messages=[{"role": ("user", "assistant")[n % 2], "content": unique_prompt(20)} for n in range(count)])


def tools(count: int, **fields: Any) -> Json:
    return chat(tools=[{"function": {"name": f"f{n}", "parameters": record(4)}} for n in range(count)], **fields)


def formatted(schema: Json) -> Json:
    return chat(response_format={"type": "json_schema", "schema": schema})


def nested(depth: int) -> Json:
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "integer"}


def photo(pixels: int) -> Json:
    return chat([{"type": "image", "image": screenshot(side := int(pixels**0.5), side)}])


# The route, a usual size, one past the limit, and the body for a size.
CASES: dict[str, tuple[str, int, int, Callable[[int], Json]]] = {
    "words": (TOKENIZE, 20_000, 5_000_000, lambda count: chat(unique_prompt(count))),
    "letters with no space": (
        TOKENIZE,
        20_000,
        20_000_000,
        lambda count: chat(unique_prompt(count // 4).replace(" ", "")),
    ),
    "messages": (TOKENIZE, 200, 100_000, turns),
    "tools": (TOKENIZE, 50, 10_000, tools),
    "pixels": (TOKENIZE, 2_000_000, 90_000_000, photo),
    "keys of a schema": (CHAT, 100, 0, lambda count: formatted(record(count))),
    "depth of a schema": (CHAT, 9, 400, lambda depth: formatted(nested(depth))),
    "stop strings": (CHAT, 6, 10_000, lambda count: chat(stop=[unique_prompt(20) for _ in range(count)])),
    "n": (CHAT, 4, 10_000, lambda count: chat(n=count)),
}


def seconds(url: str, body: Json, status: int) -> float:
    data, begun = json.dumps(body).encode(), time.perf_counter()
    try:
        response = urllib.request.urlopen(url, data)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        if response.status != status:
            raise RuntimeError(response.read()[:500])
    return time.perf_counter() - begun


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Qwen3.5, as for `ovserve serve`")
    commands = {"": [*OVSERVE, "serve", parser.parse_args().model, "--no-grpc", "--rest-port"]}
    rows = [("seconds", "usual size", "usual", "ten times", "ratio", "refusal")]
    with tempfile.TemporaryDirectory() as folder, started(commands, Path(folder)) as servers, servers[""].running():
        url = servers[""].url
        for name, (route, size, too_many, make) in CASES.items():
            usual, large = (min(seconds(url + route, make(n), 200) for _ in range(2)) for n in (size, 10 * size))
            refusal = f"{seconds(url + CHAT, make(too_many), 400):.3f}" if too_many else "-"
            rows.append((name, f"{size:,}", f"{usual:.3f}", f"{large:.3f}", f"{large / usual:.1f}", refusal))
            print(rows[-1], flush=True)
    print_table(rows)


if __name__ == "__main__":
    main()
