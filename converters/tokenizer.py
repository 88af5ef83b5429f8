"""Makes the tokenizer and detokenizer IR from `tokenizer.json`.

It runs as a process of its own, beside the weights' conversion.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ovserve.common.manifest import DETOKENIZER, LITERAL_MARK, TOKENIZER, TOKENIZER_JSON
from ovserve.errors import ModelError, last_words
from ovserve.graphs.runtime import ops, ov, text_core

# The converter imports these, but has no use for them with a `tokenizer.json`. So transformers need not be installed.
_TRANSFORMERS_STUBS: dict[str, dict[str, object]] = {
    "transformers": {"PreTrainedTokenizerBase": object, "PreTrainedTokenizerFast": object},
    "transformers.convert_slow_tokenizer": {"import_protobuf": None},
    "transformers.utils.versions": {"require_version": lambda _: None},
}


@contextmanager
def converting_tokenizer(definition: str, folder: Path) -> Iterator[None]:
    """Convert while the body runs, and wait for the result after it."""
    with tempfile.TemporaryFile() as given:
        given.write(definition.encode())
        given.seek(0)
        command = [sys.executable, "-P", "-m", __name__, str(folder)]
        with subprocess.Popen(command, stdin=given, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
            try:
                yield
                errors = process.communicate()[1]
            finally:
                process.kill()
    if process.returncode:
        raise ModelError(f"The tokenizer can't be converted: {last_words(errors, process.returncode)}.")


def steps(settings: dict[str, Any], stage: str) -> list[dict[str, Any]]:
    """The steps of the `normalizer` or the `pre_tokenizer`, which may be one, a sequence or none."""
    step = settings.get(stage)
    return step.get(f"{stage.replace('_', '')}s", [step]) if step else []


def _adapt(settings: dict[str, Any]) -> dict[str, Any]:
    unmark = {"type": "Replace", "pattern": {"Regex": re.escape(LITERAL_MARK)}, "content": ""}
    # The converter joins the patterns of all the steps into one, which would split the spaces before a digit.
    digits = _split(r"\s+(?=\p{N})|\p{N}", "Isolated")
    splits = [digits if step.get("individual_digits") else step for step in steps(settings, "pre_tokenizer")]
    if settings["model"].get("byte_fallback"):
        # Such a tokenizer splits no words, and the IR would read a typed `</s>` or `<0x41>` as that token.
        heads = [re.escape(token["content"][:-1]) for token in settings["added_tokens"] if token["content"][-1] == ">"]
        splits.append(_split(f"(?:{'|'.join(['<0x[0-9A-F]{2}', *heads])})(?=>)", "MergedWithPrevious"))
    return settings | {
        "normalizer": {"type": "Sequence", "normalizers": [unmark, *steps(settings, "normalizer")]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
        "truncation": None,
        "padding": None,
    }


def _split(pattern: str, behavior: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _match_spaces_as_unicode_does(model: ov.Model) -> None:
    """The IR's regular expressions also take U+180E for a space, as Unicode once did."""
    spelled = {rb"\s": rb"\p{White_Space}", rb"\S": rb"\P{White_Space}"}
    for node in model.get_ops():
        if node.get_type_name() == "RegexSplit":
            old = (port := node.inputs()[-1]).get_source_output().get_node().get_data().tobytes()
            new = re.sub(rb"\\.", lambda escape: spelled.get(escape[0], escape[0]), old)
            port.replace_source_output(ops.constant(np.frombuffer(new, np.uint8)).output(0))


def _as_in_transformers(settings: dict[str, Any]) -> object:
    """All that the converter reads of a `PreTrainedTokenizerFast`. Its release is pinned, so this can't fall behind."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_str(json.dumps(settings))
    return SimpleNamespace(
        is_fast=True,
        save_pretrained=lambda folder: tokenizer.save(str(Path(folder, TOKENIZER_JSON))),
        added_tokens_decoder=tokenizer.get_added_tokens_decoder(),
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=sys.maxsize,
        truncation_side="right",
        padding_side="right",
        pad_token=None,
        pad_token_id=None,
    )


def _convert(definition: bytes, folder: Path) -> None:
    for name, contents in _TRANSFORMERS_STUBS.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents)
    from openvino_tokenizers.constants import UTF8ReplaceMode
    from openvino_tokenizers.hf_parser import convert_fast_tokenizer
    from openvino_tokenizers.utils import TokenzierConversionParams

    tokenizer = _as_in_transformers(_adapt(json.loads(definition)))
    options = TokenzierConversionParams(
        with_detokenizer=True,
        add_special_tokens=False,
        clean_up_tokenization_spaces=False,
        # A token may hold part of a character, and streaming needs those bytes.
        utf8_replace_mode=UTF8ReplaceMode.DISABLE,
    )
    for model, name in zip(convert_fast_tokenizer(tokenizer, options), (TOKENIZER, DETOKENIZER), strict=True):
        _match_spaces_as_unicode_does(model)
        ov.save_model(model, folder / name, compress_to_fp16=False)
        text_core().read_model(folder / name)  # OpenVINO doesn't report a last write that fails


if __name__ == "__main__":
    _convert(sys.stdin.buffer.read(), Path(sys.argv[1]))
