"""The examples of CONTRIBUTING.md work as they stand, and so do the other ways to extend the training path."""

import copy
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from objective_formulas import first_gradients
from paths import ROOT
from tiny import assert_same_gradients, dense_weighted_logprobs, gradients, random_examples, tiny_model
from trials import ROWS

import steelyard as sy
from steelyard.losses.objectives.tokens import TokenUnlikelihood
from steelyard.training.data.step_provider import SampledSteps

CONTRIBUTING = (ROOT / "CONTRIBUTING.md").read_text(encoding="utf-8")
CODE_BY_PATH = dict(re.findall(r"(?s)```python\n# (\S+)\n(.*?)```", CONTRIBUTING))
QUIET = {"progress": False, "precision": "fp32"}
WITH_A_COLUMN = """
import numpy as np
from steelyard.data.store.table import with_column
from steelyard.losses.objectives.tokens import TokenUnlikelihood

class OBJECTIVE(TokenUnlikelihood):
    columns = ("square",)
    metric_names = ("sum_of_squares",)

    @classmethod
    def prepare(cls, examples, reference_scores):
        return with_column(examples, "square", [np.square(example.tokens) for example in examples])

    def metrics(self, targets, log_odds, denominators):
        return {"sum_of_squares": float(targets.columns["square"].sum())}
"""


@pytest.fixture
def add_file(tmp_path, monkeypatch):
    """Makes a file a module of one of Steelyard's packages, for one test."""
    modules = []

    def add(path, code=None):
        package = import_module(".".join(["steelyard", *Path(path).parent.parts]))
        file = tmp_path / path
        file.parent.mkdir(parents=True)
        file.write_text(code or CODE_BY_PATH[path])
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(file.parent)])
        modules.append(f"{package.__name__}.{file.stem}")

    yield add
    for name in modules:
        sys.modules.pop(name, None)


