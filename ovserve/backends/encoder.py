"""Embedding and reranking models. The texts of all waiting calls are batched by length."""

import bisect
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np

from ovserve.backends.backend import Needs, TensorBackend, Tensors
from ovserve.backends.compiling import WholeModel
from ovserve.backends.encoder_text import Row
from ovserve.backends.pooling import Embedder
from ovserve.backends.scoring import Reranker
from ovserve.common.config import EncoderConfig
from ovserve.common.manifest import EXPORTED_MODEL, Task
from ovserve.common.tensors import Signature, Tensor
from ovserve.converters.source import FolderSource
from ovserve.engine.loop import StepLoop
from ovserve.errors import EngineError, ModelError, RequestError
from ovserve.graphs.runtime import ov

# Larger batches fall out of a CPU's caches, and make short calls wait.
_CPU_STEP_TOKENS, _GPU_STEP_TOKENS = 1024, 8192
# How much shorter than its batch's longest a row may be.
_PADDING_SHARE, _PADDING_TOKENS = 0.1, 2
_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "beam_idx")


class Head(Protocol):
    """What tells an embedding model from a reranker."""

    signature: Signature
    output: str
    pad_token: int

    def rows(self, inputs: Mapping[str, Tensor]) -> list[Row]: ...

    def reduce(self, output: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """One result for each row of a batch."""

    def join(self, rows: list[Row], inputs: Mapping[str, Tensor]) -> Tensors: ...


class EncoderBackend(TensorBackend):
    def __init__(self, files: Path, task: Task, settings: EncoderConfig) -> None:
        self.task, self._whole = task, WholeModel(files / EXPORTED_MODEL, settings)
        if others := [port.any_name for port in self._whole.model.inputs if port.any_name not in _INPUTS]:
            raise ModelError(f"{files} takes `{others[0]}`, so it is not a text model; serve it with --task tensors.")
        self._head: Head = (Embedder if task == "embeddings" else Reranker)(
            FolderSource(files), self._whole.model, settings
        )

    def needs(self, ram: int) -> Needs:
        return self._whole.needs()

    def start(self) -> "EncoderEngine":
        step_tokens = _CPU_STEP_TOKENS if self._whole.device == "CPU" else _GPU_STEP_TOKENS
        engine = EncoderEngine(self._whole.compile(), self._head, step_tokens)
        try:
            engine.call({p.name: Tensor.of_texts(["a"]) for p in engine.signature.inputs if not p.optional}).result()
        except (EngineError, RequestError) as error:
            engine.close()
            raise ModelError(f"The model loaded, but can't run: {error}") from error
        return engine


@dataclass(eq=False)
class _Call:
    future: Future[Tensors]
    inputs: Mapping[str, Tensor]
    rows: list[Row]
    pending: list[Row]  # shortest first


class EncoderEngine(StepLoop):
    def __init__(self, compiled: ov.CompiledModel, head: Head, step_tokens: int) -> None:
        self.signature, self._head, self._step_tokens = head.signature, head, step_tokens
        self._request, self._names = compiled.create_infer_request(), [port.any_name for port in compiled.inputs]
        self._calls: deque[_Call] = deque()
        super().__init__()

    def call(self, inputs: Mapping[str, Tensor]) -> Future[Tensors]:
        future: Future[Tensors] = Future()
        self._admit(partial(self._add, future, inputs))
        return future

    def _add(self, future: Future[Tensors], inputs: Mapping[str, Tensor]) -> None:
        self._calls.append(call := _Call(future, inputs, [], []))
        try:
            call.rows = self._head.rows(inputs)
            call.pending = sorted(call.rows, key=len)
        except RequestError as error:
            _settle(future, error)

    @property
    def _busy(self) -> bool:
        return bool(self._calls)

    def _step(self) -> None:
        self._calls = deque(call for call in self._calls if not call.future.done())
        if not self._calls:
            return
        self._infer(self._take_batch())
        for call in self._calls:
            if not call.pending:
                try:
                    _settle(call.future, self._head.join(call.rows, call.inputs))
                except RequestError as error:
                    _settle(call.future, error)
        self._calls.rotate(-1)  # calls take turns to lead a batch

    def _take_batch(self) -> list[Row]:
        longest = len(self._calls[0].pending[-1])
        shortest, room = longest * (1 - _PADDING_SHARE) - _PADDING_TOKENS, max(1, self._step_tokens // longest)
        batch: list[Row] = []
        for call in self._calls:
            end = bisect.bisect_right(call.pending, longest, key=len)
            start = max(bisect.bisect_left(call.pending, shortest, key=len), end - room + len(batch))
            batch += call.pending[start:end]
            del call.pending[start:end]
        return batch

    def _infer(self, rows: list[Row]) -> None:
        lengths = np.array(list(map(len, rows)))
        mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        tokens, types = np.full_like(mask, self._head.pad_token), np.zeros_like(mask)
        for index, row in enumerate(rows):
            tokens[index, : len(row)], types[index, : len(row)] = row.tokens, row.types
        arrays = tokens, mask, types, mask.cumsum(axis=1) - 1, np.arange(len(rows), dtype=np.int32)
        given = {name: array for name, array in zip(_INPUTS, arrays, strict=True) if name in self._names}
        if "beam_idx" in given:
            self._request.reset_state()
        results = self._head.reduce(self._request.infer(given, share_outputs=True)[self._head.output], mask)
        for row, result in zip(rows, results, strict=True):
            row.result = result

    def _fail_all(self, error: EngineError) -> None:
        while self._calls:
            _settle(self._calls.pop().future, error)

    def _load(self) -> tuple[int, int, float]:
        return len(self._calls), 0, 0


def _settle(future: Future[Tensors], outcome: Tensors | Exception) -> None:
    with suppress(InvalidStateError):  # it has been cancelled
        future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)
