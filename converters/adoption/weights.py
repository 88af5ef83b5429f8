"""An export's weights, under our names."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ovserve.common.manifest import EXPORTED_LANGUAGE_MODEL, EXPORTED_MODEL
from ovserve.converters.adoption.constants import Compressed, Constants, decompression
from ovserve.converters.adoption.graph import ExportedGraph, UnknownPatternError
from ovserve.converters.adoption.matching import Matcher, Product
from ovserve.converters.prefetch import Span
from ovserve.converters.readahead import slices
from ovserve.converters.shard_files import has_safetensors
from ovserve.converters.source import Source
from ovserve.errors import ModelError
from ovserve.graphs.architecture import Architecture
from ovserve.graphs.ir import Node, read_nodes
from ovserve.graphs.weights import DTYPES, INPUT_SCALES, SCALES, ZEROS, Matrix, Tensor, is_routed, pack_nibbles

# A vision-language export has the embeddings in a file of their own.
_DECODER, _LANGUAGE_MODEL = (name.removesuffix(".xml") for name in (EXPORTED_MODEL, EXPORTED_LANGUAGE_MODEL))
_EMBEDDINGS = "openvino_text_embeddings_model"
_GROUP_MULTIPLE = 32


def is_export(source: Source) -> bool:
    return not has_safetensors(source) and any(source.has(f"{name}.xml") for name in (_LANGUAGE_MODEL, _DECODER))


class AdoptedWeights:
    def __init__(self, source: Source, model: Architecture) -> None:
        self._source, self._model = source, model
        whole = not source.has(f"{_LANGUAGE_MODEL}.xml")
        with self._refusing():
            graph, self._constants = self._open(_DECODER if whole else _LANGUAGE_MODEL)
            lookups, self._embedding_constants = (graph, self._constants) if whole else self._open(_EMBEDDINGS)
            if len(lookups.lookups) != 1:
                raise UnknownPatternError(f"{len(lookups.lookups)} tables of embeddings")
            matched = Matcher(graph, model)
        self._vectors = matched.vectors
        self._products = matched.products | {"embeddings": Product(lookups.lookups[0].inputs[0])}

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        with self._refusing():
            product, parts, _ = self._find(name, rows, columns)
            stored = parts.values.outline
            stored_rows = self._model.locate(name, (rows, columns)).shape[0]
            groups = parts.scales.outline.size // stored_rows if parts.scales else 1
            if not groups or stored.size != stored_rows * columns or stored.shape[-1] * groups != columns:
                raise UnknownPatternError(f"the shape {stored.shape} for {name}")
            if (groups > 1 or stored.bits == 4) and stored.shape[-1] % _GROUP_MULTIPLE:
                raise UnknownPatternError(f"groups of {stored.shape[-1]}")
            if product.input_scales and is_routed(name):
                raise UnknownPatternError("scales on the inputs of experts")
            for node in (parts.values, parts.scales, parts.zeros):
                if node:
                    self._file_of(name).check(node)
        return Matrix(
            Tensor(name, stored.element if parts.scales else "f16", (rows, columns)),
            Tensor(name + SCALES, "f16", (rows, groups)) if parts.scales else None,
            Tensor(name + ZEROS, stored.element, (rows, groups)) if parts.zeros else None,
            Tensor(name + INPUT_SCALES, "f32", (1, columns)) if product.input_scales else None,
        )

    def floats(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return Tensor(name, "f32", shape)

    def contents(self, weights: list[Matrix | Tensor]) -> Iterator[tuple[Tensor, np.ndarray]]:
        with self._refusing():
            for weight in weights:
                if isinstance(weight, Tensor):
                    yield weight, self._vector(weight)
                else:
                    yield from self._matrix_contents(weight)

    def spans(self, weights: list[Matrix | Tensor]) -> Iterator[Span]:
        with self._refusing():
            for weight in weights:
                if isinstance(weight, Tensor):
                    yield from self._constants.spans(self._vector_node(weight))
                    continue
                constants = self._file_of(weight.values.name)
                product, parts, spans = self._find(weight.values.name, weight.rows, weight.columns)
                yield from (constants.span(parts.values, *piece) for piece in _pieces(spans, weight.columns))
                for node in filter(None, (parts.scales, parts.zeros, product.input_scales)):
                    yield from constants.spans(node)

    def _matrix_contents(self, weight: Matrix) -> Iterator[tuple[Tensor, np.ndarray]]:
        name = weight.values.name
        constants, (product, parts, spans) = self._file_of(name), self._find(name, weight.rows, weight.columns)
        for piece in _pieces(spans, weight.columns):
            values = constants.raw(parts.values, *piece)
            yield weight.values, values if weight.scales else values.astype(np.float16)
        shape = (*parts.values.outline.shape[:-1], 1)
        for tensor, node in ((weight.scales, parts.scales), (weight.zeros, parts.zeros)):
            if tensor and node:
                # Older exports have one zero point for the whole matrix.
                table = np.broadcast_to(constants.evaluate(node), shape).reshape(-1, weight.groups)
                yield tensor, _stored(tensor, np.concatenate([table[span.start : span.stop] for span in spans]))
        if weight.input_scales and product.input_scales:
            yield weight.input_scales, _stored(weight.input_scales, constants.evaluate(product.input_scales))

    def _vector(self, tensor: Tensor) -> np.ndarray:
        values = self._constants.evaluate(self._vector_node(tensor))
        rows = self._model.locate(tensor.name, tensor.shape).rows
        return _stored(tensor, values.ravel()[np.concatenate(rows)] if rows else values)

    def _vector_node(self, tensor: Tensor) -> Node:
        """An export has already made what a location's `finish` would."""
        found = self._model.locate(tensor.name, tensor.shape)
        return self._vectors[found.key if found.rows else tensor.name]

    def _find(self, name: str, rows: int, columns: int) -> tuple[Product, Compressed, list[range]]:
        """Where a matrix is, and which of those rows are its own."""
        found = self._model.locate(name, (rows, columns))
        if (product := self._products.get(found.key.removesuffix(".weight"))) is None:
            raise UnknownPatternError(f"no {name}")
        return product, decompression(product.weight), found.rows or [range(rows)]

    def _file_of(self, name: str) -> Constants:
        return self._embedding_constants if name == "embeddings" else self._constants

    def _open(self, stem: str) -> tuple[ExportedGraph, Constants]:
        try:
            graph = ExportedGraph(read_nodes(self._source.read_text(f"{stem}.xml").encode()))
        except ValueError as error:
            raise ModelError(f"{stem}.xml of {self._source.name} is truncated or damaged.") from error
        return graph, Constants(self._source, f"{stem}.bin")

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except UnknownPatternError as error:
            advice = "pull the original checkpoint instead, or use --engine genai"
            raise ModelError(
                f"{self._source.name} has a graph that ovserve doesn't know ({error}); {advice}."
            ) from error


def _pieces(spans: list[range], columns: int) -> list[tuple[int, int]]:
    """The first value of each slice of these rows, and its count."""
    return [(rows.start * columns, len(rows) * columns) for span in spans for rows in slices(span, columns)]


def _stored(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    if values.size != tensor.size:
        raise UnknownPatternError(f"{values.size} values for {tensor.name}")
    flat = values.ravel().astype(DTYPES[tensor.element])
    return pack_nibbles(np.pad(flat, (0, len(flat) % 2))) if tensor.bits == 4 else flat
