"""Embeddings: one vector for each text, pooled as the model's own files say."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ovserve.backends.backend import Tensors
from ovserve.backends.encoder_text import EncoderText, Row
from ovserve.common.config import EncoderConfig, Pooling
from ovserve.common.tensors import TEXT, Port, Signature, Tensor
from ovserve.converters.source import Source
from ovserve.converters.tasks import read_modules
from ovserve.errors import ModelError, RequestError
from ovserve.graphs.runtime import ov

_POOLED = "sentence_embedding"  # the output of an export that has all of sentence-transformers' steps
_MODES: dict[str, Pooling] = {"cls": "cls", "mean": "mean", "max": "max", "lasttoken": "last"}


class Embedder:
    def __init__(self, source: Source, model: ov.Model, settings: EncoderConfig) -> None:
        self._text, self._truncate, modules = EncoderText(source, settings), settings.truncate, read_modules(source)
        self.pad_token, self._frame = self._text.pad_token, self._text.frame(pair=False)
        outputs = {name: port for port in model.outputs for name in port.names}
        wanted = ["last_hidden_state", "token_embeddings"]
        self.output = next(filter(outputs.get, [*wanted, _POOLED] if settings.pooling else [_POOLED, *wanted]), "")
        if not self.output:
            raise ModelError(f"{source.name} gives no hidden states; export it for feature-extraction.")
        self._pooling = None if self.output == _POOLED else _read_pooling(source, modules, settings)
        self._prompt = _read_prompt(source, modules)
        # A model that was trained for dot products means something by its vectors' lengths.
        self._normalize = ("Normalize" in modules or not modules) if settings.normalize is None else settings.normalize
        width = outputs[self.output].partial_shape[-1]
        self.signature = Signature(
            (Port("input", TEXT, (-1,)), Port("truncate", "BOOL", (1,), True), Port("dimensions", "INT64", (1,), True)),
            (
                Port("embedding", "FP32", (-1, width.get_length() if width.is_static else -1)),
                Port("num_input_tokens", "INT64", (-1,)),
            ),
        )

    def rows(self, inputs: Mapping[str, Tensor]) -> list[Row]:
        truncate = inputs["truncate"].values()[0] if "truncate" in inputs else self._truncate
        texts = self._text.encode([self._prompt + text for text in inputs["input"].texts()], "input")
        room = self._text.context_length - len(self._frame)
        for index, tokens in enumerate(texts):
            if len(tokens) > room and not truncate:
                raise RequestError(
                    f"Text {index} has {len(tokens)} tokens, and the model takes {room}; shorten it or set `truncate`.",
                    "input",
                )
        rows = [self._frame.around(index, tokens[:room]) for index, tokens in enumerate(texts)]
        if not all(rows):
            raise RequestError("This model can't embed an empty text.", "input")
        return rows

    def reduce(self, output: np.ndarray, mask: np.ndarray) -> np.ndarray:
        lengths = mask.sum(axis=1)
        match self._pooling:
            case "cls":
                output = output[:, 0]
            case "last":
                output = output[np.arange(len(mask)), lengths - 1]
            case "max":
                output = output.max(axis=1, where=mask[..., None] > 0, initial=-np.inf)
            case "mean":
                output = np.einsum("bt,btw->bw", (mask / lengths[:, None]).astype(np.float32), output)
        return output.astype(np.float32)

    def join(self, rows: list[Row], inputs: Mapping[str, Tensor]) -> Tensors:
        vectors = np.array([row.result for row in rows])
        if "dimensions" in inputs:
            if not 1 <= (dimensions := inputs["dimensions"].values()[0]) <= vectors.shape[1]:
                raise RequestError(f"`dimensions` must be from 1 to {vectors.shape[1]}.", "dimensions")
            vectors = vectors[:, :dimensions]
        if self._normalize:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return {
            "embedding": Tensor.of(vectors),
            "num_input_tokens": Tensor.of(np.array(list(map(len, rows)), np.int64)),
        }


def _pooling_config(source: Source, modules: Mapping[str, str]) -> dict[str, Any]:
    return source.read_json(f"{modules.get('Pooling', '1_Pooling')}/config.json", optional=True)


def _read_prompt(source: Source, modules: Mapping[str, str]) -> str:
    """What sentence-transformers puts before every text, unless it is asked for another prompt."""
    config = source.read_json("config_sentence_transformers.json", optional=True)
    prompt = str((config.get("prompts") or {}).get(config.get("default_prompt_name")) or "")
    if prompt and _pooling_config(source, modules).get("include_prompt") is False:
        raise ModelError(f"{source.name} leaves its default prompt out of the pooling, which ovserve can't.")
    return prompt


def _read_pooling(source: Source, modules: Mapping[str, str], settings: EncoderConfig) -> Pooling:
    if others := [name for name in modules if name not in ("Transformer", "Pooling", "Normalize")]:
        raise ModelError(f"{source.name} has a {others[0]} step; export it with optimum-cli, which includes that.")
    if settings.pooling:
        return settings.pooling
    config = _pooling_config(source, modules)
    flagged = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    modes = [mode.removesuffix("_tokens").removesuffix("_token") for mode in flagged] or [
        str(config.get("pooling_mode"))
    ]
    if len(modes) == 1 and modes[0] in _MODES:
        return _MODES[modes[0]]
    if settings.default_pooling and not config:
        return settings.default_pooling
    fault = f"pools by {' and '.join(modes)}, which ovserve can't" if config else "doesn't say how it pools"
    raise ModelError(f"{source.name} {fault}; give --pooling cls, mean, max or last.")
