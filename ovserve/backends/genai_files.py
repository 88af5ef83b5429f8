"""The files that openvino-genai needs besides an export's own."""

from pathlib import Path

import numpy as np

from ovserve.chat.formats import read_format
from ovserve.common.manifest import DETOKENIZER, EXPORTED_MODEL, MANIFEST, TOKENIZER, TextSettings, read_record
from ovserve.engine.grammar_tokenizer import grammar_tokenizer
from ovserve.errors import ModelError, RequestError, reason_for
from ovserve.graphs.runtime import core, ops, ov, text_core
from ovserve.graphs.surgery import named

VOCABULARY = "vocabulary"


def write_vocabulary(folder: Path) -> None:
    """A detokenizer, from which it takes the bytes of each token for grammars, and a tokenizer with the end token."""
    vocabulary = read_record(folder / MANIFEST, TextSettings).vocabulary
    model = text_core().read_model(folder / TOKENIZER, config={"ENABLE_MMAP": False})
    named_ends = [
        token.id for token in vocabulary.added if token.text == vocabulary.template_variables.get("eos_token")
    ]
    for end in sorted(vocabulary.end_tokens, key=lambda token: token not in named_ends)[:1]:
        model.set_rt_info(end, "eos_token_id")
    ov.save_model(model, folder / VOCABULARY / TOKENIZER, compress_to_fp16=False)
    try:
        tokenizer = grammar_tokenizer(folder, vocabulary, read_format(folder).markers)
    except RequestError:
        return  # the model can still write free text
    # A token with no bytes is never allowed. It knows only one end token, so others are a byte that only free text has.
    texts = [
        b"\xff" * (token in vocabulary.end_tokens)
        if tokenizer.is_special_token(token)
        else tokenizer.decode_bytes([token])
        for token in range(tokenizer.vocab_size)
    ]
    ends = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    model = text_core().read_model(folder / DETOKENIZER, config={"ENABLE_MMAP": False})
    for node in model.get_ops():
        if node.get_type_name() == "VocabDecoder":
            for index, data in enumerate((ends[:-1], ends[1:], np.frombuffer(b"".join(texts), np.uint8)), 1):
                node.input(index).replace_source_output(ops.constant(np.array(data)).output(0))
    steps = ov.preprocess.PrePostProcessor(model)
    steps.input().tensor().set_element_type(ov.Type.i64)
    ov.save_model(steps.build(), folder / VOCABULARY / DETOKENIZER, compress_to_fp16=False)


def write_with_named_inputs(export: Path, folder: Path) -> None:
    """It finds the inputs by the names of their nodes, so a model in which only the tensors have them is copied."""
    try:
        model = core().read_model(export / EXPORTED_MODEL)
    except RuntimeError as error:
        raise ModelError(f"{export} can't be read ({reason_for(error)}).") from error
    inputs = [(node, node.output(0).names) for node in model.get_parameters()]
    if unnamed := [(node, min(names)) for node, names in inputs if names and node.friendly_name not in names]:
        for node, name in unnamed:
            named(node, name)
        ov.save_model(model, folder / EXPORTED_MODEL, compress_to_fp16=False)
