"""The Python API for embeddings and reranking."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Self

import numpy as np

from ovserve.backends.backend import TensorBackend, Tensors
from ovserve.backends.encoder_calls import embedding_inputs, rerank_inputs
from ovserve.backends.opening import open_backend
from ovserve.common.config import ModelConfig, Pooling
from ovserve.common.manifest import Task
from ovserve.common.request import parse
from ovserve.errors import EngineError, ModelError, RequestError
from ovserve.repository.repository import Repository
from ovserve.system import forks


class Encoder:
    """A loaded embedding model or reranker. Calls from many threads are batched together."""

    def __init__(
        self,
        model: str | PathLike[str],
        repo: str | PathLike[str] | None = None,
        device: str = "AUTO",
        *,
        task: Task | None = None,
        pooling: Pooling | None = None,
        threads: int | None = None,
    ) -> None:
        forks.require_own_threads()
        version = Repository(repo).resolve(str(model), task=task)
        given: dict[str, Any] = {"device": device, "task": task, "pooling": pooling, "threads": threads}
        backend = open_backend(version, ModelConfig.of(**version.settings | {k: v for k, v in given.items() if v}))
        if not isinstance(backend, TensorBackend) or backend.task == "tensors":
            raise ModelError(f"{model} is a model for {backend.task}, not for embeddings or reranking.")
        self.task, self._engine = backend.task, backend.start()
        self._owner = forks.Owner(self, self._engine.close)

    def embed(self, texts: Sequence[str], *, truncate: bool | None = None, dimensions: int | None = None) -> np.ndarray:
        """A row for each text."""
        inputs = embedding_inputs(parse(texts, list[str]), truncate, dimensions)
        return self._call("embeddings", inputs)["embedding"].array().copy()

    def rerank(self, query: str, documents: Sequence[str]) -> np.ndarray:
        """A score from 0 to 1 for each document, in their own order."""
        return (
            self._call("rerank", rerank_inputs(parse(query, str), parse(documents, list[str])))["scores"].array().copy()
        )

    def close(self) -> None:
        self._owner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, task: Task, inputs: Tensors) -> Tensors:
        if not self._owner.is_here:
            raise EngineError(forks.INHERITED_MODEL)
        if task != self.task:
            raise RequestError(f"This is a model for {self.task}, not for {task}.")
        future = self._engine.call(inputs)
        try:
            return future.result()
        finally:
            future.cancel()
