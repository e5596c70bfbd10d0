"""The reference pass, and the metrics of pairs and classes."""

import copy
import gc
import statistics
import weakref

import numpy as np
import pytest
import torch
from hf_ranks import arguments
from objective_formulas import PAIRS, QUIET, logprobs, perturbed_copy
from tiny import tiny_model
from tiny_tokenizers import tiny_tokenizer

import steelyard as sy
from steelyard.evals.preferences import Preferences
from steelyard.hf import WeightedTrainer
from steelyard.runs import saved_models as loading

RUN = {"batch_size": 2, "max_steps": 4, "lr": 1e-2, "evals": {"val": PAIRS[:3]}, **QUIET}


def results(history):
    return [
        {name: value for name, value in line.items() if name != "elapsed" and "seconds" not in name} for line in history
    ]


@pytest.mark.parametrize("settings", [{"objective": "dpo"}, {"objective": "kto"}, {"anchor": 1}])
@pytest.mark.partly_slow(quick=1)
def test_a_resume_keeps_the_reference_scores_though_the_first_model_is_gone(settings, model, tokenizer, tmp_path):
    whole = sy.train(copy.deepcopy(model), tokenizer, PAIRS, **settings, **RUN)
    sy.train(model, tokenizer, PAIRS, out=tmp_path / "a", callbacks=lambda event: event.step == 2, **settings, **RUN)
    resumed = sy.train(model, tokenizer, PAIRS, out=tmp_path / "a", resume=True, **settings, **RUN)
    assert results(resumed.history)[3:] == results(whole.history)[3:]
    saved, _ = sy.load(tmp_path / "a" / "model")
    assert all(map(torch.equal, saved.parameters(), whole.model.parameters()))
    sy.train(model, tokenizer, PAIRS, out=tmp_path / "a", overwrite=True, **settings, **RUN)  # all its files are ours


def test_a_checkpoint_with_damaged_reference_scores_is_passed_over(model, tokenizer, tmp_path, capsys):
    settings = {"objective": "dpo", "out": tmp_path / "a", "save_every": 1, "resume": True, **RUN}
    sy.train(model, tokenizer, PAIRS, callbacks=lambda event: event.step == 2, **settings)
    (tmp_path / "a/checkpoints/step-000002/reference.safetensors").write_bytes(b"")
    sy.train(model, tokenizer, PAIRS, **settings)
    assert "Resuming after step 1" in capsys.readouterr().err


def test_a_trainer_resumes_with_its_reference_scores(model, tokenizer, tmp_path):
    def trainer():
        args = arguments(tmp_path, save_strategy="steps", save_steps=1)
        return WeightedTrainer(
            model, args, train_dataset=PAIRS, eval_dataset=PAIRS, processing_class=tokenizer, objective="dpo"
        )

    whole = trainer()
    resumed = trainer()
    whole.train()
    expected = whole.evaluate()["eval_reward_margin"]
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert resumed.evaluate()["eval_reward_margin"] == expected != 0
    ours = [line["reward_margin"] for line in whole.state.log_history if "loss" in line]
    theirs = [line["reward_margin"] for line in resumed.state.log_history if "loss" in line]
    assert ours == theirs
    assert ours[0] == pytest.approx(0, abs=1e-5)


def test_a_named_reference_model_is_loaded_once_and_then_freed(model, model_folder, tokenizer, monkeypatch):
    loaded = []
    load = loading.load_weights

    def spy(*args, **kwargs):
        reference_model = load(*args, **kwargs)
        loaded.append(weakref.ref(reference_model))
        return reference_model

    def is_kept(event):
        return loaded[0]() is not None

    monkeypatch.setattr(loading, "load_weights", spy)
    expected = sy.train(perturbed_copy(model), tokenizer, PAIRS, objective="kto", reference_model=model, **RUN)
    gc.disable()
    try:
        actual = sy.train(
            perturbed_copy(model),
            tokenizer,
            PAIRS,
            objective="kto",
            reference_model=model_folder,
            callbacks=is_kept,
            **RUN,
        )
    finally:
        gc.enable()
    assert (results(actual.history), len(loaded)) == (results(expected.history), 1)


