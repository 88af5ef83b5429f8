import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import huggingface_hub
import numpy as np
import ollama
import openai
import pytest
import torch
import transformers

import ovserve
from ovserve.common.config import ModelConfig
from tests.support.forks import after_main_thread, lines_of
from tests.support.models import TOY, write_random_model
from tests.support.server import served

MINILM, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "Berlin has 3.7 million inhabitants.",
    "",
    "Ünïcode, 世界 and 🙂",
    "The museums of Berlin are well known. " * 20,
]
QUERY = "How many people live in Berlin?"
# A CPU with AMX computes in bfloat16.
TOLERANCE = 5e-3


@pytest.fixture(scope="module")
def sources():
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return {name: huggingface_hub.snapshot_download(name, allow_patterns=patterns) for name in (MINILM, MARCO)}


@pytest.fixture(scope="module")
def root(tmp_path_factory, sources):
    repository = ovserve.Repository(tmp_path_factory.mktemp("encoders"))
    with ThreadPoolExecutor() as pool:
        list(pool.map(repository.pull, sources))
    return repository.root


@pytest.fixture(scope="module")
def server(root):
    with served("--repo", root) as server:
        yield server


@pytest.fixture(scope="module")
def hidden(sources):
    tokenizer, model = (
        kind.from_pretrained(sources[MINILM]) for kind in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    with torch.no_grad():
        return [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].numpy() for text in TEXTS]


def unit(vectors):
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def embed(server, texts, **options):
    reply = server.embeddings.create(model=MINILM, input=texts, **{"encoding_format": "float"} | options)
    return np.array([item.embedding for item in reply.data])


def test_embeddings_match_the_reference_alone_and_batched(server, hidden):
    expected = unit([states.mean(axis=0) for states in hidden])
    np.testing.assert_allclose(embed(server, TEXTS), expected, atol=TOLERANCE)
    with ThreadPoolExecutor(16) as pool:
        np.testing.assert_allclose(
            np.concatenate(list(pool.map(lambda text: embed(server, text), TEXTS * 8))),
            np.tile(expected, (8, 1)),
            atol=TOLERANCE,
        )
    np.testing.assert_allclose(embed(server, TEXTS, dimensions=16), unit(expected[:, :16]), atol=5 * TOLERANCE)
    with openai.OpenAI(base_url=server.base_url, api_key="-") as client:  # it asks for base64
        reply = client.embeddings.create(model=MINILM, input=TEXTS)
    np.testing.assert_allclose([item.embedding for item in reply.data], expected, atol=TOLERANCE)
    assert reply.usage.prompt_tokens == sum(map(len, hidden))


def test_a_default_prompt_goes_before_every_text(root, tmp_path, server):
    folder = shutil.copytree(ovserve.Repository(root).find(MINILM).folder, tmp_path / "m")
    config = {"prompts": {"query": "ask: ", "document": "see: "}, "default_prompt_name": "query"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    with ovserve.Encoder(folder) as encoder:
        np.testing.assert_allclose(encoder.embed(["tides"]), embed(server, ["ask: tides"]), atol=TOLERANCE)


def test_clients_are_told_the_context_that_it_was_trained_for(server):
    assert server.fetch("/api/show", {"model": MINILM})[1]["model_info"]["bert.context_length"] == 256


def test_typed_control_tokens_are_text_and_long_texts_are_cut_only_if_asked(server):
    np.testing.assert_allclose(*embed(server, ["a [SEP] b", "a [ sep ] b"]), atol=1e-5)
    with pytest.raises(openai.BadRequestError, match="Text 1 has 300 tokens, and the model takes 254"):
        embed(server, ["a", "word " * 300])
    np.testing.assert_allclose(*embed(server, ["word " * 254, "word " * 300], extra_body={"truncate": True}), atol=1e-5)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("embeddings", {"model": MINILM, "input": [[1, 2]]}, "check_embedding_ctx_length"),
        ("embeddings", {"model": MINILM, "input": []}, "from 1 to 8192 texts"),
        ("embeddings", {"model": MINILM, "input": "a", "dimensions": 385}, "from 1 to 384"),
        ("embeddings", {"model": MARCO, "input": "a"}, "a model for rerank"),
        ("completions", {"model": MINILM, "prompt": "a"}, "a model for embeddings"),
        ("rerank", {"model": MARCO, "query": "word " * 300, "documents": ["a"]}, "query has 300 tokens"),
    ],
)
def test_bad_requests(server, path, body, message):
    status, reply, _ = server.fetch(f"/v3/{path}", body)
    assert (status, message in reply["error"]["message"]) == (400, True), reply


