"""Every job gives on a second device what it gives on the CPU, and leaves no tensor on the wrong one."""

import json
import shutil

import pytest
import torch
from accelerate.state import AcceleratorState
from checkpoints import tiny_checkpoint
from hf_ranks import QUIZ, TEXTS, arguments, logged, model_and_tokenizer
from objective_formulas import CASES, PAIRS, arguments_for, expected_step, first_gradients, model_for
from simulated_device import NAME, hidden
from tiny import assert_same_gradients, dense_loss, gradients, random_examples, random_pairs, tiny_model
from transformers import AutoModelForCausalLM
from trials import ROWS, lines_of, weights_of
from trl import SFTConfig, SFTTrainer

import steelyard as sy
from steelyard.hf import EvalCallback, WeightedLossMixin, WeightedTrainer

DEVICE = "cuda" if torch.cuda.is_available() else NAME
QUIET = {"progress": False}
PROMPTS = ["one two three the cat is", "one two three the football is good", "one two three", "no"]
SHARING = [f"{'the cat is good ' * 8}{prompt}" for prompt in PROMPTS]
EVALS = {
    "loss": ROWS,
    "pairs": PAIRS,
    "choices": QUIZ,
    "classes": {
        "data": [{"text": prompt, "label": ["yes", "no"][i % 2]} for i, prompt in enumerate(PROMPTS)],
        "prompt": "{text} is",
        "label_column": "label",
    },
    "text": {"data": ROWS[2:7], "metrics": ["rouge", "loss"], "max_new_tokens": 5},
}
SEARCHES = {
    "greedy": {"repetition_penalty": 1.3, "min_new_tokens": 3},
    "sampling": {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "seed": 1},
    "beams": {"num_beams": 3, "no_repeat_ngram_size": 2},
}


def numbers(metrics):
    timed = ("seconds", "elapsed", "peak_memory_gb")
    return {name: value for name, value in metrics.items() if isinstance(value, float) and not name.endswith(timed)}


