"""Reranking: how well each document answers a query, from 0 to 1."""

from collections.abc import Mapping

import numpy as np
from tokenizers import Tokenizer

from ovserve.backends.backend import Tensors
from ovserve.backends.encoder_text import EncoderText, Frame, Row
from ovserve.common.config import EncoderConfig
from ovserve.common.tensors import TEXT, Port, Signature, Tensor
from ovserve.converters.source import Source
from ovserve.errors import ModelError, RequestError
from ovserve.graphs.architecture import RerankPrompt
from ovserve.graphs.families import family_of
from ovserve.graphs.runtime import ops, ov


class Reranker:
    output = "logits"
    signature = Signature(
        (Port("query", TEXT, (1,)), Port("documents", TEXT, (-1,))),
        (Port("scores", "FP32", (-1,)), Port("num_input_tokens", "INT64", (-1,))),
    )

    def __init__(self, source: Source, model: ov.Model, settings: EncoderConfig) -> None:
        self._text, self._max_chunks = EncoderText(source, settings), settings.max_chunks
        self.pad_token, tokenizer = self._text.pad_token, self._text.tokenizer
        logits = next((port for port in model.outputs if self.output in port.names), None)
        family, causal = family_of(self._text.config), logits and len(logits.partial_shape) == 3
        self._prompt = prompt = family.rerank_prompt if family else None
        if not logits or (causal and not prompt):
            raise ModelError(f"{source.name} is neither a cross-encoder nor a reranker whose prompt ovserve knows.")
        self._frame = _prompt_frame(tokenizer, prompt) if prompt else self._text.frame(pair=True)
        words = prompt.answers if prompt and causal else ()
        self._answers = [tokenizer.encode(word, add_special_tokens=False).ids[0] for word in words]
        if causal:
            _score_last_token_only(model, logits)

    def rows(self, inputs: Mapping[str, Tensor]) -> list[Row]:
        """A long document is read in windows, and gets the score of its best."""
        (query,), documents = inputs["query"].texts(), inputs["documents"].texts()
        if self._prompt:
            query, documents = self._prompt.query.format(query), [f" {document}" for document in documents]
        (asked,), room = self._text.encode([query], "query"), self._text.context_length - len(self._frame)
        if len(asked) > room // 2:
            raise RequestError(f"The query has {len(asked)} tokens, but the model takes {room // 2}.", "query")
        width = room - len(asked)
        windows = [
            (index, tokens[start : start + width])
            for index, tokens in enumerate(self._text.encode(documents, "documents"))
            for start in range(0, len(tokens) or 1, width)
        ]
        if len(windows) > self._max_chunks:
            raise RequestError(
                f"The documents fill {len(windows)} windows, of {self._max_chunks} allowed.", "documents"
            )
        return [self._frame.around(index, asked, window) for index, window in windows]

    def reduce(self, output: np.ndarray, mask: np.ndarray) -> np.ndarray:
        logits = output[:, 0, self._answers] if self._answers else output
        margins = logits[:, -1] - logits[:, 0] if logits.shape[1] > 1 else logits[:, 0]
        return np.exp(-np.logaddexp(0, -margins))

    def join(self, rows: list[Row], inputs: Mapping[str, Tensor]) -> Tensors:
        owners = np.array([row.owner for row in rows])
        scores = np.zeros(owners.max() + 1, np.float32)
        np.maximum.at(scores, owners, np.array([row.result for row in rows]))
        tokens = np.bincount(owners, list(map(len, rows))).astype(np.int64)
        return {"scores": Tensor.of(scores), "num_input_tokens": Tensor.of(tokens)}


def _prompt_frame(tokenizer: Tokenizer, prompt: RerankPrompt) -> Frame:
    tokenizer.encode_special_tokens = False
    opening, closing = (
        [(token, 0, None) for token in tokenizer.encode(text, add_special_tokens=False).ids]
        for text in (prompt.opening, prompt.closing)
    )
    tokenizer.encode_special_tokens = True
    return Frame([*opening, (0, 0, 0), (0, 0, 1), *closing])


def _score_last_token_only(model: ov.Model, logits: ov.Output) -> None:
    """The whole vocabulary at every token would take gigabytes."""
    head = logits.node.input_value(0).node
    if head.get_type_name() != "MatMul":
        raise ModelError(f"The reranker's logits come from {head.get_type_name()}, not from a product.")
    last = ops.subtract(ops.reduce_sum(model.input("attention_mask"), [1], keep_dims=True), np.int64(1))
    head.input(0).replace_source_output(ops.gather(head.input_value(0), last, 1, batch_dims=1).output(0))
    model.validate_nodes_and_infer_types()
