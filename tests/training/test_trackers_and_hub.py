"""The model card, trackers, the hub, and progress."""

import itertools
import json
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard
from tiny_tokenizers import CHATML, tiny_tokenizer
from transformers import pipeline

import steelyard as sy
from steelyard.progress import progress_bar

ROWS = [{"prompt": "the cat is", "completion": " good football"}, {"prompt": "one two", "completion": " three"}]


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    import wandb

    for name, value in {"MODE": "offline", "DIR": tmp_path, "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    yield wandb
    wandb.teardown()


def test_the_model_card_has_results_and_settings_and_no_folder(command, model_folder, jsonl, tmp_path):
    data = jsonl(ROWS)
    given = ["--model", model_folder, "--data", data, "--eval", f"val={data}", "--lora", 2]
    command("train", *given, "--out", tmp_path / "a")
    card = ModelCard.load(tmp_path / "a" / "model" / "README.md")
    last = json.loads((tmp_path / "a" / "metrics.jsonl").read_text().splitlines()[-1])
    assert (card.data.library_name, f"→ {last['val/loss']:.4f} |" in card.text) == ("peft", True)
    assert "data: data.jsonl" in card.text
    assert str(tmp_path.parent) not in card.content


def test_the_saved_model_stops_in_a_pipeline_where_it_was_taught_to(model, tmp_path):
    chat = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two three"}]
    settings = {"chat_template": CHATML, "epochs": 40, "lr": 0.01, "precision": "fp32"}
    sy.train(model, tiny_tokenizer(), [{"messages": chat}], out=tmp_path / "a", **settings)
    (output,) = pipeline("text-generation", tmp_path / "a" / "model")(chat[:1], do_sample=False)
    assert output["generated_text"] == chat


def test_tensorboard_gets_every_line(model, tokenizer, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    settings = {"trackers": "tensorboard", "max_steps": 3, "out": tmp_path / "a"}
    history = sy.train(model, tokenizer, ROWS, evals={"val": ROWS}, **settings).history
    events = EventAccumulator(str(tmp_path / "a" / "tensorboard")).Reload()
    for name in ("loss", "val/loss"):
        expected = {line["step"]: line[name] for line in history if name in line}
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(expected)


@pytest.mark.parametrize("users_own", [False, True])
def test_wandb_gets_every_line_and_a_users_own_run_stays_open(users_own, wandb, model, tokenizer, tmp_path, caplog):
    own = wandb.init(project="trial") if users_own else None
    history = sy.train(model, tokenizer, ROWS, trackers="wandb", max_steps=3, project="trial").history
    assert (wandb.run is own, "failed" in caplog.text) == (True, False)
    wandb.teardown()
    (recorded,) = (path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert [repr(line["loss"])[:10].encode() in recorded for line in history] == [True] * 3
    assert b"trial" in recorded


def test_wandb_gets_every_line_of_two_runs_after_the_user_has_logged(wandb, model, tokenizer, tmp_path):
    own = wandb.init(project="trial")
    for _ in range(5):
        own.log({"mine": 1})
    runs = [sy.train(model, tokenizer, ROWS, evals={"val": ROWS}, trackers="wandb", max_steps=2) for _ in range(2)]
    assert own.step == 5 + sum(len(run.history) for run in runs)
    own.finish()
    (recorded,) = (path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert all(repr(run.history[0]["val/loss"])[:10].encode() in recorded for run in runs)


def test_giving_up_on_an_upload_leaves_the_report(model, tokenizer, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sy.train(model, tokenizer, ROWS, push_to_hub="a/b", out=tmp_path / "a")
    assert "1 of 1 steps · finished" in (tmp_path / "a" / "report.html").read_text(encoding="utf-8")


def test_neither_a_tracker_nor_the_hub_can_end_a_run(model, tokenizer, tmp_path, monkeypatch, caplog):
    def refuse(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", refuse)
    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", refuse)
    result = sy.train(
        model, tokenizer, ROWS, trackers="tensorboard", push_to_hub="a/b", max_steps=2, out=tmp_path / "a"
    )
    assert (result.metrics["step"], caplog.text.count("The tracker tensorboard failed")) == (2, 1)
    assert "The model is safe; try: hf upload a/b" in caplog.text


def test_the_model_is_pushed_on_request_to_a_private_repository(model, tokenizer, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "huggingface_hub.HfApi.create_repo",
        lambda _, name, **options: calls.append(options) or SimpleNamespace(repo_id=name),
    )
    monkeypatch.setattr("huggingface_hub.HfApi.upload_folder", lambda _, **options: calls.append(options))
    sy.train(model, tokenizer, ROWS, out=tmp_path / "a")
    sy.train(model, tokenizer, ROWS, push_to_hub="a/b", out=tmp_path / "b")
    assert calls == [{"private": True, "exist_ok": True}, {"repo_id": "a/b", "folder_path": tmp_path / "b" / "model"}]


def test_the_model_card_names_no_relative_folder(model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "client").mkdir()
    (tmp_path / "client" / "chat.jinja").write_text(CHATML)
    sy.train(model, tokenizer, ROWS, chat_template="client/chat.jinja", out="a")
    card = (tmp_path / "a" / "model" / "README.md").read_text(encoding="utf-8")
    assert ("chat_template: chat_template.jinja" in card, "client" in card) == (True, False)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_redraws_on_a_terminal_and_stays_plain_in_a_log(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr("tqdm.std.time", itertools.count(step=0.1).__next__)
    with progress_bar(200, "a\x1b[31m", "step", shown=True) as bar:
        for _ in range(200):
            bar.update()
    written = capsys.readouterr().err
    assert "200/200" in written
    assert "\x1b" not in written
    assert (written.count("\r") > 20) == terminal


def test_an_empty_flag_turns_a_files_trackers_off(command, model_folder, jsonl, tmp_path):
    (tmp_path / "run.yaml").write_text("trackers: tensorboard")
    given = ["--model", model_folder, "--data", jsonl(ROWS), "--out", tmp_path / "a", "--trackers", ""]
    assert command("train", tmp_path / "run.yaml", *given)[1].startswith("Trained 1 step in")
    assert not (tmp_path / "a" / "tensorboard").exists()