def on_host(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def assert_same_history(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        assert numbers(ours) == pytest.approx(numbers(theirs), rel=tolerance, abs=1e-6)


@pytest.mark.parametrize("family", ["lora", pytest.param("t5", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.partly_slow(quick=4)
def test_each_objective_takes_the_step_of_its_formula(case, family):
    expected_loss, expected = expected_step(case, family)
    model, reference_model, tokenizer = model_for(family)
    rows, settings = arguments_for(case, reference_model.to(DEVICE), tokenizer)
    with first_gradients(model) as found:
        result = sy.train(model, tokenizer, rows, max_grad_norm=0, precision="fp32", **settings, **QUIET)
    assert model.device.type == DEVICE
    assert result.history[0]["loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert_same_gradients(on_host(found), expected, 1e-3)


@pytest.mark.parametrize(
    "settings",
    [{"negatives": "tokens", "activation_checkpointing": True}, {"negatives": "rows"}, {"negatives": "contrast"}],
    ids=str,
)
@pytest.mark.partly_slow(quick=1)
def test_a_run_with_negatives_equals_the_cpus(settings):
    def history():
        usual = {"max_steps": 3, "batch_size": 4, "lr": 1e-3, "micro_batch_tokens": 24, "precision": "fp32"}
        return sy.train(*model_and_tokenizer("llama"), ROWS, **usual, **settings, **QUIET).history

    with hidden():
        expected = history()
    assert_same_history(history(), expected)


@pytest.mark.parametrize(
    "family", ["gpt2", "mistral", "gemma2", "bloom", "bart", "led", "LFM2", "Qwen3.5", "Granite 4"]
)
@pytest.mark.partly_slow(quick=2)
def test_each_kind_of_layer_gives_the_dense_gradients(family):
    model = tiny_model(family, torch.float32) if family.islower() else tiny_checkpoint(family)
    examples = random_pairs(0) if model.config.is_encoder_decoder else random_examples(0)
    expected = gradients(model, dense_loss(model, examples))
    model.zero_grad()
    model.to(DEVICE)
    assert_same_gradients(on_host(gradients(model, sy.loss(model, examples))), expected, 1e-4)


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_each_kind_of_evaluation_equals_the_cpus(family):
    model, tokenizer = model_and_tokenizer(family)
    expected = sy.evaluate(model, tokenizer, EVALS, **QUIET)
    actual = sy.evaluate(model.to(DEVICE), tokenizer, EVALS, **QUIET)
    assert {"loss/loss", "pairs/preference_acc", "choices/acc", "classes/acc", "text/rouge1"} <= actual.keys()
    assert_same_history([actual], [expected])


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(("family", "prompts"), [("llama", PROMPTS), ("mistral", SHARING), ("t5", PROMPTS)])
@pytest.mark.partly_slow(quick=4)
def test_each_search_equals_the_cpus(family, prompts, search):
    model, tokenizer = model_and_tokenizer(family)
    settings = SEARCHES[search] | {"max_new_tokens": 6}
    expected = sy.generate(model, tokenizer, prompts, **settings, **QUIET)
    assert sy.generate(model.to(DEVICE), tokenizer, prompts, **settings, **QUIET) == expected


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2e-2), ("fp16", 2e-3)])
@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.partly_slow(quick=1)
def test_a_run_in_half_precision_keeps_its_fast_paths(lora, precision, tolerance, flash_calls, tmp_path, warned):
    def history(**settings):
        model, _, tokenizer = model_for("lora" if lora else "llama")
        usual = {"evals": {"val": ROWS}, "max_steps": 2, "batch_size": 4, "lr": 1e-3}
        return sy.train(model, tokenizer, ROWS, **usual, **settings, **QUIET).history

    with hidden():
        expected = history(precision="fp32")
    actual = history(precision=precision, out=tmp_path / "run")
    assert actual[1]["loss"] == pytest.approx(expected[1]["loss"], rel=tolerance)
    assert actual[-1]["val/loss"] == pytest.approx(expected[-1]["val/loss"], rel=tolerance)
    runtime = json.loads((tmp_path / "run" / "overview.json").read_text())["runtime"]
    assert {"prefix_tree", "chunked_head", "flash_attention"} <= set(runtime["fast_paths"])
    assert flash_calls
    assert not [message for message in warned if "slower" in message]


@pytest.mark.parametrize("settings", [{}, {"lora": 2, "objective": "dpo"}], ids=str)
@pytest.mark.partly_slow(quick=1)
def test_a_resumed_run_equals_an_unbroken_one(settings, model_folder, tmp_path):
    def run(out):
        usual = {"max_steps": 4, "save_every": 2, "batch_size": 2, "lr": 1e-2, "resume": True, "precision": "fp32"}
        sy.train(model_folder, None, PAIRS, out=out, **usual, **settings, **QUIET)

    run(tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "cut", ignore=shutil.ignore_patterns("step-000004", "model"))
    run(tmp_path / "cut")
    assert lines_of(tmp_path / "cut") == lines_of(tmp_path / "whole")
    torch.testing.assert_close(weights_of(tmp_path / "cut/model"), weights_of(tmp_path / "whole/model"), rtol=0, atol=0)


@pytest.mark.slow
def test_the_command_trains_an_adapter_that_plain_transformers_can_use(command, model_folder, jsonl, tmp_path):
    run = tmp_path / "run"
    exported = tmp_path / "exported"
    training = ["--model", model_folder, "--data", jsonl(ROWS), "--lora", 2, "--lr", 0.01, "--out", run]
    assert command("train", *training)[0] == 0
    assert command("export", run, "--out", exported)[0] == 0
    trained, _ = sy.load(run / "model")
    assert trained.device.type == DEVICE
    examples = random_examples(0)
    plain = AutoModelForCausalLM.from_pretrained(exported)
    assert sy.loss(trained, examples).item() == pytest.approx(dense_loss(plain, examples).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("base", "rows", "settings"), [(None, PAIRS, {"objective": "dpo"}), (SFTTrainer, TEXTS, {})], ids=["dpo", "sft"]
)
@pytest.mark.partly_slow(quick=1)
def test_the_trainer_and_its_callback_equal_the_cpus(base, rows, settings, tmp_path):
    def history(use_cpu):
        model, tokenizer = model_and_tokenizer("llama")
        kind = WeightedTrainer
        options = {"use_cpu": use_cpu, "gradient_accumulation_steps": 2}
        if base:
            kind = type("Mine", (WeightedLossMixin, base), {})
            options["kind"] = SFTConfig
        AcceleratorState._reset_state(reset_partial_state=True)
        args = arguments(tmp_path, **options)
        trainer = kind(model, args, train_dataset=rows, processing_class=tokenizer, **settings)
        trainer.add_callback(EvalCallback(trainer, {"val": ROWS}, progress=False))
        trainer.train()
        assert model.device.type == ("cpu" if use_cpu else DEVICE)
        return [*logged(trainer).values(), *logged(trainer, "eval_val/loss").values()]

    with hidden(), pytest.MonkeyPatch.context() as environment:
        environment.delenv("ACCELERATE_TORCH_DEVICE", raising=False)
        expected = history(use_cpu=True)
    assert history(use_cpu=False) == pytest.approx(expected, rel=1e-4)


def test_every_job_runs_where_the_device_is_torchs_default(tmp_path):
    def results(model, tokenizer):
        settings = {"max_steps": 2, "batch_size": 4, "lr": 1e-3, "precision": "fp32", "evals": EVALS}
        return sy.train(model, tokenizer, ROWS, **settings, **QUIET).history

    expected = results(*model_and_tokenizer("llama"))
    model, tokenizer = model_and_tokenizer("llama")
    with torch.device(DEVICE):
        assert_same_history(results(model, tokenizer), expected)
