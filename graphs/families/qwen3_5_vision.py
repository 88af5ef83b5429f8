"""Qwen3.5's vision tower: a transformer over one image's patches, which it merges into tokens."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct, convert

from ovserve.common.manifest import ImageSettings
from ovserve.graphs.extras import VISION, Vision
from ovserve.graphs.forms.graph import GraphForm, f32, ints, reshape, split
from ovserve.graphs.hf_config.decoder import Size
from ovserve.graphs.runtime import ops, ov
from ovserve.graphs.surgery import named, replace_input
from ovserve.graphs.weights import Weights

_EPSILON = 1e-6
_IMAGE_TOKEN = 248056  # as transformers assumes
_THETA = 10_000.0


class _Config(Struct):
    depth: Size
    hidden_size: Size
    intermediate_size: Size
    num_heads: Size
    patch_size: Size
    temporal_patch_size: Size
    spatial_merge_size: Size
    num_position_embeddings: Size


@dataclass(frozen=True)
class Qwen35Vision(Vision):
    image_settings = ImageSettings(1 << 16, 1 << 24, mean=(0.5, 0.5, 0.5), deviation=(0.5, 0.5, 0.5))
    exported_graphs = tuple(f"openvino_vision_embeddings{part}_model.xml" for part in ("", "_pos", "_merger"))

    depth: int
    width: int
    inner: int
    heads: int
    patch: int  # pixels on a side
    frames: int  # of video in a patch
    merge: int  # patches on a token's side
    table_side: int
    placeholder: int

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    def inputs(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """The patches of each token lie together."""
        patch, merge = self.patch, self.merge
        height, width = image.shape[0] // patch, image.shape[1] // patch
        cut = image.reshape(height // merge, merge, patch, width // merge, merge, patch, 3).transpose(
            0, 3, 1, 4, 6, 2, 5
        )
        # The tower takes frames of video, and a still is the same in each.
        patches = np.repeat(cut.reshape(-1, 3, 1, patch * patch), self.frames, axis=2).reshape(height * width, -1)
        grid = np.indices((height, width)).reshape(2, height // merge, merge, width // merge, merge)
        places = grid.transpose(0, 1, 3, 2, 4).reshape(2, -1)

        # The learnt positions are a square table, stretched over the image with its corners aligned.
        exact = places * (self.table_side - 1) / np.maximum([[height - 1], [width - 1]], 1)
        steps = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])[..., None]
        corners = np.minimum(exact.astype(np.int64) + steps, self.table_side - 1)
        pairs = self.width // self.heads // 4
        return {
            "patches": patches,
            "corners": corners[:, 0] * self.table_side + corners[:, 1],
            "shares": np.where(steps, exact % 1, 1 - exact % 1).prod(axis=1).astype(np.float32),
            "angles": (places.T[..., None] * _THETA ** -(np.arange(pairs) / pairs))
            .reshape(-1, 2 * pairs)
            .astype(np.float32),
        }

    def graph(self, weights: Weights, form: GraphForm, out_width: int) -> ov.Output:
        return _Tower(self, weights, form).build(out_width)

    def join_export(self, graphs: list[ov.Model]) -> ov.Model:
        embedding, table, blocks = graphs
        patches, corners = named(embedding.get_parameters()[0], "patches"), named(table.get_parameters()[0], "corners")
        shares = named(ops.parameter([4, -1], f32), "shares")
        embedded, rows = (part.get_results()[0].input_value(0) for part in (embedding, table))
        replace_input(blocks.input("hidden_states").node, ops.add(embedded, _blend_positions(rows, shares)).output(0))
        # Its mask keeps several images apart, and we give it one at a time.
        replace_input(blocks.input("attention_mask").node, ops.broadcast(f32(0), ints(1, 1, 1)).output(0))
        angles = named(blocks.input("rotary_pos_emb").node, "angles")
        blocks.output(0).set_names({"features"})
        return ov.Model(blocks.get_results(), [patches, corners, shares, angles])

    def operations(self, tokens: int) -> int:
        """Attention makes them grow faster than an image's area."""
        patches = tokens * self.merge**2
        return 4 * self.depth * patches * self.width * (2 * self.width + self.inner + patches)

    def memory(self, pixels: int) -> int:
        weights = self.depth * self.width * (4 * self.width + 2 * self.inner) + 24 * self.width**2
        return 2 * weights + pixels // self.patch**2 * 4 * (12 * self.width + 2 * self.inner)


