"""Names the formats that ovserve can't convert, and says what to do about each."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

_ORIGINAL = "pull the model that it was made from, which its model card names"
_RESAVE = "load it in transformers, write it with save_pretrained(), and pull that folder"
GGUF = f"is in GGUF, the format of llama.cpp and Ollama, which ovserve doesn't read; {_ORIGINAL}"
LFS_POINTER = "is a Git LFS pointer, not the file itself; run `git lfs pull` there, or pull the model by its id"
MLX = f"is in Apple's MLX format, which ovserve doesn't read; {_ORIGINAL}"
_GGUF_MAGIC, _LFS_MAGIC = b"GGUF", b"version https://git-lfs"
# The first that matches a file's name counts.
_BY_NAME = {
    ("*.gguf",): GGUF,
    ("adapter_config.json", "adapter_model.*"): (
        "is a PEFT adapter, such as a LoRA, not a whole model; merge it into its base model with PEFT's "
        "merge_and_unload(), save that and its tokenizer with save_pretrained(), and pull that folder"
    ),
    ("model_index.json",): "is a Diffusers pipeline, and ovserve runs no models of that kind",
    (
        "params.json",
        "consolidated*",
    ): f"is in Meta's or Mistral's own format; find its Transformers version, or {_RESAVE}",
    ("pytorch_model*", "*.pt", "*.pth", "*.ckpt"): f"has PyTorch's pickled weights, not safetensors; {_RESAVE}",
    ("tf_model*", "*.keras", "*.tflite"): f"has only TensorFlow weights; {_ORIGINAL}",
    ("flax_model*",): f"has only Flax weights; {_ORIGINAL}",
    ("*.onnx",): "is an ONNX model, which isn't converted; give its path to `ovserve serve`, or pull its original",
    ("*.xml",): "is OpenVINO IR, which isn't converted; give its path to `ovserve serve`",
    ("model.bin",): f"is in CTranslate2's format; {_ORIGINAL}",
    ("modelfile",): "is an Ollama Modelfile, which ovserve doesn't read; pull the model's Hugging Face id",
    ("*.zip", "*.tar", "*.tar.*", "*.tgz", "*.7z"): "is an archive; unpack it, and pull the folder",
}
_METHODS = {"gptq": "GPTQ", "awq": "AWQ", "exl2": "EXL2", "exl3": "EXL3", "fp8": "FP8 that has no block scales"}


def foreign_format(files: Iterable[str]) -> str | None:
    """The rest of a sentence about a model that has these files, and no weights that we can read."""
    names = [file.rpartition("/")[2].lower() for file in files]
    for patterns, verdict in _BY_NAME.items():
        if any(fnmatchcase(name, pattern) for name in names for pattern in patterns):
            return verdict
    return None


def foreign_file(path: Path) -> str:
    """The same for a single file. Ollama's have no suffix."""
    with path.open("rb") as file:
        gguf = file.read(len(_GGUF_MAGIC)) == _GGUF_MAGIC
    return GGUF if gguf else foreign_format([path.name]) or "is one file; name the folder that holds the whole model"


def names_gguf(model: str) -> bool:
    """A file, or a tag as in org/model-GGUF:Q4_K_M, which is how llama.cpp and Ollama name one on the hub."""
    return bool(re.search(r"(\.gguf|gguf:[\w.-]+|:(ud-)?i?q\d_\w+)$", model, re.IGNORECASE))


def is_lfs_pointer(path: Path) -> bool:
    return path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_MAGIC)


def fp8_block(config: dict[str, Any]) -> tuple[int, int] | None:
    """The rows and columns that share a scale in block-scaled FP8, the one quantisation that we read."""
    match _quantisation(config):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
    return None


def foreign_quantisation(config: dict[str, Any]) -> str | None:
    if fp8_block(config) or not (settings := _quantisation(config)):
        return None
    method = settings.get("quant_method") or settings.get("quant_algo") if isinstance(settings, dict) else None
    if not method and config.get("quantization"):
        return MLX
    name = _METHODS.get(str(method).lower(), method or "an unknown method")
    return f"is already quantised with {name}, which ovserve doesn't read; {_ORIGINAL}, in BF16 or block-scaled FP8"


def _quantisation(config: dict[str, Any]) -> Any:
    holders = [holder for holder in (config, config.get("text_config")) if isinstance(holder, dict)]
    keys = ("quantization_config", "compression_config", "quantization")
    return next(filter(None, (holder.get(key) for holder in holders for key in keys)), None)
