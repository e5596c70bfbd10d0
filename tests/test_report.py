"""The report, the model card, trackers and the hub."""

import base64
import json
import math
import re
import shutil
import subprocess
from html import unescape
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import ModelCard
from tiny import tiny_model
from tokenizers_made import CHATML, tiny_tokenizer
from transformers import pipeline

import steelyard as sy

NASTY = '<script>document.title="broken"</script><img src=x onerror=alert(1)>\x1b[31m'
ROWS = [
    {"pieces": [["the cat is", 0], [" good", 4], [" football", 1]], "note": NASTY},
    {"prompt": "the cat is", "completion": " bad", "negative": True},
    {"prompt": "one two", "completion": f" three {NASTY[:8]}"},
]
CLASSES = {"data": [{"text": "the cat is", "topic": "good"}], "prompt": "{text}", "label_column": "topic"}
EVALS = {
    "val": ROWS,
    "quiz": [{"query": "the cat is", "choices": [word, "good football"], "answer": 1} for word in ("bad", "one")],
    "topic": CLASSES | {"labels": ["good", "<b>"]},
    "text": {"data": ROWS[2:], "metrics": "chrf", "max_new_tokens": 12},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out, model, tokenizer = (
        tmp_path_factory.mktemp("runs") / "a",
        tiny_model(dtype=torch.float32),
        tiny_tokenizer("bos"),
    )
    before = sy.logprobs(model, examples := sy.encode(ROWS[:1], tokenizer))[0][0].item()
    sy.train(
        model, tokenizer, [*ROWS, {"text": "one", "weight": 0}], evals=EVALS, out=out, epochs=30, lr=0.01, eval_every=10
    )
    moved = math.exp(before), math.exp(sy.logprobs(model, examples)[0][0].item())
    return SimpleNamespace(out=out, moved=moved, page=(out / "report.html").read_text(encoding="utf-8"))


def test_the_report_shows_each_kind_of_set(run):
    text = unescape(run.page)
    for title in ("loss", "lr", "acc", "macro_f1", "chrf", "negative_loss"):
        assert f"<figcaption>{title}</figcaption>" in text
    assert "weight 4; p {:.3g} → {:.3g}".format(*run.moved) in text
    for part in ("worst loss", "Choices that became right", "Confusion", "evaluating quiz", "EOS", "lr: 0.01"):
        assert part in text
    assert "Left out 1 row with no weight" in text
    assert re.search(r"<td>three <script></td><td[^>]*>.*</td><td> three <script></td>", text)
    assert "30 of 30 steps · finished" in text


def test_users_text_stays_text_and_nothing_is_fetched(run):
    assert "&lt;script&gt;" in run.page
    assert not re.search("<script|<b>|<img src=x|\x1b", run.page)
    assert {address[:19] for address in re.findall(r'(?:src|href)="([^"]*)', run.page)} == {"data:image/svg+xml;"}


def test_data_cannot_drive_the_terminal(command, model_folder, jsonl):
    data = jsonl([{"text": NASTY + "[bold]", "Weigth\x1b[31m": 2}], "a\x1b[31m.jsonl")
    status, out, error = command("inspect", "--model", model_folder, "--data", data)
    assert (status, "[bold]" in out) == (0, True)
    assert "\x1b" not in out + error + command("inspect", "--model", model_folder, "--data", data + "x")[2]


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no Chromium")
@pytest.mark.parametrize("width", [360, 1400])
def test_the_page_in_a_browser(width, run, tmp_path):
    """The page forbids scripts of its own, so a page around it takes the measurements."""
    (tmp_path / "frame.html").write_text(
        f"""<iframe src="{(run.out / "report.html").as_uri()}" width={width} onload="
        const page = this.contentDocument, root = page.documentElement;
        document.body.textContent = JSON.stringify([page.title, root.scrollWidth <= root.clientWidth,
            [...page.images].every(image => image.naturalWidth > 0), page.images.length > 10])"></iframe>"""
    )
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --allow-file-access-from-files"
    call = ["chromium", *flags.split(), f"--user-data-dir={tmp_path}/profile", "--dump-dom", tmp_path / "frame.html"]
    assert (
        '["a",true,true,true]' in subprocess.run(call, capture_output=True, text=True, timeout=200, check=True).stdout
    )


def test_a_long_broken_run_beside_another(run, command, tmp_path):
    (long := tmp_path / "long").mkdir()
    lines = ({"step": n, "loss": 50.0 if n == 777 else 1 / n, "lr": 1e-4, "elapsed": n} for n in range(1, 100_001))
    (long / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 1000')
    (long / "config.yaml").write_text("lr: 0.5")
    assert command("report", long, run.out, "--out", tmp_path / "both.html")[0] == 0
    page = (tmp_path / "both.html").read_text(encoding="utf-8")
    assert len(page) < 1e6
    assert "100,000 steps · running, or killed" in page
    assert "<td>lr</td><td>0.5</td><td>0.01</td>" in page
    loss = base64.b64decode(re.search(r'alt="loss by step" src="[^,]*,([^"]*)', page)[1]).decode()
    assert re.search(r">4\d</text>", loss)  # the spike sets the scale
    assert "holds no run" in command("report", tmp_path)[2]


def test_a_run_that_fails_has_a_report(model, tokenizer, tmp_path):
    scores = iter([1.0, "none"])
    with pytest.raises(sy.SteelyardError):
        sy.train(model, tokenizer, ROWS, evals={"own": lambda *_: next(scores)}, out=tmp_path / "a")
    assert "failed: The evaluator own gave" in (tmp_path / "a" / "report.html").read_text(encoding="utf-8")


def test_the_model_card_has_results_and_settings_and_no_folder(command, model_folder, jsonl, tmp_path):
    given = ["--model", model_folder, "--data", data := jsonl(ROWS), "--eval", f"val={data}", "--lora", 2]
    command("train", *given, "--out", tmp_path / "a")
    card = ModelCard.load(tmp_path / "a" / "model" / "README.md")
    last = json.loads((tmp_path / "a" / "metrics.jsonl").read_text().splitlines()[-1])
    assert (card.data.library_name, f"→ {last['val/loss']:.4f} |" in card.text) == ("peft", True)
    assert "data: data.jsonl" in card.text
    assert str(tmp_path.parent) not in card.content


def test_the_saved_model_stops_in_a_pipeline_where_it_was_taught_to(model, tmp_path):
    chat = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two three"}]
    sy.train(
        model, tiny_tokenizer(), [{"messages": chat}], chat_template=CHATML, epochs=40, lr=0.01, out=tmp_path / "a"
    )
    (output,) = pipeline("text-generation", tmp_path / "a" / "model")(chat[:1], do_sample=False)
    assert output["generated_text"] == chat


def test_the_real_trackers_get_every_line(model, tokenizer, tmp_path, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name, value in {"MODE": "offline", "DIR": tmp_path, "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    settings = {"trackers": "tensorboard,wandb", "max_steps": 3, "out": tmp_path / "a", "project": "trial"}
    history = sy.train(model, tokenizer, ROWS, evals={"val": ROWS}, **settings).history
    wandb.teardown()
    events = EventAccumulator(str(tmp_path / "a" / "tensorboard")).Reload()
    for name in ("loss", "val/loss"):
        expected = {line["step"]: line[name] for line in history if name in line}
        assert {event.step: event.value for event in events.Scalars(name)} == pytest.approx(expected)
    recorded = next(tmp_path.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert [repr(line["loss"])[:10].encode() in recorded for line in history[1:]] == [True] * 3
    assert b"trial" in recorded


def test_neither_a_tracker_nor_the_hub_can_end_a_run(model, tokenizer, tmp_path, monkeypatch, caplog):
    def refuse(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("accelerate.tracking.TensorBoardTracker.log", refuse)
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
