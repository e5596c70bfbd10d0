"""Steelyard's scores against lm-eval's own, and its back end inside lm-eval."""

import lm_eval
import pytest
import torch
from checkpoints import save_checkpoint
from datasets import Dataset, DatasetDict
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tiny import tiny_model

import steelyard as sy
from steelyard.lm_eval import SteelyardLM

ENDINGS = ["", ":", ":\n", " "]
ROWS = [
    {"query": f"the cat {n}{ENDINGS[n % 4]}", "choices": ["yes", "is good", f"one two {n}"], "answer": n % 3}
    for n in range(12)
]


def run_task(backend):
    task = {
        "task": "quiz",
        "custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(ROWS)),
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    results = lm_eval.simple_evaluate(backend, tasks=[task], task_manager=TaskManager(include_defaults=False))
    logliks = [[response[0] for response in sample["filtered_resps"]] for sample in results["samples"]["quiz"]]
    return results["results"]["quiz"], logliks


def test_scores_and_metrics_equal_lm_evals(model, tokenizer):
    theirs, logliks = run_task(HFLM(model, tokenizer=tokenizer))
    ours = sy.evaluate(model, tokenizer, {"quiz": ROWS}, progress=False)
    for metric in ("acc", "acc_stderr", "acc_norm", "acc_norm_stderr"):
        assert ours[f"quiz/{metric}"] == pytest.approx(theirs[f"{metric},none"])
    assert sy.score_choices(model, tokenizer, ROWS) == [pytest.approx(row, abs=1e-4) for row in logliks]
    through_backend, backend_logliks = run_task(SteelyardLM(model.train(), tokenizer))
    assert model.training
    assert through_backend == theirs
    assert backend_logliks == [pytest.approx(row, abs=1e-4) for row in logliks]


def test_truncation_greediness_and_rolling_loglikelihoods(model, tokenizer):
    greedy = tokenizer.decode(model(**tokenizer("one", return_tensors="pt")).logits[0, -1].argmax())
    pairs = [("one two " * 20, " yes"), ("", "the cat"), ("one", greedy)]
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    rolling = [Instance("loglikelihood_rolling", {}, ("the cat is good " * 12,), 0)]
    theirs = HFLM(model, tokenizer=tokenizer, max_length=16)
    ours = SteelyardLM(model, tokenizer=tokenizer, max_length=16)
    expected = [(pytest.approx(score, abs=1e-4), is_greedy) for score, is_greedy in theirs.loglikelihood(requests)]
    assert ours.loglikelihood(requests) == expected
    assert ours.loglikelihood_rolling(rolling) == pytest.approx(theirs.loglikelihood_rolling(rolling), abs=1e-4)


@pytest.mark.parametrize("settings", [{"add_tokens": "the cat"}, {"lora_targets": "q_proj,lm_head"}])
def test_a_tied_model_whose_adapter_reaches_the_head(settings, tokenizer, tmp_path):
    tiny_model(dtype=torch.float32, tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    model, tokenizer = sy.load(tmp_path / "base", lora=2, precision="fp32", **settings)
    sy.train(model, tokenizer, [{"text": "the cat is good"}], lr=0.01, precision="fp32", out=tmp_path / "a")
    ((expected,),) = sy.score_choices(model, tokenizer, [{"query": "the cat is", "choices": ["good"]}])
    request = Instance("loglikelihood", {}, ("the cat is", " good"), 0)
    for scorer in (SteelyardLM(model, tokenizer), SteelyardLM(str(tmp_path / "a" / "model"))):
        assert scorer.loglikelihood([request])[0][0] == pytest.approx(expected, rel=1e-5)


def test_a_multimodal_model_without_a_causal_class(tmp_path):
    folder = str(save_checkpoint("Mistral 3", tmp_path))
    ((expected,),) = sy.score_choices(*sy.load(folder), [{"query": "the cat is", "choices": ["good"]}])
    request = Instance("loglikelihood", {}, ("the cat is", " good"), 0)
    assert SteelyardLM(folder).loglikelihood([request])[0][0] == pytest.approx(expected, rel=1e-5)