def test_rerank_matches_the_reference(server, sources):
    tokenizer = transformers.AutoTokenizer.from_pretrained(sources[MARCO])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(sources[MARCO])
    with torch.no_grad():
        expected = (
            model(**tokenizer([QUERY] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")).logits[:, 0].numpy()
        )
    request = {"model": MARCO, "query": QUERY, "documents": TEXTS}
    results = server.fetch("/v1/rerank", request)[1]["results"]
    scores = np.array([result["relevance_score"] for result in sorted(results, key=lambda result: result["index"])])
    np.testing.assert_allclose(np.log(scores / (1 - scores)), expected, atol=20 * TOLERANCE)

    buried = "Nothing of interest here. " * 201 + TEXTS[0]
    request |= {"documents": [TEXTS[3], {"text": buried}], "top_n": 1, "return_documents": True}
    (best,) = server.fetch("/v1/rerank", request)[1]["results"]
    assert (best["index"], best["document"], best["relevance_score"] > 0.5) == (1, {"text": buried}, True)


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode_lasttoken": True}, lambda states: states[-1]),
        ({"pooling_mode": "max"}, lambda states: states.max(axis=0)),
    ],
)
def test_pooling_is_read_from_the_model(root, tmp_path, hidden, config, pool):
    folder = shutil.copytree(root / MINILM / "1", tmp_path / "model")
    (folder / "1_Pooling/config.json").write_text(json.dumps(config))
    with ovserve.Encoder(folder) as encoder:
        np.testing.assert_allclose(encoder.embed(TEXTS), unit(list(map(pool, hidden))), atol=TOLERANCE)


def test_pooling_is_never_guessed(root, tmp_path):
    folder = shutil.copytree(
        root / MINILM / "1", tmp_path / "model", ignore=shutil.ignore_patterns("1_*", "modules.json")
    )
    with pytest.raises(ovserve.ModelError, match="doesn't say how it pools"):
        ovserve.Encoder(folder)


@pytest.mark.slow
def test_a_qwen_reranker_gets_its_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr(ModelConfig, "of", partial(ModelConfig.of, exact=True))  # bfloat16 upsets random weights
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    source = write_random_model(tmp_path / "qwen", {"model_type": "qwen3", "num_key_value_heads": 2, **sizes})
    shutil.copy(TOY / "tokenizer_config.json", source)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(TOY / "tokenizer.json"))
    model, expected = transformers.AutoModelForCausalLM.from_pretrained(source), []
    for document in TEXTS[:3]:
        prompt = (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
            'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given '
            f"a web search query, retrieve relevant passages that answer the query\n<Query>: {QUERY}\n<Document>: "
            f"{document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        )
        with torch.no_grad():
            logits = model(torch.tensor([tokenizer.encode(prompt)])).logits[0, -1]
        expected.append(logits[[tokenizer.encode(word)[0] for word in ("no", "yes")]].softmax(0)[1])
    with ovserve.Encoder(source, tmp_path / "repo", task="rerank") as encoder:
        np.testing.assert_allclose(encoder.rerank(QUERY, TEXTS[:3]), expected, atol=TOLERANCE)


def test_ollamas_embed_cuts_long_texts_by_default(server):
    client = ollama.Client(f"http://{server.address}")
    np.testing.assert_allclose(
        client.embed(MINILM, [TEXTS[0], "word " * 300]).embeddings, embed(server, [TEXTS[0], "word " * 254]), atol=1e-5
    )
    assert client.show(MINILM).capabilities == ["embedding"]


def test_a_forked_child_gets_an_error_and_harms_nothing(root):
    program = """
encoder = ovserve.Encoder(sys.argv[1], sys.argv[2], "CPU")
in_child(lambda: encoder.embed(["a"]), lambda: ovserve.Encoder(sys.argv[1], sys.argv[2]))
print(encoder.embed(["a"]).shape)
"""
    assert lines_of(program, MINILM, root) == ["EngineError True", "ModelError True", "status 0", "(1, 384)"]


def test_an_encoder_outlives_the_main_thread(root):
    program = """
encoder = ovserve.Encoder(sys.argv[1], sys.argv[2], "CPU")
work = lambda: print(encoder.embed(["a"]).shape)
"""
    assert lines_of(after_main_thread(program), MINILM, root) == ["(1, 384)"]
