"""Checkpoints for tests, and transformers' answers for them."""

import json
import os
import re
import shutil
import tarfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
TOY = ROOT / "tests/data/toy"
TOY_MOE = ROOT / "tests/data/toy-moe"
ALL_CASES, ALL_MOE_CASES = (
    json.loads((ROOT / f"tests/data/{name}_cases.json").read_text(encoding="utf-8")) for name in ("toy", "toy_moe")
)
CASES, MOE_CASES = (
    [case for case in cases if not case["id"].startswith(("tool", "image", "video"))]
    for cases in (ALL_CASES, ALL_MOE_CASES)
)
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_FILES = Path(os.environ.get("OVSERVE_TEST_QWEN", ROOT.parent / "shared/qwen"))
DIRECT = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}


def user(text):
    return [{"role": "user", "content": text}]


def copy_toy(folder, toy=TOY, **config):
    """The two toys share their tokenizer and template, which only the dense one's folder holds."""
    shutil.copytree(TOY, folder, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True)
    shutil.copytree(toy, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", **config)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes), encoding="utf-8")


def qwen_template():
    local = QWEN_FILES / "templates/qwen3_5_think.jinja"
    if local.is_file():
        return local
    try:
        return Path(huggingface_hub.hf_hub_download("Qwen/Qwen3.5-4B", "chat_template.jinja"))
    except OSError:
        pytest.skip("Qwen3.5's chat template is neither in OVSERVE_TEST_QWEN nor on the hub")


def write_random_model(folder, config):
    """A checkpoint that transformers saves, with the toy tokenizer and no weight left at a neutral value."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(vocab_size=2050, **config))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = 0.3 if weight.ndim == 1 or "conv" in name else weight.shape[-1] ** -0.5
            weight.copy_((weight * ("norm" in name) + torch.randn_like(weight) * spread).half())
    model.save_pretrained(folder)
    shutil.copy(TOY / "tokenizer.json", folder)
    return folder


def reference_logits(source, tokens):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def top_logprobs(reply):
    return [[other.logprob for other in token.alternatives] for token in reply.logprobs]


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(0, 2000, count).tolist()


def unpack(name, folder):
    """Every name in the graphs is erased, as in many real exports."""
    shutil.copytree(TOY, folder, ignore=shutil.ignore_patterns("model.*"), dirs_exist_ok=True)
    with tarfile.open(ROOT / f"tests/data/exports/{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    for path in folder.glob("*.xml"):
        path.write_text(re.sub(r'<layer id="(\d+)" name="[^"]*"', r'<layer id="\1" name="node\1"', path.read_text()))
    return folder
