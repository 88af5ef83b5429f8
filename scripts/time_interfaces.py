"""Times each feature through each interface, on small and large inputs.

The engine's own column is the Python API, which adds only the text handling that every interface needs.
Speculation is off, since how well random text repeats itself would hide everything else.
"""

import argparse
import base64
import io
import json
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from PIL import Image

from ovserve import LLM, Encoder
from ovserve.bench.prompts import unique_prompt
from ovserve.cli.common import print_table
from ovserve.protocols.kserve import schema
from ovserve.tensors import Tensor
from peers import OVSERVE, Server, free_port

REPLY_TOKENS = 32


@dataclass
class Ask:
    text: str
    tokens: int = REPLY_TOKENS
    system: str = "Answer."
    image: str | None = None  # in base64
    schema: dict[str, Any] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)

    @property
    def chat(self) -> dict[str, Any]:
        images = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{self.image}"}}] * bool(self.image)
        messages = [
            {"role": "system", "content": self.system},
            {"role": "user", "content": [*images, {"type": "text", "text": self.text}]},
        ]
        shape = self.schema and {"type": "json_schema", "schema": self.schema}
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        return {
            "messages": messages,
            "tools": tools,
            "response_format": shape,
            "max_tokens": self.tokens,
            "temperature": 0,
        }

    @property
    def responses(self) -> dict[str, Any]:
        images = [{"type": "input_image", "image_url": self.image}] * bool(self.image)
        content, tools = (
            [*images, {"type": "input_text", "text": self.text}],
            [{"type": "function"} | tool for tool in self.tools],
        )
        fields = {
            "instructions": self.system,
            "input": [{"content": content}],
            "text": {"format": self.chat["response_format"]},
        }
        return fields | {"tools": tools, "max_output_tokens": self.tokens, "temperature": 0}

    @property
    def anthropic(self) -> dict[str, Any]:
        images = [{"type": "image", "source": {"type": "base64", "data": self.image}}] * bool(self.image)
        messages = [{"role": "user", "content": [*images, {"type": "text", "text": self.text}]}]
        tools = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in self.tools]
        fields = {"system": self.system, "messages": messages, "output_format": self.chat["response_format"]}
        return fields | {"tools": tools, "max_tokens": self.tokens, "temperature": 0}

    @property
    def ollama(self) -> dict[str, Any]:
        user = {"role": "user", "content": self.text, "images": [self.image] * bool(self.image)}
        fields = {"messages": [{"role": "system", "content": self.system}, user], "format": self.schema}
        return fields | {"tools": self.chat["tools"], "options": {"num_predict": self.tokens, "temperature": 0}}


def post(url: str, body: dict[str, Any]) -> bytes:
    with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
        return bytes(response.read())


def over_grpc(channel: grpc.Channel, model: str, inputs: dict[str, list[str]]) -> None:
    tensors = [{"name": name, "datatype": "BYTES", "shape": [len(texts)]} for name, texts in inputs.items()]
    raw = [Tensor.of_texts(texts).data for texts in inputs.values()]
    request = schema.message_type("ModelInferRequest")(model_name=model, inputs=tensors, raw_input_contents=raw)
    for reply in channel.stream_stream(f"/{schema.SERVICE}/{schema.STREAM}")(iter([request.SerializeToString()])):
        if error := schema.message_type("ModelStreamInferResponse").FromString(reply).error_message:
            raise RuntimeError(error)


def screenshot(width: int, height: int) -> str:
    blocks = np.random.default_rng().integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def record(keys: int) -> dict[str, Any]:
    """Its first value is too long for a reply to finish."""
    names = [f"{unique_prompt(1).strip()}_{index}" for index in range(keys)]
    properties = {
        name: {"type": "string", "minLength": 900} if name == names[0] else {"type": ["integer", "string"]}
        for name in names
    }
    return {"type": "object", "properties": properties, "required": names}


def chat_cases() -> dict[str, tuple[int, Callable[[], list[Ask]]]]:
    """The rounds for each, and its requests, which are sent together. All that isn't named as cached is new."""
    long, tools = unique_prompt(16_000), [{"name": f"tool_{index}", "parameters": record(4)} for index in range(20)]
    return {
        "32 tokens in, 32 out": (5, lambda: [Ask(unique_prompt(16))]),
        "2,048 in, 1 out": (1, lambda: [Ask("Go.", 1, unique_prompt(2048))]),
        "16,000 cached, 32 out": (3, lambda: [Ask(unique_prompt(8), system=long)]),
        "64 clients, 32 in, 16 out": (1, lambda: [Ask(unique_prompt(16), 16) for _ in range(64)]),
        "20 cached tools, 32 out": (3, lambda: [Ask(unique_prompt(16), tools=tools)]),
        "a schema of 300 keys, 32 out": (3, lambda: [Ask(unique_prompt(16), schema=record(300))]),
        "a 256 x 256 image, 1 out": (3, lambda: [Ask("What is this?", 1, image=screenshot(256, 256))]),
        "a 2-megapixel image, 1 out": (1, lambda: [Ask("What is this?", 1, image=screenshot(1920, 1080))]),
    }


