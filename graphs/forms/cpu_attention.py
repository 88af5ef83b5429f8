"""The calls that make up attention in the CPU form."""

import math

import numpy as np

from ovserve.graphs.batch import BLOCK_TOKENS, Batch, Capacity
from ovserve.graphs.forms.cpu_buffers import Activation, Workspace
from ovserve.graphs.kernels import attention
from ovserve.graphs.kernels.memory import Cache, reserve
from ovserve.graphs.kernels.program import Program
from ovserve.graphs.specs import Attention

KVCache = tuple[Cache, Cache]  # one layer's keys and values


class CpuAttention:
    """Serves all the layers of a program that have one spec."""

    def __init__(self, spec: Attention, capacity: Capacity, program: Program, workspace: Workspace) -> None:
        self._spec, self._program, self._workspace = spec, program, workspace
        self._step_tokens, self._pool = capacity.step_tokens, capacity.blocks[spec.window].count
        self._tile_count, self._splits, self._shares = (program.count() for _ in range(3))
        self._tiles = reserve((capacity.step_tokens, attention.TILE_FIELDS), np.int32)
        self._blocks = reserve((self._pool * capacity.sequences + capacity.step_tokens,), np.int32)
        self._paging = self._tiles, self._blocks, spec.kv_heads
        self._caches: list[Cache] = []

    def new_cache(self) -> KVCache:
        heads, size, dtype = self._spec.kv_heads, self._spec.head_size, self._workspace.kv_type
        return (
            Cache.reserve((self._pool, heads, size, BLOCK_TOKENS), dtype),
            Cache.reserve((self._pool, heads, BLOCK_TOKENS, attention.padded_size(size)), dtype),
        )

    def feed(self, batch: Batch) -> None:
        tables = batch.tables[self._spec.window]
        for cache in self._caches:
            cache.commit(tables.blocks)
        self._blocks[: len(tables.blocks)] = tables.blocks
        tiles = attention.plan_tiles(batch.begins, tables, self._spec.group)
        self._tiles[: len(tiles)] = tiles
        splits = math.ceil(self._workspace.team.threads / (len(tiles) * self._spec.kv_heads))
        self._tile_count.set(len(tiles))
        self._splits.set(splits)
        self._shares.set(len(tiles) * splits)

    def store(self, keys: Activation, values: Activation, cache: KVCache) -> None:
        self._caches += cache
        store = attention.store(self._spec.head_size, self._workspace.kv_type.itemsize)
        new = keys.buffer, values.buffer, keys.stride
        self._program.add(store, self._tile_count, self._spec.kv_heads, *self._paging, *new, *cache)

    def attend(self, queries: Activation, cache: KVCache) -> None:
        """The results replace the queries."""
        spec, workspace, add = self._spec, self._workspace, self._program.add
        heads, size, rows = spec.kv_heads, spec.head_size, (queries.buffer, queries.stride)
        jobs = self._step_tokens * heads + workspace.team.threads
        partials = workspace.buffer((jobs, *attention.partial_shape(spec.group, size)), np.float32)
        sizes = size, spec.group, workspace.kv_type.itemsize
        attend = attention.attend(workspace.isa.name, *sizes, spec.softmax_scale, spec.window)
        add(attend, self._shares, heads, *self._paging, self._splits, *rows, *cache, partials)
        add(
            attention.merge(size, spec.group),
            self._tile_count,
            heads,
            self._tiles,
            heads,
            self._splits,
            partials,
            *rows,
        )
