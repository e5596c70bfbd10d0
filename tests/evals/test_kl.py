"""`NAME/kl` and `anchor_kl`, against the dense KL divergence."""

import copy

import pytest
import torch
from hf_ranks import arguments
from objective_formulas import GOOD, PAIRS, QUIET, dense_kl, model_for, perturbed_copy
from safetensors.numpy import load_file, save_file

import steelyard as sy
from steelyard.evals.distributions import kl
from steelyard.hf import EvalCallback, WeightedTrainer


def expected_kl(model, reference_model, tokenizer, rows=GOOD):
    total = 0
    total_weight = 0
    for row in rows:
        divergences = dense_kl(model, reference_model, tokenizer, row["prompt"], row["completion"])
        total += row["weight"] * divergences.sum()
        total_weight += row["weight"] * len(divergences)
    return (total / total_weight).item()


@pytest.mark.parametrize("family", ["llama", "lora", "t5"])
@pytest.mark.partly_slow(quick=1)
def test_it_is_the_weighted_mean_over_the_whole_vocabulary(family):
    model, reference_model, tokenizer = model_for(family)
    sets = {"v": GOOD, "pairs": PAIRS, "text": {"data": GOOD, "metrics": "chrf,kl", "max_new_tokens": 1}}
    metrics = sy.evaluate(model, tokenizer, sets, reference_model=reference_model, micro_batch_tokens=8)
    expected = expected_kl(model, reference_model, tokenizer)
    assert [metrics["v/kl"], metrics["text/kl"]] == pytest.approx([expected] * 2, rel=1e-4)
    assert metrics["pairs/kl"] > 0
    assert metrics["pairs/loss"] == pytest.approx(sy.evaluate(model, tokenizer, {"pairs": PAIRS})["pairs/loss"])


def test_a_sample_of_16_tokens_estimates_it_closely(model, tokenizer, monkeypatch):
    monkeypatch.setattr(kl, "_ENTRIES_OF_A_SET", 1)
    reference_model = perturbed_copy(model)
    rows = [{"prompt": f"{n} the cat", "completion": f" is {n * 7919} one two" * 4, "weight": 1} for n in range(30)]
    actual = sy.evaluate(model, tokenizer, {"v": rows}, reference_model=reference_model)["v/kl"]
    assert actual == pytest.approx(expected_kl(model, reference_model, tokenizer, rows), rel=0.05)


@pytest.mark.parametrize("settings", [{"metrics": "kl"}, {"anchor": 0.1}])
def test_a_run_shows_its_drift_from_where_it_began(settings, model, tokenizer, tmp_path):
    start = copy.deepcopy(model)
    settings = settings | {"out": tmp_path}
    history = sy.train(model, tokenizer, GOOD, evals={"v": GOOD}, epochs=3, lr=3e-3, **settings, **QUIET).history
    assert history[0]["v/kl"] == pytest.approx(0, abs=1e-6)
    assert history[-1]["v/kl"] == pytest.approx(expected_kl(model.eval(), start, tokenizer), rel=1e-4)
    if "anchor" in settings:  # A step measures anchor_kl before its update.
        assert history[-1]["anchor_kl"] == pytest.approx(history[-2]["v/kl"], rel=1e-4)
    assert "v/loss" in sy.evaluate(tmp_path, None, {"v": GOOD})


def test_without_a_reference_it_is_refused(model, tokenizer):
    with pytest.raises(sy.SteelyardError, match="Name it in reference_model"):
        sy.evaluate(model, tokenizer, {"v": GOOD}, metrics="kl")


def test_a_trainer_and_its_callback_give_it(model, tokenizer, tmp_path):
    start = copy.deepcopy(model)
    given = {"train_dataset": GOOD, "eval_dataset": GOOD, "processing_class": tokenizer, "reference_model": start}
    trainer = WeightedTrainer(model, arguments(tmp_path), **given)
    trainer.add_callback(EvalCallback(trainer, {"v": GOOD}, reference_model=model))
    trainer.train()
    metrics = trainer.evaluate()
    expected = expected_kl(model.eval(), start, tokenizer)
    assert expected > 1e-4
    assert [metrics["eval_kl"], metrics["eval_v/kl"]] == pytest.approx([expected] * 2, rel=1e-3)


def test_an_anchor_goes_on_from_a_checkpoint_that_has_only_the_targets_scores(model, tokenizer, tmp_path, warned):
    args = arguments(tmp_path, save_strategy="steps", save_steps=1, max_steps=2, per_device_train_batch_size=6)
    settings = {"train_dataset": GOOD, "processing_class": tokenizer, "anchor": 1}
    start = copy.deepcopy(model)
    # With keep_tokens, a checkpoint also holds the targets' scores, which are all that the earlier release saved.
    WeightedTrainer(model, args, keep_tokens=0.99, reference_model=start, **settings).train()
    file = tmp_path / "checkpoint-1/reference.safetensors"
    save_file({key: values for key, values in load_file(file).items() if "/" not in key}, file)
    trainer = WeightedTrainer(perturbed_copy(start), args, **settings)
    trainer.train(str(file.parent))

    after_one = sy.load(file.parent)[0]
    terms = []
    for row in GOOD:
        examples = sy.encode([row], tokenizer)
        p = sy.logprobs(after_one, examples)[0].detach().double().exp()
        q = sy.logprobs(start, examples)[0].detach().double().exp()
        divergence = q * (q / p).log() + (1 - q) * ((1 - q) / (1 - p)).log()
        terms.append(row["weight"] * torch.stack([divergence, torch.ones_like(p)]))
    total, weight = torch.cat(terms, dim=1).sum(1).tolist()
    logged = [line["anchor_kl"] for line in trainer.state.log_history if "anchor_kl" in line]
    assert logged[-1] == pytest.approx(total / weight, rel=1e-2)
    assert any("all others taken together" in message for message in warned)
