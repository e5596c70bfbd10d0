"""Only Steelyard's own files are deleted or replaced, and a damaged run's folder gets a message."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from tiny_tokenizers import CHATML
from transformers import AutoTokenizer
from trials import ROWS

import steelyard as sy


@pytest.fixture
def train(command, model_folder, jsonl, tmp_path):
    data = jsonl(ROWS)
    given = ["--model", model_folder, "--data", data, "--eval", f"val={data}", "--max-steps", 2]
    return lambda *more: command("train", *given, "--save-every", 1, "--out", tmp_path / "run", *more)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def write(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "report.html",
        "evals/val/step-1.jsonl",
        "model/notes.txt",
        "model/README.md",
        "evals/mine.jsonl",
        "best/a/b",
        "checkpoints/step-000001/x",
        "tensorboard",
    ],
)
@pytest.mark.partly_slow(quick=2)
def test_overwrite_refuses_to_delete_a_users_file(name, has_run, train, tmp_path):
    if has_run:
        train()
    path = write(tmp_path / "run" / name)
    before = snapshot(tmp_path / "run")
    status, _, error = train("--overwrite")
    assert status == 2
    assert name.split("/")[0] in error
    assert snapshot(tmp_path / "run") == before
    path.unlink()
    beside = write(tmp_path / "run" / "notes.txt")
    assert train("--overwrite")[0] == 0
    assert beside.read_text() == "mine"


def test_overwrite_refuses_to_delete_an_input(train, command, jsonl, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train()
    before = snapshot(tmp_path / "run")
    data = ["--data", jsonl(ROWS)]
    assert (
        command("train", "--model", tmp_path / "run/model", *data, "--lora", 2, "--out", tmp_path / "adapter")[0] == 0
    )
    for flags in (
        ["--model", tmp_path / "adapter/model"],
        ["--model", "~/run/model"],
        ["--eval", "more=~/run/evals/val/step-000000.jsonl"],
        ["--model", "~/run"],
        ["--model", "~/run", "--step", 1],
        ["--data", "~/run/**/step-000002.jsonl"],
        ["--chat-template", "~/run/model/chat_template.jinja", "--no-save-model"],
        ["--shots-data", "~/run/evals/val/step-000000.jsonl"],
    ):
        status, _, error = train("--overwrite", *flags)
        assert status == 2
        assert "would delete" in error
        assert snapshot(tmp_path / "run") == before


def test_a_runs_own_config_is_kept_when_it_replaces_the_run(train, command, tmp_path):
    train()
    config = tmp_path / "run/config.yaml"
    edited = write(config, config.read_text() + "# mine\n").read_text()
    assert command("train", config, "--overwrite")[0] == 0
    assert (tmp_path / "run/config.yaml.kept").read_text() == edited


EDITS = {
    "config.yaml": "# mine\n",
    "metrics.jsonl": '{"step": 2, "note": "mine"}\n',
    "overview.json": "\n",
    "report.html": "<p>mine</p>",
    "evals/val/step-000002.jsonl": '{"review": "mine"}\n',
}


def test_an_edited_record_is_never_lost(train, command, tmp_path):
    train()
    for name, addition in EDITS.items():
        path = tmp_path / "run" / name
        original = path.read_text()
        path.write_text(original + addition)
        before = snapshot(tmp_path / "run")
        status, _, error = train("--overwrite")
        assert status == 2
        assert name in error
        assert snapshot(tmp_path / "run") == before
        status, _, _ = command("report", tmp_path / "run", "--out", tmp_path / "run/report.html")
        assert status == (2 if "html" in name else 0)
        path.write_text(original)

    edited = {name: (tmp_path / "run" / name).read_text() + addition for name, addition in EDITS.items()}
    for name, text in edited.items():
        write(tmp_path / "run" / name, text)
    assert train("--resume", "--max-steps", 3)[0] == 0
    kept = {path.read_text() for path in (tmp_path / "run").rglob("*") if path.suffix in (".kept", ".jsonl")}
    assert kept >= set(edited.values())


def test_the_earlier_run_stays_whole_until_the_new_one_has_made_a_step(train, tmp_path):
    train("--keep-best")
    before = snapshot(tmp_path / "run")
    loss = write(tmp_path / "loss.py", "def loss(targets): return -targets.logprobs.mean()")
    assert train("--overwrite", "--keep-best", "--objective", f"{loss}:loss")[0] == 2
    assert snapshot(tmp_path / "run") == before
    assert train("--overwrite", "--max-steps", 1)[0] == 0
    names = [path.name for path in (tmp_path / "run").glob("[bc.]*/*") if ".first_scores" not in path.parts]
    assert names == ["step-000001"]


@pytest.mark.parametrize("name", ["caps.results.jsonl", "caps.results.jsonl.so-far"])
def test_results_never_replace_an_input(name, command, model_folder, model, tokenizer, jsonl, tmp_path):
    path = Path(jsonl(ROWS, name))
    before = path.read_text()
    status, _, error = command("eval", "--model", model_folder, "--eval", f"caps={path}", "--out", tmp_path)
    assert status == 2
    assert "which is an input" in error
    with pytest.raises(sy.SteelyardError, match="which is an input"):
        sy.evaluate(model, tokenizer, {"first": ROWS, "caps": ROWS, "a": tmp_path / "caps.*"}, out=tmp_path)
    assert path.read_text() == before
    assert list(tmp_path.glob("first*")) == []


def test_results_replace_only_unedited_results(model, tokenizer, tmp_path):
    path = tmp_path / "a.results.jsonl"
    for count in (3, 2):
        sy.evaluate(model, tokenizer, {"a": ROWS[2 : 2 + count]}, out=tmp_path)
        assert len(path.read_text().splitlines()) == count
    for name, text in {"a": path.read_text().replace("one", "two"), "b": "mine"}.items():
        mine = write(tmp_path / f"{name}.results.jsonl", text)
        with pytest.raises(sy.SteelyardError, match="has no record of or which was edited"):
            sy.evaluate(model, tokenizer, {name: ROWS}, out=tmp_path)
        assert mine.read_text() == text


def test_resuming_a_finished_run_touches_nothing(train, tmp_path):
    train("--keep-best")
    write(tmp_path / "run/model/model.gguf")
    before = snapshot(tmp_path / "run")
    status, output, error = train("--keep-best", "--resume")
    assert status == 0
    assert "is finished" in error
    assert "Trained 2 steps" in output
    assert snapshot(tmp_path / "run") == before


def test_a_users_files_outlast_a_better_model_and_a_newer_checkpoint(model, tokenizer, tmp_path):
    out = tmp_path / "run"
    scores = iter(range(9))

    def score(*_):
        step = next(scores)
        if step == 2:
            for name in ("best/a/notes.txt", "best/README.md", "checkpoints/step-000001/notes.txt"):
                write(out / name)
        return step

    settings = {"best_metric": "own/score", "eval_every": 1, "save_every": 1, "keep_checkpoints": 1, "max_steps": 4}
    sy.train(model, tokenizer, ROWS, evals={"own": score}, out=out, **settings)
    kept = ("best/a/notes.txt", "best/README.md.kept", "checkpoints/step-000001/notes.txt")
    assert [(out / name).read_text() for name in kept] == ["mine"] * 3
    assert sorted(path.name for path in out.glob("checkpoints/*")) == ["step-000001", "step-000004"]


def test_a_link_at_a_temporary_name_is_never_followed(train, tmp_path):
    target = write(tmp_path / "precious" / "file")
    out = tmp_path / "run"
    out.mkdir()
    for name in ("report.html.being-written", "config.yaml.being-written", "val.jsonl.so-far"):
        (out / name).symlink_to(target)
    for name in ("model.being-written", "model.being-removed"):
        (out / name).symlink_to(target.parent)
    assert train("--metrics", "rouge", "--max-new-tokens", 1)[0] == 0
    assert target.read_text() == "mine"
    assert list(target.parent.iterdir()) == [target]


def test_report_replaces_only_a_report(train, command, tmp_path):
    train()
    assert command("report", tmp_path / "run")[0] == 0
    page = write(tmp_path / "index.html")
    assert command("report", tmp_path / "run", "--out", page)[0] == 2
    assert page.read_text() == "mine"


def test_the_chat_template_is_read_once(model, tokenizer, tmp_path):
    def run(path, **settings):
        evals = {"edit": lambda *_: path.unlink(missing_ok=True) or 0}
        sy.train(model, tokenizer, ROWS, evals=evals, chat_template=path, out=tmp_path / "run", **settings)
        return AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template

    template = f"A{CHATML}"
    assert run(write(tmp_path / "a.jinja", template)) == template
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["chat_template"] == template


@pytest.mark.parametrize("size", [0, 10, -30])
@pytest.mark.partly_slow(quick=1)
def test_metrics_that_are_cut_short(size, train, tmp_path):
    train()
    path = tmp_path / "run/metrics.jsonl"
    path.write_bytes(path.read_bytes()[:size])
    status, _, error = train("--resume")
    assert status == 2
    assert "metrics.jsonl lacks the line of the last step" in error


@pytest.mark.parametrize("name", ["config.yaml", "overview.json", "metrics.jsonl", "evals/val/step-000002.jsonl"])
@pytest.mark.partly_slow(quick=1)
def test_wrongly_typed_run_files_end_in_a_result_or_a_message(name, train, command, tmp_path, monkeypatch):
    monkeypatch.setattr("steelyard.report.plots._picture", lambda *_: "")
    train()
    shutil.rmtree(tmp_path / "run/model")
    whole = shutil.copytree(tmp_path / "run", tmp_path / "whole")
    path = tmp_path / "run" / name
    *others, last = [path.read_text()] if name == "config.yaml" else path.read_text().splitlines()
    values = yaml.safe_load(last) if name == "config.yaml" else json.loads(last)
    statuses = set()
    for key in values.keys() & {"versions", "evals", "samples", "notices", "data", "loss", "elapsed", "val/loss"}:
        for wrong in ("text", [[1]]):
            shutil.rmtree(tmp_path / "run")
            shutil.copytree(whole, tmp_path / "run")
            path.write_text("\n".join([*others, json.dumps(values | {key: wrong})]) + "\n")
            statuses |= {command("report", tmp_path / "run")[0], train("--resume")[0]}
    assert statuses in ({0}, {2}, {0, 2})


def test_export_into_the_working_folder(train, command, tmp_path, monkeypatch):
    train("--lora", 2)
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    status, _, error = command("export", "--model", tmp_path / "run", "--out", ".")
    assert status == 2
    assert "Name a new folder" in error
    assert Path.cwd().exists()
