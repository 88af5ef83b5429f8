"""Times each feature through each interface, and on the peers, with small and large inputs.

The engine's own column is the Python API, which adds only the text handling that every interface needs.
Speculation is off, since how well random text repeats itself would hide everything else.
"""

import argparse
import base64
import io
import json
import os
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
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
from ovserve.common.tensors import Tensor
from ovserve.graphs.runtime import ov
from ovserve.protocols.kserve import schema
from ovserve.system.machine import available_cores
from peers import OVSERVE, Command, free_port, started

REPLY_TOKENS = 32
Column = Callable[[Any], object]
Cases = dict[str, tuple[int, Callable[[], list[Any]]]]


class CannotAskError(Exception):
    """This column has no way to put that request."""


@dataclass
class Ask:
    text: str
    tokens: int = REPLY_TOKENS
    system: str = "Answer."
    image: str | None = None  # in base64
    schema: dict[str, Any] | None = None
    tools: list[dict[str, Any]] = field(default_factory=list)
    needs_server: bool = False  # for its cache, or to batch it with others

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
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return bytes(response.read())


def over_grpc(channel: grpc.Channel, model: str, inputs: dict[str, list[str]]) -> None:
    tensors = [{"name": name, "datatype": "BYTES", "shape": [len(texts)]} for name, texts in inputs.items()]
    raw = [Tensor.of_texts(texts).data for texts in inputs.values()]
    request = schema.message_type("ModelInferRequest")(model_name=model, inputs=tensors, raw_input_contents=raw)
    for reply in channel.stream_stream(f"/{schema.SERVICE}/{schema.STREAM}")(iter([request.SerializeToString()])):
        if error := schema.message_type("ModelStreamInferResponse").FromString(reply).error_message:
            raise RuntimeError(error)


def on_command_line(model: str, folder: Path, ask: Ask) -> None:
    """A process of its own, so its start is timed too."""
    if ask.needs_server or ask.schema:
        raise CannotAskError
    line = ["run", model, ask.text, "--system", ask.system, "--max-tokens", str(ask.tokens), "--temperature", "0"]
    if ask.image:
        (folder / "image.png").write_bytes(base64.b64decode(ask.image))
        line += "--image", str(folder / "image.png")
    subprocess.run([*OVSERVE, *line, "--no-speculation"], check=True, capture_output=True)


def on_llama_cpp(url: str, ask: Ask) -> None:
    shape = ask.schema and {"type": "json_schema", "json_schema": {"schema": ask.schema}}
    post(f"{url}/v1/chat/completions", ask.chat | {"response_format": shape or {"type": "text"}, "stream": True})


def on_genai(pipeline: Any, ask: Ask) -> None:
    """Its text is timed by compare_peers.py."""
    if not ask.image:
        raise CannotAskError
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(ask.image))))
    pipeline.generate(ask.text, images=[ov.Tensor(pixels)], max_new_tokens=ask.tokens, do_sample=False)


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


def chat_cases() -> Cases:
    """The rounds for each, and its requests, which are sent together. All that isn't named as cached is new."""
    long, tools = unique_prompt(16_000), [{"name": f"tool_{index}", "parameters": record(4)} for index in range(20)]
    return {
        "32 tokens in, 32 out": (5, lambda: [Ask(unique_prompt(16))]),
        "2,048 in, 1 out": (1, lambda: [Ask("Go.", 1, unique_prompt(2048))]),
        "16,000 cached, 32 out": (3, lambda: [Ask(unique_prompt(8), system=long, needs_server=True)]),
        "64 clients, 32 in, 16 out": (1, lambda: [Ask(unique_prompt(16), 16, needs_server=True) for _ in range(64)]),
        "20 cached tools, 32 out": (3, lambda: [Ask(unique_prompt(16), tools=tools, needs_server=True)]),
        "a schema of 300 keys, 32 out": (3, lambda: [Ask(unique_prompt(16), schema=record(300))]),
        "a 256 x 256 image, 1 out": (3, lambda: [Ask("What is this?", 1, image=screenshot(256, 256))]),
        "a 2-megapixel image, 1 out": (1, lambda: [Ask("What is this?", 1, image=screenshot(1920, 1080))]),
    }


def seconds(run: Column, requests: list[Any]) -> float:
    with ThreadPoolExecutor(len(requests)) as pool:
        begun = time.perf_counter()
        try:
            list(pool.map(run, requests))
        except CannotAskError:
            return 0
        return time.perf_counter() - begun


def row(name: str, rounds: int, make: Callable[[], list[Any]], columns: list[Column | None]) -> tuple[str, ...]:
    """The columns take turns. With several rounds, the median passes over the first, which fills the cache."""
    times = [[seconds(run, make()) if run else 0 for run in columns] for _ in range(rounds)]
    print(name, times, flush=True)
    return name, *(f"{median:.3g}" if median else "-" for median in map(statistics.median, zip(*times, strict=True)))