def read_vision(config: dict[str, Any]) -> Qwen35Vision:
    sizes = convert(config["vision_config"], _Config)
    return Qwen35Vision(
        *(sizes.depth, sizes.hidden_size, sizes.intermediate_size, sizes.num_heads),
        *(sizes.patch_size, sizes.temporal_patch_size, sizes.spatial_merge_size),
        math.isqrt(sizes.num_position_embeddings),
        convert(config.get("image_token_id", _IMAGE_TOKEN), int),
    )


def _blend_positions(rows: ov.Output, shares: ov.Output) -> ov.Output:
    """[4, patches, width] by [4, patches]."""
    return ops.reduce_sum(ops.multiply(rows, ops.unsqueeze(shares, -1)), ints(0)).output(0)


class _Tower:
    def __init__(self, shape: Qwen35Vision, weights: Weights, form: GraphForm) -> None:
        self._shape, self._weights, self._form = shape, weights, form

    def build(self, out_width: int) -> ov.Output:
        shape, form, width = self._shape, self._form, self._shape.width
        kernel = self._floats("patch_embed.proj", width, 3, shape.frames, shape.patch, shape.patch)
        patches = form.input("patches", [-1, 3 * shape.frames * shape.patch**2])
        x = ops.add(
            ops.matmul(patches, reshape(kernel, width, -1), False, True), self._floats("patch_embed.proj.bias", width)
        )
        rows = ops.gather(
            self._floats("pos_embed", shape.table_side**2, width), form.input("corners", [4, -1], ov.Type.i64), 0
        )
        hidden = ops.add(x, _blend_positions(rows, form.input("shares", [4, -1]))).output(0)

        for index in range(shape.depth):
            name = f"blocks.{index}"
            mixed = self._attend(
                self._linear(self._norm(hidden, f"{name}.norm1"), f"{name}.attn.qkv", 3 * width, width)
            )
            hidden = ops.add(hidden, self._linear(mixed, f"{name}.attn.proj", width, width)).output(0)
            mixed = self._mlp(self._norm(hidden, f"{name}.norm2"), f"{name}.mlp", (width, shape.inner, width), "TANH")
            hidden = ops.add(hidden, mixed).output(0)
        merged = width * shape.merge**2
        return self._mlp(
            reshape(self._norm(hidden, "merger.norm"), -1, merged), "merger", (merged, merged, out_width), "ERF"
        )

    def _attend(self, qkv: ov.Output) -> ov.Output:
        width, heads = self._shape.width, self._shape.heads
        half = width // heads // 2
        angles = self._form.input("angles", [-1, half])
        cos, sin = ops.cos(angles), ops.sin(angles)

        def rotated(x: ov.Output) -> ov.Node:
            low, high = split(x, half, half)
            turned_low = ops.subtract(ops.multiply(low, cos), ops.multiply(high, sin))
            return ops.concat([turned_low, ops.add(ops.multiply(high, cos), ops.multiply(low, sin))], -1)

        queries, keys, values = (
            ops.transpose(reshape(part, 1, -1, heads, 2 * half), ints(0, 2, 1, 3)).output(0)
            for part in split(qkv, width, width, width)
        )
        mixed = ops.scaled_dot_product_attention(rotated(queries), rotated(keys), values)
        return reshape(ops.transpose(mixed, ints(0, 2, 1, 3)), -1, width)

    def _mlp(self, x: ov.Output, name: str, widths: tuple[int, int, int], gelu: str) -> ov.Output:
        inner = ops.gelu(self._linear(x, f"{name}.linear_fc1", widths[1], widths[0]), gelu).output(0)
        return self._linear(inner, f"{name}.linear_fc2", widths[2], widths[1])

    def _linear(self, x: ov.Output, name: str, rows: int, columns: int) -> ov.Output:
        product = self._form.linear(x, self._weights.matrix(f"{VISION}.{name}", rows, columns), None)
        return ops.add(product, self._floats(f"{name}.bias", rows)).output(0)

    def _norm(self, x: ov.Output, name: str) -> ov.Output:
        gain, bias = self._floats(name, self._shape.width), self._floats(f"{name}.bias", self._shape.width)
        return ops.add(ops.multiply(ops.mvn(x, ints(-1), True, _EPSILON, "inside_sqrt"), gain), bias).output(0)

    def _floats(self, name: str, *shape: int) -> ov.Output:
        return self._form.constant(self._weights.floats(f"{VISION}.{name}", shape))