def seconds(run: Callable[[Any], object], requests: list[Any]) -> float:
    with ThreadPoolExecutor(len(requests)) as pool:
        begun = time.perf_counter()
        list(pool.map(run, requests))
        return time.perf_counter() - begun


def row(name: str, rounds: int, make: Callable[[], list[Any]], interfaces: dict[str, Any]) -> tuple[str, ...]:
    """The interfaces take turns. With several rounds, the median passes over the first, which fills the cache."""
    times = [[seconds(run, make()) if run else 0 for run in interfaces.values()] for _ in range(rounds)]
    print(name, times, flush=True)
    return name, *(f"{median:.3g}" if median else "-" for median in map(statistics.median, zip(*times, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llm", help="a name in the repository")
    parser.add_argument("embedder", help="likewise")
    parser.add_argument("--skip", nargs="*", default=[], help="the starts of the names of rows to leave out")
    options, port = parser.parse_args(), free_port()
    with (
        tempfile.TemporaryDirectory() as folder,
        LLM(options.llm, speculation=False) as llm,
        Encoder(options.embedder) as encoder,
    ):
        server = Server(
            [
                *OVSERVE,
                "serve",
                options.llm,
                options.embedder,
                "--no-speculation",
                "--grpc-port",
                str(port),
                "--rest-port",
            ],
            Path(folder, "log"),
        )
        try:
            server.wait_until_ready()
            with server.running(), grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                rows = time_all(options, llm, encoder, server.url, channel)
        finally:
            server.process.kill()
    print_table(rows)
    for arguments in (["--help"], ["run", options.llm, "Hello", "--max-tokens", "1"]):
        run = partial(subprocess.run, check=True, capture_output=True)
        print(
            "ovserve",
            *arguments,
            f"{statistics.median(seconds(run, [[*OVSERVE, *arguments]]) for _ in range(3)):.2f} s",
        )


def time_all(
    options: argparse.Namespace, llm: LLM, encoder: Encoder, url: str, channel: grpc.Channel
) -> list[tuple[str, ...]]:
    streamed, embedder = {"model": options.llm, "stream": True}, {"model": options.embedder}
    chats: dict[str, Callable[[Ask], object]] = {
        "Python": lambda ask: list(llm.stream(**ask.chat)),
        "OpenAI": lambda ask: post(f"{url}/v1/chat/completions", ask.chat | streamed),
        "Responses": lambda ask: post(f"{url}/v1/responses", ask.responses | streamed),
        "Anthropic": lambda ask: post(f"{url}/v1/messages", ask.anthropic | streamed),
        "Ollama": lambda ask: post(f"{url}/api/chat", ask.ollama | streamed),
        "KServe": lambda ask: post(f"{url}/v2/models/{options.llm}/generate_stream", ask.chat),
        "gRPC": lambda ask: over_grpc(
            channel, options.llm, {"sampling_parameters": [json.dumps(ask.chat | {"stream": True})]}
        ),
    }
    embeddings = dict.fromkeys(chats) | {
        "Python": encoder.embed,
        "OpenAI": lambda texts: post(f"{url}/v1/embeddings", embedder | {"input": texts}),
        "Ollama": lambda texts: post(f"{url}/api/embed", embedder | {"input": texts}),
        "KServe": lambda texts: post(
            f"{url}/v2/models/{options.embedder}/infer",
            {"inputs": [{"name": "input", "datatype": "BYTES", "shape": [len(texts)], "data": texts}]},
        ),
        "gRPC": lambda texts: over_grpc(channel, options.embedder, {"input": texts}),
    }
    rows = [("seconds", *chats)]
    rows += [row(name, *case, chats) for name, case in chat_cases().items() if not name.startswith(tuple(options.skip))]
    rows.append(row("embedding 1 text", 21, lambda: [[unique_prompt(24)]], embeddings))
    rows.append(row("embedding 256 texts", 3, lambda: [[unique_prompt(8 + n % 120) for n in range(256)]], embeddings))
    return rows


if __name__ == "__main__":
    main()