def our_columns(
    options: argparse.Namespace, work: Path, stack: ExitStack
) -> tuple[dict[str, Column], dict[str, Column]]:
    """For chats, and for embeddings."""
    llm, encoder = (
        stack.enter_context(LLM(options.llm, speculation=False)),
        stack.enter_context(Encoder(options.embedder)),
    )
    flags = ["--no-speculation", "--grpc-port", port := str(free_port()), "--rest-port"]
    url = serving([*OVSERVE, "serve", options.llm, options.embedder, *flags], work, stack)
    channel = stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{port}"))
    streamed, embedder = {"model": options.llm, "stream": True}, {"model": options.embedder}
    chats: dict[str, Column] = {
        "Python": lambda ask: list(llm.stream(**ask.chat)),
        "CLI": partial(on_command_line, options.llm, work),
        "OpenAI": lambda ask: post(f"{url}/v1/chat/completions", ask.chat | streamed),
        "Responses": lambda ask: post(f"{url}/v1/responses", ask.responses | streamed),
        "Anthropic": lambda ask: post(f"{url}/v1/messages", ask.anthropic | streamed),
        "Ollama": lambda ask: post(f"{url}/api/chat", ask.ollama | streamed),
        "KServe": lambda ask: post(f"{url}/v2/models/{options.llm}/generate_stream", ask.chat),
        "gRPC": lambda ask: over_grpc(
            channel, options.llm, {"sampling_parameters": [json.dumps(ask.chat | {"stream": True})]}
        ),
    }
    return chats, {
        "Python": encoder.embed,
        "OpenAI": lambda texts: post(f"{url}/v1/embeddings", embedder | {"input": texts}),
        "Ollama": lambda texts: post(f"{url}/api/embed", embedder | {"input": texts}),
        "KServe": lambda texts: post(
            f"{url}/v2/models/{options.embedder}/infer",
            {"inputs": [{"name": "input", "datatype": "BYTES", "shape": [len(texts)], "data": texts}]},
        ),
        "gRPC": lambda texts: over_grpc(channel, options.embedder, {"input": texts}),
    }


def peer_columns(
    options: argparse.Namespace, work: Path, stack: ExitStack
) -> tuple[dict[str, Column], dict[str, Column]]:
    chats, embeddings = dict[str, Column](), dict[str, Column]()
    if options.ggufs:
        (llm, vision, embedder), server = options.ggufs, [options.llama_server, "-t", str(available_cores())]
        flags = "-np 64 -c 32768 --kv-unified --port"
        chats["llama.cpp"] = partial(
            on_llama_cpp, serving([*server, "-m", llm, "--mmproj", vision, *flags.split()], work, stack)
        )
        url = serving([*server, "-m", embedder, "--embeddings", "--port"], work, stack)
        embeddings["llama.cpp"] = lambda texts: post(f"{url}/v1/embeddings", {"input": texts})
    if options.exports:
        import openvino_genai as genai

        chats["openvino-genai"] = partial(on_genai, genai.VLMPipeline(options.exports[0], "CPU"))
        pooling = genai.TextEmbeddingPipeline.PoolingType.MEAN
        pipeline = genai.TextEmbeddingPipeline(options.exports[1], "CPU", pooling_type=pooling)
        embeddings["openvino-genai"] = pipeline.embed_documents
    return chats, embeddings


def serving(command: Command, work: Path, stack: ExitStack) -> str:
    (server,) = stack.enter_context(started({"": command}, work)).values()
    stack.enter_context(server.running())
    return server.url


def time_starts(model: str, work: Path) -> None:
    answer, cold = ["run", model, "Hello", "--max-tokens", "1"], {"XDG_CACHE_HOME": str(work / "cache")}
    for name, line, variables, rounds in (
        ("help", ["--help"], {}, 3),
        ("warm", answer, {}, 3),
        ("cold", answer, cold, 1),
    ):
        run = partial(subprocess.run, check=True, capture_output=True, env=os.environ | variables)
        print(f"{name}: {statistics.median(seconds(run, [[*OVSERVE, *line]]) for _ in range(rounds)):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llm", help="a name in the repository")
    parser.add_argument("embedder", help="likewise")
    parser.add_argument(
        "--skip", nargs="*", default=[], help="the starts of the names of rows and columns to leave out"
    )
    parser.add_argument("--llama-server", default="llama-server", help="a native build of llama.cpp's server")
    parser.add_argument("--ggufs", nargs=3, metavar=("LLM", "VISION", "EMBEDDER"), help="for llama.cpp")
    parser.add_argument("--exports", nargs=2, metavar=("LLM", "EMBEDDER"), help="optimum-intel's, for openvino-genai")
    options = parser.parse_args()
    texts: Cases = {
        "embedding 1 text": (21, lambda: [[unique_prompt(24)]]),
        "embedding 256 texts": (3, lambda: [[unique_prompt(8 + n % 120) for n in range(256)]]),
    }
    with tempfile.TemporaryDirectory() as folder:
        with ExitStack() as stack:
            ours, theirs = our_columns(options, Path(folder), stack), peer_columns(options, Path(folder), stack)
            names = [name for name in ours[0] | theirs[0] if not name.startswith(tuple(options.skip))]
            rows = [
                row(name, *case, list(map((own | other).get, names)))
                for group, own, other in zip((chat_cases(), texts), ours, theirs, strict=True)
                for name, case in group.items()
                if not name.startswith(tuple(options.skip))
            ]
        print_table([("seconds", *names), *rows])
        time_starts(options.llm, Path(folder))


if __name__ == "__main__":
    main()
