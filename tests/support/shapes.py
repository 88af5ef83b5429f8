"""The dimensions of published models, and weights of zeros in their shapes."""

from dataclasses import replace

import numpy as np

from ovserve.converters.recipe import RecipeOutline, load_recipe
from ovserve.graphs.families import read_architecture
from ovserve.graphs.stages import split_layers, stages_of
from ovserve.graphs.weights import Matrix

_QWEN3 = {"max_position_embeddings": 262144, "head_dim": 128, "num_attention_heads": 32, "num_key_value_heads": 4}
CODER = _QWEN3 | {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48}
CODER |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
DENSE_8B = _QWEN3 | {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 36}
DENSE_8B |= {"intermediate_size": 12288}


def _qwen3_5(layers, **sizes):
    config = {"model_type": "qwen3_5", "vocab_size": 248320, "max_position_embeddings": 262144, "head_dim": 256}
    config |= {"num_hidden_layers": layers, "num_attention_heads": 16, "num_key_value_heads": 4}
    config |= {"layer_types": (["linear_attention"] * 3 + ["full_attention"]) * (layers // 4)}
    config |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    return config | {"linear_key_head_dim": 128, "linear_value_head_dim": 128} | sizes


QWEN_4B = _qwen3_5(32, hidden_size=2560, intermediate_size=9216, tie_word_embeddings=True)
QWEN_27B = _qwen3_5(64, hidden_size=5120, intermediate_size=17408, num_attention_heads=24, linear_num_value_heads=48)
QWEN_35B = _qwen3_5(40, model_type="qwen3_5_moe", hidden_size=2048, num_key_value_heads=2, num_experts=256)
QWEN_35B |= {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


class Hollow:
    """Stands in for a stored model, at the default precision, without a conversion."""

    def __init__(self, config):
        self.architecture, self._outline = read_architecture(config), RecipeOutline(load_recipe("int4"))
        self.stages = stages_of(split_layers(self.architecture))
        self._random = np.random.default_rng(0)

    def weights(self, _stage):
        return self

    def matrix(self, *arguments):
        parts = vars(self._outline.matrix(*arguments)).values()
        return Matrix(*(part and self._filled(part) for part in parts))

    def floats(self, *arguments):
        return self._filled(self._outline.floats(*arguments))

    def release(self):
        pass

    def _filled(self, tensor):
        # OpenVINO would share constants that are equal, and fold away those that are all zeros.
        data = np.zeros(tensor.nbytes, np.uint8)
        data[:64] = self._random.integers(1, 48, 64)[: len(data)]
        return replace(tensor, data=data)
