"""`steelyard plan` and the memory estimate, which need neither weights nor a GPU."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from shapes import LED_BASE, LLAMA_8B
from transformers import AutoModelForCausalLM
from trials import ROWS

import steelyard as sy
from benchmarks.memory_estimate import CASES, HIGHEST, LOWEST, Size, compare, config_of, number_tokenizer, write_rows
from steelyard.training.memory_estimate import Hardware

SMALL = Size(hidden_size=128, layers=2, vocab_size=2000, tokens=256)


@pytest.fixture
def plan(command):
    def run(*arguments):
        status, out, err = command("plan", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def without_weights(tmp_path):
    """Saves a config, a tokenizer and four rows of the given lengths, and returns the flags that name them."""

    def save(config, prompt, completion):
        config.save_pretrained(tmp_path / "config")
        number_tokenizer(1000).save_pretrained(tmp_path / "config")
        write_rows(tmp_path / "rows.jsonl", [(prompt, completion)] * 4, 1000)
        return "--model", str(tmp_path / "config"), "--data", str(tmp_path / "rows.jsonl")

    return save


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py compares with the GPU's allocator")
@pytest.mark.parametrize(
    "case", [case if case.startswith("Llama") else pytest.param(case, marks=pytest.mark.slow) for case in CASES]
)
@pytest.mark.partly_slow(quick=2)
def test_the_estimate_is_near_the_counted_peak(case):
    estimate, peak = compare(case, SMALL, "fp32")
    assert LOWEST <= estimate / peak <= HIGHEST


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "lengths", "flags"),
    [
        (LLAMA_8B, (95, 4000), "--lora 16 --max-length 4096 --gpu-memory 24"),
        (LLAMA_8B, (47, 2000), "--lora 16 --quantize 4bit --precision fp16 --gpu-memory 15"),
        (LED_BASE, (16_382, 500), "--max-source-length 16384 --gpu-memory 12"),
    ],
    ids=["Llama-8B on 24 GB", "Llama-8B in 4 bits on a T4", "LED on 12 GB"],
)
def test_what_must_fit_by_default(config, lengths, flags, plan, without_weights):
    result = plan(*without_weights(config, *lengths), *flags.split())
    assert result["fits"]
    assert result["activations_traced"]
    assert result["tokens"] >= 4 * result["steps"] * sum(lengths)  # nothing was cut
    assert sum(result["memory_gb"].values()) == pytest.approx(result["peak_gb"])


def test_steps_tokens_and_parameters_are_those_of_the_run(plan, model_folder, jsonl, tmp_path):
    shutil.copytree(model_folder, tmp_path / "config", ignore=shutil.ignore_patterns("*.safetensors"))
    rows = [{"prompt": "The same long question, asked again and again? ", "completion": str(n)} for n in range(6)]
    result = plan(
        "--model",
        str(tmp_path / "config"),
        "--data",
        jsonl(rows),
        *["--lora", "2", "--batch-size", "3", "--epochs", "2"],
    )
    model, tokenizer = sy.load(model_folder, lora=2)
    assert result["trainable_parameters"] == model.num_parameters(only_trainable=True)
    assert result["parameters"] == model.num_parameters()
    assert result["tokens"] == 2 * sum(len(example.tokens) for example in sy.encode(rows, tokenizer))
    assert result["computed_tokens"] < result["tokens"] / 2.5
    assert result["steps"] == sy.train(model, tokenizer, rows, batch_size=3, epochs=2).history[-1]["step"]


@pytest.mark.slow
def test_each_remedy_fits_when_it_is_given_as_flags(plan, command, without_weights):
    given = *without_weights(config_of("llama", Size(2048, 4, 32_000)), 100, 900), "--gpu-memory", "4"
    result = plan(*given)
    assert not result["fits"]
    assert {"lora": 16} in [remedy["settings"] for remedy in result["remedies"]]
    for remedy in result["remedies"]:
        assert plan(*given, *(f"--{k.replace('_', '-')}={v}" for k, v in remedy["settings"].items()))["fits"]
    assert "It would with any one of:" in command("plan", *given)[1]


def test_muon_keeps_one_moment_for_its_matrices(plan, model_folder, jsonl):
    result = plan("--model", model_folder, "--data", jsonl(ROWS[:2]), "--optimizer", "muon", "--gpu-memory", "8")
    model, _ = sy.load(model_folder)
    moments = sum(p.nbytes * (1 if "_proj" in name else 2) for name, p in model.named_parameters())
    assert result["memory_gb"]["optimizer"] * 1e9 == pytest.approx(moments)
    assert "process" not in result["memory_gb"]


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the command tunes glibc's allocator alone")
@pytest.mark.parametrize("flags", [[], ["--lora", "16", "--optimizer", "muon"]], ids=["all weights", "LoRA"])
def test_on_a_cpu_the_estimate_is_near_the_peak_of_the_process(flags, tmp_path):
    config = config_of("qwen3", Size(hidden_size=256, layers=12, vocab_size=300))
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    number_tokenizer(300).save_pretrained(tmp_path / "base")
    write_rows(tmp_path / "rows.jsonl", [(30 + 4 * n, 70 + 9 * n) for n in range(24)], 300)
    given = ["--model", tmp_path / "base", "--data", tmp_path / "rows.jsonl", "--batch-size", "8", *flags]

    def run(*arguments):
        # A variable of the allocator would turn the command's own tuning off.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
        environment["CUDA_VISIBLE_DEVICES"] = "-1"
        command = [sys.executable, "-m", "steelyard", *arguments, *given]
        return subprocess.run(command, env=environment, check=True, capture_output=True).stdout

    estimate = json.loads(run("plan", "--json"))["peak_gb"]
    run("train", "--out", tmp_path / "run")
    peak = json.loads((tmp_path / "run" / "overview.json").read_text())["peak_memory_gb"]
    assert LOWEST <= estimate / peak <= HIGHEST


def test_a_plan_refuses_what_training_would(command, model_folder, jsonl):
    status, _, err = command("plan", "--model", model_folder, "--data", jsonl(ROWS), "--quantize", "4bit")
    assert status != 0
    assert "Set lora" in err


def test_training_takes_the_plans_choices(plan, model_folder, jsonl, monkeypatch, tmp_path):
    data = jsonl([{"text": f"{n} " + "a b c d e " * 45} for n in range(8)])
    given = "--model", model_folder, "--data", data, "--precision", "fp32"
    given += "--fast-paths", "flash_attention=off"
    roomy = plan(*given, "--gpu-memory", "80", "--micro-batch-tokens", "512")
    monkeypatch.setattr(Hardware, "usable", 0.95 * roomy["peak_gb"] * 1e9)
    tight = plan(*given, "--gpu-memory", "1")
    assert (roomy["activation_checkpointing"], tight["activation_checkpointing"]) == (False, True)

    monkeypatch.setattr(Hardware, "of", lambda *_, **__: Hardware("a small GPU", 1e9))
    sy.train(*sy.load(model_folder), data, precision="fp32", out=tmp_path / "run")
    runtime = json.loads(Path(tmp_path, "run", "overview.json").read_text())["runtime"]
    assert runtime["activation_checkpointing"]
    assert runtime["micro_batch_tokens"] == tight["micro_batch_tokens"]
