import json
import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from ovserve.chat.tokenizer import Literals, Tokenizer
from ovserve.common.manifest import LITERAL_MARK
from ovserve.converters.source import FolderSource
from ovserve.converters.text_settings import read_vocabulary
from ovserve.converters.tokenizer import converting_tokenizer
from ovserve.system.posix import trim_heap
from ovserve.system.resources import own_memory
from tests.support.models import QWEN_FILES, ROOT, TOY

PIECES = [*"ab1 23\n\t\r.,'sS-<>|=\0é你🎉\xa0²\ufffd", "  ", " the", *"e\u0301\u0323ك\u0651\u064eकि\u093c\u0338"]


def converted(reference, folder):
    (folder / "config.json").write_text("{}")
    reference.save(str(folder / "tokenizer.json"))
    with converting_tokenizer(reference.to_str(), folder):
        pass
    return Tokenizer(folder, read_vocabulary(FolderSource(folder)))


def sentencepiece_style():
    """As Llama 2's: no split into words, a mark for spaces, and bytes for what is unknown."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    special, spelled = ["<unk>", "<s>", "</s>"], [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=700, special_tokens=special + spelled, initial_alphabet=list("<>/"))
    trained.train_from_iterator((ROOT / "ovserve/llm.py").read_text().split(), trainer)
    model = json.loads(trained.to_str())["model"]
    merges = list(map(tuple, model["merges"]))
    tokenizer = tokenizers.Tokenizer(models.BPE(model["vocab"], merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(scope="module", params=["toy", "smol", "sentencepiece"])
def pair(request, tmp_path_factory):
    if request.param == "sentencepiece":
        reference = sentencepiece_style()
    else:
        source = TOY if request.param == "toy" else request.getfixturevalue("smol_source")
        reference = tokenizers.Tokenizer.from_file(f"{source}/tokenizer.json")
    return converted(reference, tmp_path_factory.mktemp("tokenizer")), reference


def test_qwens_64_texts_match_tokenizers(tmp_path):
    if not (QWEN_FILES / "merges.txt").is_file():
        pytest.skip("Qwen's merges and reference texts are not in OVSERVE_TEST_QWEN")
    lines = (QWEN_FILES / "merges.txt").read_text(encoding="utf-8").rstrip("\n").split("\n")
    merges = [tuple(line.split(" ")) for line in lines if not line.startswith("#version")]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(merge) for merge in merges]
    # The toy tokenizer has Qwen's pipeline and added tokens.
    toy = tokenizers.Tokenizer.from_file(str(TOY / "tokenizer.json"))
    reference = tokenizers.Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    reference.normalizer, reference.pre_tokenizer, reference.decoder = toy.normalizer, toy.pre_tokenizer, toy.decoder
    reference.add_tokens(list(toy.get_added_tokens_decoder().values()))
    tokenizer = converted(reference, tmp_path)

    entries = json.loads((QWEN_FILES / "qwen36_encodings.json").read_text(encoding="utf-8"))["entries"]
    assert len(entries) == 64
    for entry in entries:
        assert tokenizer.encode(entry["text"]) == reference.encode(entry["text"]).ids
        assert len(tokenizer.encode(entry["text"])) == len(entry["ids"])


def test_awkward_texts_match_tokenizers(pair):
    tokenizer, reference = pair
    choose, pieces = random.Random(0), PIECES + list(tokenizer.added)[:3]
    texts = ["".join(choose.choices(pieces, k=choose.randint(1, 12))) for _ in range(1500)]
    for text in [*texts, "", "word " * 3000, " " * 5000 + "x", "<0x41>"]:
        assert tokenizer.vocabulary.prompt_prefix + tokenizer.encode(text) == reference.encode(text).ids, ascii(text)


def test_tokens_spell_their_text(pair):
    tokenizer, _ = pair
    text = "A model's  café,\n\t你好 🎉 . "
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).decode().removeprefix(" ") == text


def test_protected_control_tokens_stay_text(pair):
    tokenizer, reference = pair
    real = next(token for token in reversed(tokenizer.vocabulary.added) if token.special)
    typed = f"say {real.text}{real.text[:3]}{LITERAL_MARK}{real.text[3:]} e\u0323\u0301 {real.text}"
    tokens = tokenizer.encode(real.text + Literals(tokenizer.added).protect(typed) + real.text)
    assert tokens[0] == tokens[-1] == real.id
    assert real.id not in tokens[1:-1]
    assert (
        reference.decode(tokens[1:-1])
        == (reference.normalizer or normalizers.Strip()).normalize_str(typed).replace("▁", " ").strip()
    )


def test_long_words_are_not_remembered_for_ever(toy):
    tokenizer = Tokenizer(toy.folder, toy.manifest.vocabulary)
    trim_heap()
    before = own_memory()
    for extra in range(40):
        assert len(tokenizer.encode("q" * (500_000 + extra))) == 500_000 + extra
    trim_heap()
    assert own_memory() - before < 50 << 20  # all twenty million letters would take 100 MB


def test_a_pile_of_combining_marks_is_kept_whole(toy):
    """Sorted as one run, these would take minutes."""
    tokenizer, text = Tokenizer(toy.folder, toy.manifest.vocabulary), "x" + "\u0301\u0323" * 200_000
    assert sorted(tokenizer.decode(tokenizer.encode(text))) == sorted(text)
