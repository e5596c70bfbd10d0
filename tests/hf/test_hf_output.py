"""What a weighted trainer saves, and what of that the Trainer uploads."""

import json
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from checkpoints import published_class, save_checkpoint
from hf_ranks import QUIZ, TEXTS, arguments, logged
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file
from tiny_tokenizers import CHATML
from transformers import AutoTokenizer, Trainer, TrainerState

import steelyard as sy
from steelyard.hf import EvalCallback, WeightedTrainer


def tensors_in(folder):
    """Reads a model's tensors by its index, and checks that the folder has no other weights."""
    files = {path.name for path in folder.glob("model*.safetensors")}
    if (index := folder / "model.safetensors.index.json").exists():
        assert files == set(json.loads(index.read_text())["weight_map"].values())
    return {name: tensor for file in files for name, tensor in load_file(folder / file).items()}


def test_a_checkpoint_comes_back_whole_however_often_it_is_saved(tmp_path):
    pretrained = save_checkpoint("Qwen3.5", tmp_path / "pretrained")
    before = tensors_in(pretrained)
    template = CHATML + "{# mine #}"
    model, tokenizer = sy.load(pretrained)
    changes = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    args = arguments(tmp_path / "out", **changes)
    trainer = WeightedTrainer(model, args, None, TEXTS[:1], TEXTS[:1], tokenizer, chat_template=template)
    trainer.train()
    for folder in (None, None, str(pretrained)):
        trainer.save_model(folder)
    for folder in (tmp_path / "out", tmp_path / "out" / "checkpoint-1", pretrained):
        saved = tensors_in(folder)
        assert saved.keys() == before.keys()
        assert torch.equal(saved["mtp.fc.weight"], before["mtp.fc.weight"])
        assert not torch.equal(saved["lm_head.weight"], before["lm_head.weight"])
        assert json.loads((folder / "preprocessor_config.json").read_text()) == {"do_resize": False}
        assert (folder / "training_args.bin").is_file()
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template
    loaded = published_class("Qwen3.5").from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert "save_pretrained" not in vars(model)


class Hub:
    """Stands for the hub's client. An upload in the background reads its files as late as it can."""

    def __init__(self):
        self.files = []
        self._waiting = []

    def create_repo(self, name, **_):
        return SimpleNamespace(repo_id=f"me/{name}")

    def upload_folder(self, folder_path, ignore_patterns=None, run_as_future=False, **_):
        future = Future()
        self._waiting.append((Path(folder_path), ignore_patterns, future))
        if run_as_future:
            return future
        return self.finish()

    def finish(self, *_):
        while self._waiting:
            folder, ignored, future = self._waiting.pop()
            names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            for name in filter_repo_objects(names, ignore_patterns=ignored):
                self.files.append((name, (folder / name).read_bytes()))
            future.set_result(None)


@pytest.mark.parametrize("changes", [{}, {"push_to_hub": True, "hub_strategy": "all_checkpoints"}], ids=str)
@pytest.mark.partly_slow(quick=1)
def test_an_upload_has_no_rows_no_scores_and_no_path_of_the_base(changes, model_folder, tmp_path, monkeypatch):
    def made_trainer(model):
        args = arguments(out, save_strategy="steps", save_steps=1, **changes)
        return WeightedTrainer(model, args, None, rows, None, tokenizer, objective="dpo")

    hub = Hub()
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    monkeypatch.setattr("transformers.trainer.PushInProgress.wait_until_done", hub.finish)
    out = tmp_path / "out"
    rows = [
        {"prompt": "the cat" * n, "chosen": " sat", "rejected": " is", "email": "ann@example.org"} for n in (1, 2, 3)
    ]
    model, tokenizer = sy.load(model_folder, lora=2)
    trainer = made_trainer(model)
    trainer.add_callback(EvalCallback(trainer, {"v": rows}))
    trainer.train()
    trainer.evaluate()
    trainer.save_model(str(out / "final"))
    trainer.push_to_hub()

    assert "ann@example.org" in (out / "_evals" / "v" / "step-000002.jsonl").read_text()
    names = {name for name, _ in hub.files}
    assert {"adapter_config.json", "final/adapter_config.json", "adapter_model.safetensors", "README.md"} <= names
    assert [name for name in names if "reference" in name or "evals" in name] == []
    for private in (b"ann@example.org", model_folder.encode()):
        assert [name for name, content in hub.files if private in content] == []
    for folder in (out, out / "final", out / "checkpoint-1"):
        assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == model_folder

    resumed = made_trainer(model)  # whose adapter has been trained, and so is no longer the reference model
    resumed.train(str(out / "checkpoint-1"))
    assert logged(resumed)[2] == logged(trainer)[2]


@pytest.mark.parametrize("kind", [Trainer, WeightedTrainer])
def test_the_state_is_left_without_a_checkpoint(kind, model, tokenizer, tmp_path):
    tokenizer.pad_token = tokenizer.eos_token
    trainer = kind(model, arguments(tmp_path), None, [{"input_ids": [5, 6], "labels": [5, 6]}], None, tokenizer)
    if kind is Trainer:
        trainer.add_callback(EvalCallback(trainer, {"quiz": QUIZ}))
    trainer.train()
    assert [path.name for path in tmp_path.iterdir() if path.name != "cache"] == ["_evals"]
    trainer.save_state()
    state = tmp_path / "_evals" / "trainer_state.json"
    assert state.read_text() == (tmp_path / "trainer_state.json").read_text()
    assert TrainerState.load_from_json(state).log_history == trainer.state.log_history

    trainer.add_callback(EvalCallback(trainer, {"failing": lambda *_: 1 / 0}))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert not state.exists()