def test_the_objective(add_file, tokenizer):
    add_file("losses/objectives/focal.py")
    model = tiny_model()
    examples = random_examples(0)
    p = torch.cat([dense_weighted_logprobs(model, example) for example in examples]).exp()
    weights = torch.tensor([weight for example in examples for weight in example.weights if weight])
    p = torch.where(weights > 0, p, 1 - p)
    expected = -(weights.abs() * (1 - p) ** 2 * p.log()).sum() / weights.abs().sum()
    expected_gradients = gradients(model, expected)
    settings = {"micro_batch_tokens": 30, "max_grad_norm": 0, **QUIET}
    with first_gradients(model.float()) as actual:
        history = sy.train(model, tokenizer, examples, objective="focal", **settings).history
    assert_same_gradients(actual, expected_gradients, 1e-5)
    assert history[0]["loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_the_objective_on_pairs(add_file, tokenizer):
    add_file("losses/objectives/hinge.py")
    model = tiny_model()
    pairs = [{"prompt": prompt, "chosen": " yes", "rejected": " no"} for prompt in ("one", "two three")]

    def loglikelihood(pair, side):
        (example,) = sy.encode([{"prompt": pair["prompt"], "completion": pair[side]}], tokenizer)
        return dense_weighted_logprobs(model, example).sum()

    margins = torch.stack([loglikelihood(pair, "chosen") - loglikelihood(pair, "rejected") for pair in pairs])
    expected = (1 - 0.01 * margins).relu().mean()
    expected_gradients = gradients(model, expected)
    settings = {"objective": "hinge", "beta": 0.01, "micro_batch_tokens": 1, "max_grad_norm": 0, **QUIET}
    with first_gradients(model.float()) as actual:
        result = sy.train(model, tokenizer, pairs, evals={"val": pairs}, **settings)
    assert_same_gradients(actual, expected_gradients, 1e-5)
    assert result.metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert "val/preference_acc" in result.metrics
    assert "val/reward_acc" not in result.metrics  # which needs a reference model
    with pytest.raises(sy.SteelyardError, match="objective: hinge needs pairs"):
        sy.train(model, tokenizer, [{"text": "one two"}], **settings)


def test_the_format_of_chats(add_file, model, tokenizer):
    add_file("data/formats/dialogue.py")
    turns = ["one", "two", "three"]
    roles = ["user", "assistant", "user"]
    chat = {"messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=True)]}
    assert sy.encode([{"dialogue": turns}], tokenizer) == sy.encode([chat], tokenizer)
    first, second = sy.generate(model, tokenizer, [{"dialogue": turns}, chat], max_new_tokens=4)
    assert first == second


def test_the_format(add_file, model, tokenizer):
    add_file("data/formats/flashcard.py")
    card = {"front": "one", "back": " two", "weight": 2}
    plain = {"prompt": "one", "completion": " two", "weight": 2}
    assert sy.encode([card], tokenizer) == sy.encode([plain], tokenizer)
    first, second = sy.generate(model, tokenizer, [card, plain], max_new_tokens=4)
    assert first == second


def test_the_evaluator(add_file, model, tokenizer):
    add_file("evals/evaluators/exact_rows.py")
    greedy = model(torch.tensor([[1, 50]])).logits[0, -1].argmax().item()
    rows = [{"input_ids": [1, 50, greedy + miss], "weights": [0, 0, 1], "miss": miss} for miss in (0, 0, 0, 1)]
    metrics = sy.evaluate(model, tokenizer, {"a": rows}, eval_kind="exact_rows", group_by="miss")
    assert (metrics["a/exact"], metrics["a/exact/miss=0"], metrics["a/exact/miss=1"]) == (0.75, 1, 0)
    trained = sy.train(model, tokenizer, rows, eval_train=True, eval_kind="exact_rows", **QUIET)
    assert trained.history[0]["train/exact"] == 0.75


def test_a_column_that_an_objective_adds_reaches_it_with_its_targets(add_file, model, tokenizer):
    add_file("losses/objectives/with_a_column.py", WITH_A_COLUMN)
    examples = random_examples(1, weights=(0, 1))
    settings = {"objective": "with_a_column", "micro_batch_tokens": 30, **QUIET}
    expected = 0
    for example in examples:
        expected += sum(token**2 for token, weight in zip(example.tokens, example.weights, strict=True) if weight)
    assert sy.train(model, tokenizer, examples, **settings).metrics["sum_of_squares"] == expected


def test_an_objectives_loss_equals_its_fused_form(monkeypatch):
    model = tiny_model()
    examples = random_examples(2)
    fused = gradients(model, sy.loss(model, examples, negative_strength=0.3))
    monkeypatch.setattr(TokenUnlikelihood, "fused_weights", lambda *_: None)
    assert_same_gradients(gradients(model, sy.loss(model, examples, negative_strength=0.3)), fused, 1e-9)


def test_a_checkpoint_keeps_the_state_of_the_step_source(model, tokenizer, tmp_path, monkeypatch):
    loaded = []
    calls = iter(range(3))

    def fail_at_third_call(*_):
        return 1 / (2 - next(calls))

    monkeypatch.setattr(SampledSteps, "state_dict", lambda _: {"offset": 7})
    monkeypatch.setattr(SampledSteps, "load_state_dict", lambda _, state, __: loaded.append(state))
    settings = {"max_steps": 4, "eval_every": 1, "resume": True, "out": tmp_path / "a", **QUIET}
    with pytest.raises(Exception, match="division by zero"):
        sy.train(copy.deepcopy(model), tokenizer, ROWS, evals={"a": fail_at_third_call}, **settings)
    sy.train(model, tokenizer, ROWS, evals={"a": lambda *_: 1}, **settings)
    assert loaded == [{"offset": 7}]


def test_the_files_that_the_docs_name_exist():
    pages = (ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/**/*.md"))
    paths = set()
    for page in pages:
        paths.update(re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text(encoding="utf-8")))
    assert len(paths) > 12
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "src/steelyard" / path).exists()] == []