def test_an_unsuitable_reference_model_is_refused(model, tokenizer, t5_folder, tmp_path):
    model.save_pretrained(tmp_path / "other")
    tiny_tokenizer("metaspace").save_pretrained(tmp_path / "other")
    for reference, message in [
        (t5_folder, "encoder-decoder"),
        (tmp_path / "other", "same tokenizer"),
        (tiny_model("t5"), "encoder-decoder"),
        (tmp_path, "cannot be loaded"),
    ]:
        with pytest.raises(sy.SteelyardError, match=f"^reference_model: .*{message}"):
            sy.train(model, tokenizer, PAIRS, objective="dpo", reference_model=reference, **QUIET)


def test_dropout_is_off_with_a_reference_model_and_comes_back(tokenizer):
    model = tiny_model("gpt2", torch.float32)
    assert sy.train(model, tokenizer, PAIRS, anchor=1, **QUIET).metrics["anchor_kl"] < 1e-9
    assert model.transformer.drop.p == 0.1


def test_pairs_report_preference_accuracy_and_margin(model, tokenizer):
    def margins(model):
        return np.array(
            [
                logprobs(model, tokenizer, row["prompt"], row["chosen"]).sum().item()
                - logprobs(model, tokenizer, row["prompt"], row["rejected"]).sum().item()
                for row in PAIRS
            ]
        )

    rewards = (
        0.3 * np.array([row.get("weight", 1) for row in PAIRS]) * (margins(model) - margins(perturbed_copy(model)))
    )
    expected = {"preference_margin": margins(model), "preference_acc": margins(model) > 0}
    expected |= {"reward_margin": rewards, "reward_acc": rewards > 0}
    plain = sy.evaluate(model, tokenizer, {"a": PAIRS, "texts": [{"text": "one two"}]})
    assert not [name for name in plain if "reward" in name or name.startswith("texts/pref")]
    assert plain["a/loss"] == pytest.approx(sy.loss(model, sy.encode(PAIRS, tokenizer)).item(), rel=1e-5)
    settings = {"objective": "dpo", "beta": 0.3, "reference_model": perturbed_copy(model), "evals": {"a": PAIRS}}
    metrics = sy.train(model, tokenizer, PAIRS, **settings, **QUIET).history[0]
    assert metrics["a/preference_margin"] == pytest.approx(plain["a/preference_margin"])
    for name, values in expected.items():
        assert metrics[f"a/{name}"] == pytest.approx(values.mean(), rel=1e-4)
        assert metrics[f"a/{name}_stderr"] == pytest.approx(statistics.stdev(values.astype(float)) / 5**0.5, rel=1e-4)


def test_classes_report_calibration():
    model = tiny_model()
    tokenizer = tiny_tokenizer()
    labels = ["one", "three", "two"]
    rows = [{"text": f"the cat {number}", "label": labels[number % 3]} for number in range(40)]
    logliks = sy.score_choices(model, tokenizer, [{"query": row["text"], "choices": labels} for row in rows])
    p = torch.tensor(logliks).softmax(1).numpy()
    truth = np.arange(40) % 3
    bins = np.digitize(p.max(1), np.linspace(0, 1, 16))
    right = p.argmax(1) == truth
    assert len(set(bins)) > 2
    ece = sum((bins == b).mean() * abs(p.max(1)[bins == b].mean() - right[bins == b].mean()) for b in set(bins))
    metrics = sy.evaluate(model, tokenizer, {"a": [*rows, {"text": "no label"}]}, labels=labels)
    expected = {
        "ece": ece,
        "nll": -np.log(p[range(40), truth]).mean(),
        "brier": ((p - np.eye(3)[truth]) ** 2).sum(1).mean(),
    }
    assert {name: metrics[f"a/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)


def test_many_answers_to_one_prompt_are_not_all_paired(tokenizer):
    rows = [{"prompt": "one", "completion": f" {number}", "negative": number % 3 == 0} for number in range(90)]
    assert len(Preferences(sy.encode(rows[:9], tokenizer)).pairs) == 6 * 3
    pairs = Preferences(sy.encode(rows, tokenizer)).pairs
    assert len(pairs) == 60
    assert {index for pair in pairs for index in pair.shared} == set(range(90))
