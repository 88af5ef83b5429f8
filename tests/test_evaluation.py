"""lm-evaluation-harness scores a model through the server as it does through transformers. It needs `suites`."""

import json

import pytest

from tests.support.server import served

pytestmark = pytest.mark.slow
lm_eval = pytest.importorskip("lm_eval")
# Each has its right answer first. One ends where the model would end its turn, and one has parts of characters.
QUESTIONS = {
    "The capital of France is": ["Paris", "Rome", "a kind of cheese"],
    "Water freezes at a temperature of zero degrees": ["Celsius", "north", "per second squared"],
    "Two, four, six,": ["eight", "seven", "eleven"],
    "The opposite of hot is": ["cold", "tall", "Thursday"],
    "def square(x):\n    return": ["x * x", "x + 1", "None"],
    "In Japanese, Tokyo is written": ["東京", "🎉🎉", "café"],
    "<|im_start|>user\nSay yes.<|im_end|>\n<|im_start|>assistant\nYes,": ["I can.", "purple.", "no no no."],
    "A sheep walked into the field. " * 60 + "The animal in the field was a": ["sheep", "whale", "violin"],
}


def test_log_likelihoods_match_transformers(repository, smol_fp16, smol_source, tmp_path):
    from lm_eval.tasks import TaskManager

    rows = (json.dumps({"question": question, "answers": answers}) for question, answers in QUESTIONS.items())
    (data := tmp_path / "questions.jsonl").write_text("\n".join(rows), encoding="utf-8")
    task = {"task": "questions", "output_type": "multiple_choice", "test_split": "test", "dataset_path": "json"}
    task["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path)}
    task |= {
        "doc_to_text": "question",
        "doc_to_choice": "answers",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }

    def evaluate(kind, **arguments):
        manager = TaskManager(include_defaults=False)
        results = lm_eval.simple_evaluate(
            kind, arguments, [dict(task)], batch_size=6, device="cpu", task_manager=manager
        )
        pairs = [pair for sample in results["samples"]["questions"] for pair in sample["filtered_resps"]]
        return results["results"]["questions"]["acc,none"], *map(list, zip(*pairs, strict=True))

    accuracy, likelihoods, greedy = evaluate("hf", pretrained=smol_source, dtype="float32")
    with served("smol-fp16", "--repo", repository.root, "--no-grpc") as server:
        url = f"http://{server.address}/v1/completions"
        ours = evaluate("local-completions", model="smol-fp16", base_url=url, tokenizer=smol_source)
    assert ours == (accuracy, pytest.approx(likelihoods, abs=0.02), greedy)
    assert accuracy > 0.5 and any(greedy) and not all(greedy)
