"""The toy, laid out as fine-tunes are."""

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
from safetensors.numpy import load_file, save_file

from tests.support.models import TOY, copy_toy

INDEX, SHARD = "model.safetensors.index.json", "model.safetensors-00001-of-00001.safetensors"
LANGUAGE = "model.language_model."
EMBEDDINGS = f"{LANGUAGE}embed_tokens.weight"


def toy_tensors():
    return load_file(TOY / SHARD)


def write_checkpoint(folder, files, *, index=False, metadata=None, **config):
    """`files` has each file's tensors. The index, if it is kept, is that of the toy's own shard."""
    copy_toy(folder, **config)
    for name in [SHARD] if index else [SHARD, INDEX]:
        (folder / name).unlink()
    for name, tensors in files.items():
        save_file(tensors, folder / name, metadata)
    return folder


def in_shards(tensors, *names):
    return {name: dict(list(tensors.items())[place :: len(names)]) for place, name in enumerate(names)}


def weights_of(version):
    return {name: file for name, file in version.manifest.files.items() if name.endswith(".bin")}
