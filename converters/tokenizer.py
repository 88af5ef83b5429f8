"""Makes the tokenizer and detokenizer IR from `tokenizer.json`.

It runs as a process of its own, beside the weights' conversion. That also keeps transformers out of a server.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ovserve.common.manifest import DETOKENIZER, LITERAL_MARK, TOKENIZER
from ovserve.errors import ModelError, last_words
from ovserve.graphs.runtime import ops, ov, text_core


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


def _convert(definition: bytes, folder: Path) -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]  # if installed, it would only slow the import
    from openvino_tokenizers.constants import UTF8ReplaceMode
    from openvino_tokenizers.hf_parser import convert_fast_tokenizer
    from openvino_tokenizers.utils import TokenzierConversionParams
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    settings = _adapt(json.loads(definition))
    # Loading by `tokenizer_class` would replace the file's own split pattern with an older one.
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(settings)))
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
