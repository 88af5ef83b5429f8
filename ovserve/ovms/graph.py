"""graph.pbtxt: the options of the one node that runs a model."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import text_encoding

from ovserve.errors import ModelError
from ovserve.ovms.options import TASKS, translate
from ovserve.system.atomic_files import write_text

GRAPH = "graph.pbtxt"
_CALCULATORS = {
    "HttpLLMCalculator": ("text_generation", "LLMCalculatorOptions"),
    "EmbeddingsCalculatorOV": ("embeddings", "EmbeddingsCalculatorOVOptions"),
    "RerankCalculatorOV": ("rerank", "RerankCalculatorOVOptions"),
}
_TOKEN = re.compile(r"""#.*|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\[[^\]]*\]|[{}]|[^\s:,;{}#"'\[]+|["'\[]""")
_Fields = list[tuple[str, Any]]


@dataclass(frozen=True)
class Graph:
    files: Path
    settings: dict[str, Any]


def read_graph(path: Path) -> Graph:
    try:
        tokens = [token for token in _TOKEN.findall(path.read_text(encoding="utf-8-sig")) if token[0] != "#"]
        remaining = iter([*tokens, "}"])
        nodes = [dict(value) for name, value in _fields(remaining) if name == "node"]
        if next(remaining, None) or not nodes:
            raise ValueError
        calculators = [str(node.get("calculator")) for node in nodes]
        if len(nodes) > 1 or calculators[0] not in _CALCULATORS:
            supported = ", ".join(_CALCULATORS)
            raise ModelError(f"{path} uses {' and '.join(calculators)}, but ovserve runs only one of {supported}.")
        ((_, fields),) = nodes[0]["node_options"]
        options = dict(fields)
    except (OSError, ValueError, KeyError, TypeError, StopIteration, RecursionError) as error:
        raise ModelError(f"{path} is unreadable, cut short or not a graph in protobuf's text format.") from error
    files = path.parent / str(options.pop("models_path", "."))
    settings = translate(options | {"task": _CALCULATORS[calculators[0]][0]}, str(path))
    return Graph(files, settings | {"default_pooling": "cls"})  # as OVMS pools


def write_graph(path: Path, task: str, options: Mapping[str, str]) -> None:
    """Keeps a command line's options for the server that starts later."""
    if not (calculators := [(name, kind) for name, (own, kind) in _CALCULATORS.items() if TASKS[own] == task]):
        raise ModelError(f"{path.parent} is not for text generation, embeddings or reranking, so it takes no graph.")
    calculator, kind = calculators[0]
    lines = "".join(
        f"      {name}: {json.dumps(value, ensure_ascii=False)}\n"
        for name, value in {"models_path": "./", **options}.items()
    )
    node_options = f"  node_options {{\n    [type.googleapis.com/mediapipe.{kind}] {{\n{lines}    }}\n  }}\n"
    write_text(path, f'node {{\n  calculator: "{calculator}"\n{node_options}}}\n')


def _fields(tokens: Iterator[str]) -> _Fields:
    """Up to the closing brace. protobuf's own parser would need the schemas of MediaPipe and OVMS."""
    fields: _Fields = []
    while (name := next(tokens)) != "}":
        value = next(tokens)
        if value == "}" or value in "\"'[":
            raise ValueError
        fields.append((name, _fields(tokens) if value == "{" else _scalar(value)))
    return fields


def _scalar(token: str) -> str:
    return text_encoding.CUnescape(token[1:-1]).decode() if token[0] in "\"'" else token
