"""A run says what it computes with, and each fast path can be switched off without changing the result."""

import copy
import json

import pytest
import torch
from paths import ROOT
from tiny import assert_matches_dense, random_examples, random_pairs, tiny_model
from trials import ROWS

import steelyard as sy
from steelyard.generation.decoders import decoder_for
from steelyard.model.forward.fast_paths import active_fast_paths, fast_paths_for
from steelyard.settings.fast_paths import ENVIRONMENT_VARIABLE, FAST_PATHS, switched


def test_a_run_says_and_records_what_it_runs_with(command, model_folder, jsonl, tmp_path):
    flags = "--max-steps 2 --precision fp32 --fast-paths prefix_tree=off,fused_adamw=off"
    status, out, err = command(
        "train", "--model", model_folder, "--data", jsonl(ROWS), "--out", str(tmp_path / "run"), *flags.split()
    )
    assert status == 0
    assert "on the CPU in fp32" in err
    assert "fp32 · padded rows" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert "Peak memory" in out
    overview = json.loads((tmp_path / "run" / "overview.json").read_text())
    runtime = overview["runtime"]
    assert (runtime["precision"], runtime["layout"]) == ("fp32", "padded rows")
    assert {"padded_batches", "chunked_head"} <= set(runtime["fast_paths"])
    assert not {"prefix_tree", "fused_adamw"} & set(runtime["fast_paths"])
    assert overview["peak_memory_gb"] > 0


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("prefix_tree", "llama"),
        ("chunked_head", "llama"),
        ("cpu_last_mlp", "llama"),
        ("fused_gelu", "gpt2"),
        ("padded_batches", "t5"),
        ("cpu_packed_t5", "t5"),
        ("led_attention", "led"),
    ],
)
def test_a_switch_changes_the_path_and_not_the_gradients(name, family, monkeypatch):
    model = tiny_model(family)
    assert name in active_fast_paths(model, "fp32")
    before = fast_paths_for(model)
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, f"{name}=off")
    assert name not in active_fast_paths(model, "fp32")
    assert name in ("fused_gelu", "led_attention") or fast_paths_for(model) != before
    assert_matches_dense(model, random_pairs(0) if model.config.is_encoder_decoder else random_examples(0))


@pytest.mark.parametrize(("name", "family"), [("kv_cache", "llama"), ("shared_source", "t5")])
def test_a_switch_changes_the_decoder_and_not_the_text(name, family, tokenizer):
    model = tiny_model(family)
    prompts = ["One", "Two and three"]
    decoder = decoder_for(model)
    texts = sy.generate(model, tokenizer, prompts, max_new_tokens=6)
    with switched({name: False}):
        assert decoder_for(model) != decoder
        assert sy.generate(model, tokenizer, prompts, max_new_tokens=6) == texts


def test_with_every_fast_path_off_a_run_has_the_same_losses(model_folder):
    model, tokenizer = sy.load(model_folder, lora=2)
    settings = {"max_steps": 3, "lr": 0.01, "precision": "fp32"}
    fast = sy.train(copy.deepcopy(model), tokenizer, ROWS, **settings)
    plain = sy.train(model, tokenizer, ROWS, fast_paths=dict.fromkeys(FAST_PATHS, False), **settings)
    assert [row["loss"] for row in plain.history] == pytest.approx([row["loss"] for row in fast.history], rel=1e-5)


@pytest.mark.parametrize(
    ("value", "message"), [("prefix-tre=off", "prefix_tree"), ("prefix_tree", "NAME=off"), ("all=off", "They are")]
)
def test_a_wrong_switch_is_refused_with_the_right_one(value, message, model, tokenizer, monkeypatch):
    with pytest.raises(sy.SteelyardError, match=message):
        sy.train(model, tokenizer, ROWS, fast_paths=value)
    monkeypatch.setenv(ENVIRONMENT_VARIABLE, value)
    with pytest.raises(sy.SteelyardError, match=ENVIRONMENT_VARIABLE):
        sy.loss(model, random_examples(0))


def test_the_manual_names_every_switch():
    manual = (ROOT / "docs/reference/gpu.md").read_text(encoding="utf-8")
    assert [name for name in FAST_PATHS if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(("budget", "fits"), [(None, range(200, 10_000)), (64, range(30, 65))])
def test_evaluation_has_a_budget_of_its_own(budget, fits, model, tokenizer):
    sizes = []

    def record(module, _, kwargs):
        if not torch.is_grad_enabled():
            sizes.append(kwargs["input_ids"].numel())

    model.register_forward_pre_hook(record, with_kwargs=True)
    held_out = [{"text": f"{n}: a held-out row"} for n in range(40)]
    settings = {"max_steps": 1, "micro_batch_tokens": 16, "eval_micro_batch_tokens": budget}
    sy.train(model, tokenizer, ROWS, evals={"held_out": held_out}, **settings)
    assert max(sizes) in fits
