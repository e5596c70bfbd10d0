"""Several calls in one process, and adapters that are used from another place."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel, get_peft_model
from tiny import tiny_model
from transformers import AutoModelForCausalLM
from trials import ROWS, weights_of

import steelyard as sy

TOKENS = torch.tensor([[1, 50, 51, 52]])
FAST = {"lr": 0.01, "precision": "fp32"}


def assert_reloads_as(folder, model):
    reloaded = AutoModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(reloaded(TOKENS).logits, model.eval()(TOKENS).logits)


@pytest.mark.parametrize("again", [{}, {"lora": 4}])
@pytest.mark.partly_slow(quick=1)
def test_a_second_call_goes_on_with_the_adapter_and_saves_it(again, model_folder, tmp_path):
    model, tokenizer = sy.load(model_folder)
    first = sy.train(model, tokenizer, ROWS, lora=4, **FAST)
    second = sy.train(model, tokenizer, ROWS, out=tmp_path / "a", **again, **FAST)
    assert (second.model is first.model, second.history[0]["loss"] < first.history[0]["loss"]) == (True, True)
    model.save_pretrained(tmp_path / "b")
    copy.deepcopy(model).save_pretrained(tmp_path / "c")
    for folder in ("a/model", "b", "c"):
        assert_reloads_as(tmp_path / folder, model)
    with pytest.raises(sy.SteelyardError, match="already has an adapter with 4"):
        sy.train(model, tokenizer, ROWS, lora=8)
    second.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_reloads_as(tmp_path / "merged", model)
    assert not isinstance(sy.train(model, tokenizer, ROWS, lora=2).model.get_base_model(), PeftModel)


def test_the_model_inside_a_users_own_peft_model(model_folder, tmp_path):
    model, tokenizer = sy.load(model_folder)
    get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"]))
    sy.train(model, tokenizer, ROWS, out=tmp_path / "a", **FAST)
    assert_reloads_as(tmp_path / "a/model", model)


def test_an_adapter_on_a_model_that_was_trained_in_memory_gets_a_warning_without_a_folder(model_folder, caplog):
    model, tokenizer = sy.load(model_folder)
    sy.train(model, tokenizer, ROWS, **FAST)
    sy.train(model, tokenizer, ROWS, lora=2, **FAST)
    assert "which lacks that training" in caplog.text


def test_each_run_gets_its_own_warnings(tokenizer, tmp_path, caplog):
    model = tiny_model("bloom", torch.float32)
    for name in "ab":
        caplog.clear()
        sy.train(model, tokenizer, ROWS, max_steps=3, out=tmp_path / name)
        assert caplog.text.count("examples are padded") == 1
        assert "examples are padded" in (tmp_path / name / "report.html").read_text(encoding="utf-8")
    sy.evaluate(model, tokenizer, {"a": ROWS, "b": ROWS})
    assert caplog.text.count("examples are padded") == 2


def test_a_warm_up_that_is_longer_than_the_run(model, tokenizer, caplog):
    sy.train(model, tokenizer, ROWS, max_steps=2, warmup=100)
    assert "warmup is 100 steps, but the run has 2" in caplog.text


@pytest.mark.parametrize(
    ("name", "direction", "step"), [("wer", "lowest", 1), ("val_MSE", "lowest", 1), ("answer_f1", "highest", 2)]
)
@pytest.mark.partly_slow(quick=1)
def test_the_direction_of_a_users_metric_is_said(name, direction, step, model, tokenizer, tmp_path, caplog):
    scores = iter([2, 1, 3])
    settings = {"best_metric": f"own/{name}", "max_steps": 2, "eval_every": 1, "out": tmp_path / "a"}
    result = sy.train(model, tokenizer, ROWS, evals={"own": lambda *_: {name: next(scores)}}, **settings)
    assert result.best_step == step
    assert f"with the {direction} own/{name}" in caplog.text


@pytest.mark.parametrize("targets", [None, "layers.0.self_attn.q_proj"])
@pytest.mark.partly_slow(quick=1)
def test_a_lora_runs_own_config_runs_it_again(targets, tokenizer, command, jsonl, tmp_path):
    tiny_model("mixtral", torch.float32).save_pretrained(tmp_path / "moe")
    tokenizer.save_pretrained(tmp_path / "moe")
    given = ["--model", tmp_path / "moe", "--data", jsonl(ROWS), "--lora", 2]
    if targets:
        given += ["--lora-targets", targets]
    assert command("train", *given, "--out", tmp_path / "a")[0] == 0
    if targets is None:  # as 0.1 recorded it
        path = tmp_path / "a/config.yaml"
        config = yaml.safe_load(path.read_text())
        assert "gate_up_proj" in config["lora_targets"]
        path.write_text(yaml.safe_dump(config | {"lora_targets": ["base_layer", "experts", "gate", "q_proj"]}))
    assert command("train", tmp_path / "a/config.yaml", "--out", tmp_path / "b")[0] == 0
    torch.testing.assert_close(weights_of(tmp_path / "a/model"), weights_of(tmp_path / "b/model"))


@pytest.mark.parametrize("case", ["as trained", "named as by 0.1", "moved"])
@pytest.mark.partly_slow(quick=1)
def test_an_adapter_finds_its_base_from_another_folder(case, model_folder, command, jsonl, tmp_path, monkeypatch):
    project = shutil.copytree(model_folder, tmp_path / "project/base").parent
    monkeypatch.chdir(project)
    command("train", "--model", "./base", "--data", jsonl(ROWS), "--lora", 2, "--lr", 0.01, "--out", "runs/a")
    monkeypatch.chdir(tmp_path)
    expected = AutoModelForCausalLM.from_pretrained(project / "runs/a/model")
    if case == "named as by 0.1":
        path = project / "runs/a/model/adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"base_model_name_or_path": "./base"}))
    elif case == "moved":
        project = project.rename(tmp_path / "elsewhere")
    assert command("export", "--model", project / "runs/a", "--out", "merged")[0] == 0
    assert_reloads_as("merged", expected)


def test_an_adapter_by_its_hub_name(model_folder, tmp_path, monkeypatch):
    model, tokenizer = sy.load(model_folder, lora=2, precision="fp32")
    sy.train(model, tokenizer, ROWS, out=tmp_path / "a", **FAST)
    repository = tmp_path / "hub/models--someone--adapter"
    commit = "a" * 40
    shutil.copytree(tmp_path / "a/model", repository / "snapshots" / commit)
    Path(repository, "refs").mkdir()
    Path(repository, "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    loaded, _ = sy.load("someone/adapter", precision="fp32")
    torch.testing.assert_close(loaded(TOKENS).logits, model.eval()(TOKENS).logits)
