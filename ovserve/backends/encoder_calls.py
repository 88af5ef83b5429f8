"""The inputs of an encoder's call, for the interfaces that take plain texts."""

from collections.abc import Iterable

import numpy as np

from ovserve.backends.backend import Tensors
from ovserve.common.tensors import Tensor


def embedding_inputs(texts: Iterable[str], truncate: bool | None, dimensions: int | None) -> Tensors:
    options = {"truncate": (truncate, np.bool_), "dimensions": (dimensions, np.int64)}
    given = {name: Tensor.of(np.array([value], kind)) for name, (value, kind) in options.items() if value is not None}
    return {"input": Tensor.of_texts(texts), **given}


def rerank_inputs(query: str, documents: Iterable[str]) -> Tensors:
    return {"query": Tensor.of_texts([query]), "documents": Tensor.of_texts(documents)}
