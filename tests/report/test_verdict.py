"""What a run tells its user: at its start, while it trains, and at its end."""

import json
import math
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from tiny import tiny_model
from tiny_tokenizers import CHATML, tiny_tokenizer

import steelyard as sy
from steelyard.logging import recording_warnings
from steelyard.progress import note, progress_bar
from steelyard.report import plots
from steelyard.report.verdict import judge
from steelyard.settings.training import TrainSettings
from steelyard.training.output.messages import announce_result
from steelyard.training.step_metrics import DivergenceWarning

ROWS = [{"prompt": f"Capital {n}:", "completion": word} for n, word in enumerate([" one", " two", " cat"] * 4)]
THROWN_OFF = [6.1, 9, 29, 19, 45, 28, 24, 30, 27, 16, 17, 10, 14, 7, 11, 11, 9, 7.6, 8.1, 9.4]


def lines_of(losses, val=None, **others):
    """`val` is a set's loss at step 0 and at the end. `others` have a value for each step."""
    lines = [{"step": step, "loss": loss, "elapsed": 1.0} for step, loss in enumerate(losses, start=1)]
    for name, values in others.items():
        for line, value in zip(lines, values, strict=True):
            line[name] = value
    if val:
        lines[-1]["val/loss"] = val[1]
        lines.insert(0, {"step": 0, "val/loss": val[0]})
    return lines


@pytest.mark.parametrize(
    "lines",
    [
        lines_of([5.8, 40]),
        lines_of([2, 2.1, 15]),
        lines_of([5.8], val=(6, 14)),
        lines_of([5.8, 5.7], val=(6, None)),
        lines_of([5.8, math.nan]),
        lines_of([5.8, 30, 73, 60, 41, 35, 30, 22, 19, 20, 17, 18, 15, 16, 13, 15, 14, 15, 13, 14.4]),
        lines_of(THROWN_OFF),
        lines_of(np.linspace(2, 5, 500).tolist()),
        lines_of([2.0] * 100 + [1.0] * 880 + [7.0] * 20),
        lines_of([2.0] * 100 + [30.0]),
        lines_of([0.69, 9, 14, 12], chosen_reward=[0] * 4),
        lines_of([0.69, 3, 0, 2], chosen_reward=[0] * 4, positive_loss=[3, 20, 40, 50]),
        lines_of([3, 0.01, 9, 0.01], positive_loss=[3, 9, 20, 25]),
    ],
)
def test_a_loss_far_above_its_start_has_diverged(lines):
    verdict = judge(lines)
    assert verdict.divergence
    assert [problem.partition(":")[0] for problem in verdict.problems()] == ["The loss diverged"]


@pytest.mark.parametrize(
    "lines",
    [
        [],
        lines_of([0.3, 3.1]),
        lines_of([0.1, 9, 8, 9], val=(4, 3.9)),  # an easy first batch
        lines_of([3, 2, 40, 9, 3, 2, 2, 1.5, 1, 1, 1, 1]),  # a spike that passes
        lines_of([-9, -4, 6, 7, 5, 8]),
        lines_of([-1, -20, -80, -90], val=(2, 90)),  # unlearning
        lines_of([0.69, 0.5, 0.2, 0.05], val=(2, 6), chosen_reward=[0] * 4, positive_loss=[2, 4, 9, 12]),
        lines_of([0.5, 0.6, 0.9, 1.0], chosen_reward=[0] * 4),
        lines_of([0.003, 0.002, 5.5, 5.4], positive_loss=[5.8, 5.7, 5.5, 5.4]),  # first mostly negative tokens
        [{"step": n, "val/loss": 0.1 + n, "val/positive_loss": 3.0, "val/negative_loss": n} for n in (0, 20)],
    ],
)
def test_other_runs_have_not_diverged(lines):
    verdict = judge(lines)
    assert (verdict.divergence, verdict.worsened) == (None, [])


@pytest.mark.parametrize("metric", ["loss", "positive_loss"])
def test_the_noise_of_single_rows_raises_no_alarm(metric, warned):
    rng = np.random.RandomState(0)
    for _ in range(10):
        losses = rng.exponential(1.5, 200).tolist()
        lines = lines_of(losses, **{metric: losses})
        watch = DivergenceWarning(TrainSettings())
        for line in lines:
            watch.update(line)
        assert not judge(lines).divergence
    assert warned == []


def test_a_long_run_is_warned_early_and_alike_when_resumed():
    losses = [2.0] * 100 + [9.0] * 50
    said = []
    for lines in (lines_of(losses), lines_of(losses, val=(2, 1))):
        watch = DivergenceWarning(TrainSettings())
        record = []
        with recording_warnings(record):
            for line in lines:
                watch.update(line)
        said.append(record)
    assert said[0] == said[1]
    assert ["loss went from 2.00 to 9.00" in message for message in said[0]] == [True]


def test_overfitting_is_no_divergence_and_a_short_run_that_learnt_is_not_too_short():
    (problem,) = judge(lines_of(np.linspace(3, 0.1, 30).tolist(), val=(3, 7))).problems()
    assert problem.startswith("val/loss went from 3.00 to 7.00 while the training loss fell")
    assert judge(lines_of([6, 5, 6, 5], val=(6.005, 5.976))).too_few_steps
    assert not judge(lines_of([6, 5, 4, 3], val=(6, 3))).too_few_steps
    assert not judge(lines_of([6] * 10)).too_few_steps


def test_a_short_run_is_quiet_but_for_its_warning(command, model_folder, jsonl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ["--data", jsonl(ROWS), "--eval", "v=" + jsonl([{"text": "one two"}], "v.jsonl"), "--batch-size", 3]
    status, out, err = command("train", "--model", model_folder, *data, "--precision", "fp32", "--out", "it's a run")
    first, *_, last = map(json.loads, Path("it's a run/metrics.jsonl").read_text().splitlines())
    said = [line for line in err.split("\n") if line and "Loading weights" not in line and "Writing model" not in line]
    assert status == 0
    assert [line.split()[0] for line in said[:3]] == ["Data:", "Training", "4"]
    assert said[2] == "4 steps with batch_size 3 and lr 2e-05, on the CPU in fp32."
    assert "only 4 steps, which may be too few to learn much. Raise epochs, or lower batch_size." in said[3]
    assert said[4] == f"step 0: v/loss {first['v/loss']:.2f}"
    assert len(said) == 6
    assert ["v/loss", f"{first['v/loss']:.4f}", f"{last['v/loss']:.4f}"] in map(str.split, out.splitlines())
    assert ("too few to learn much" in out, "perplexity" in out) == (True, False)
    assert "too few to learn much. Raise epochs or" in Path("it's a run/report.html").read_text(encoding="utf-8")

    program, *arguments = shlex.split(out.splitlines()[-1])
    status, out, err = command(*arguments)
    assert (program, status, "Trained 40 steps" in out, "too few" in out + err) == ("steelyard", 0, True, False)


@pytest.fixture(scope="module")
def diverged(tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "a"
    settings = {"lr": 1, "batch_size": 3, "max_steps": 5, "precision": "fp32", "progress": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plots, "_picture", lambda *_: "")
        return sy.train(tiny_model(dtype=torch.float32), tiny_tokenizer("bos", CHATML), ROWS, out=out, **settings)


def test_divergence_is_told_in_the_summary_the_log_and_the_report(diverged, warned, capsys):
    assert diverged.metrics["loss"] > 1.5 * diverged.history[0]["loss"]
    assert "Warning: The loss diverged" in str(diverged)
    assert '<p class="problem">The loss diverged' in (diverged.out / "report.html").read_text(encoding="utf-8")
    assert "steelyard " not in str(diverged)  # its data is in no file, and its model is of no use
    announce_result(diverged, TrainSettings(progress=False))
    assert (warned[0].startswith("The loss diverged"), capsys.readouterr().err) == (True, "")
    assert announce_result(diverged, TrainSettings()) is diverged
    err = capsys.readouterr().err
    assert ("Trained 5 steps" in err, "diverged" in err) == (True, False)


def test_a_notebook_shows_the_summary_once(diverged, monkeypatch):
    ipython = pytest.importorskip("IPython")
    shown = []
    shell = SimpleNamespace(execution_count=1)
    monkeypatch.setattr(ipython, "get_ipython", lambda: shell)
    monkeypatch.setattr("IPython.display.display", lambda bundle, raw: shown.append(bundle["text/html"]))
    announce_result(diverged, TrainSettings())._ipython_display_()
    assert len(shown) == 1
    announce_result(diverged, TrainSettings())
    shell.execution_count = 2
    diverged._ipython_display_()
    assert (len(shown), shown[-1]) == (3, diverged._repr_html_())


def made_up_result(out, lines, entries, **config):
    for name in entries:
        (out / name).mkdir(parents=True)
    recorded = {"model": "gpt2", "data": "a.jsonl", "lr": 0.1, "epochs": 1.0}
    (out / "config.yaml").write_text(yaml.safe_dump(recorded | config))
    return sy.TrainResult(None, lines, lines[-1], None, out)


@pytest.mark.parametrize(
    ("lines", "entries", "config", "expected"),
    [
        (lines_of([6, 3]), ["model"], {}, ["predict RUN --data FILE", "export RUN --out DIR"]),
        (lines_of([6, 3]), ["model"], {"chat": True}, ["chat RUN", "export RUN --out DIR"]),
        (lines_of([6, 3]), [], {}, []),
        (lines_of([6, 6]), ["checkpoints/step-000002"], {}, ["train RUN/config.yaml --resume --epochs 20 --out RUN"]),
        (lines_of([6, 6]), [], {"max_steps": 2}, ["train RUN/config.yaml --max-steps 40 --out DIR"]),
        (lines_of([6, 6]), [], {"evals": {"val": {"data": None}}}, []),
        (lines_of([6, 60]), ["model"], {}, ["train RUN/config.yaml --lr 0.01 --out DIR"]),
        (lines_of([6], val=(6, 60)), [], {}, ["sweep RUN/config.yaml --try lr=0.0001,0.001,0.01 --out DIR"]),
    ],
)
def test_the_next_command_fits_the_run_and_only_files_that_exist_are_named(lines, entries, config, expected, tmp_path):
    text = str(made_up_result(tmp_path, lines, entries, **config)).replace(str(tmp_path), "RUN")
    assert [line.removeprefix("  steelyard ") for line in text.splitlines() if "  steelyard " in line] == expected
    assert ("RUN/model" in text, "report.html" in text) == ("model" in entries, False)


def test_the_summary_says_which_model_is_which(tmp_path):
    result = replace(made_up_result(tmp_path, lines_of([6, 3, 2], val=(6, 4)), ["model"]), best_step=2)
    assert "result.model is the last step's. To keep the best, set keep_best." in str(result)
    (tmp_path / "best").mkdir()
    assert "result.model is the last step's. For the best, use result.best_model." in str(result)
    assert f"steelyard export {shlex.quote(str(tmp_path))} --best" in str(result)
    assert "--best" not in str(replace(result, best_step=3))


def test_a_message_adds_no_progress_line_to_a_log_and_comes_from_one_rank(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    with progress_bar(2, "a", "step", shown=True, leave=False) as bar:
        bar.update()
        note("Resuming.")
    monkeypatch.setenv("RANK", "1")
    note("Resuming.")
    assert capsys.readouterr().err == "Resuming.\n"


@pytest.mark.parametrize(("accuracy", "is_named"), [(0.5, True), (0.9, False)])
def test_a_score_that_ends_far_below_its_start_is_named(accuracy, is_named):
    lines = [{"step": 0, "val/acc": 1.0}, *lines_of(np.linspace(5, 1, 12).tolist())]
    lines[-1]["val/acc"] = accuracy
    assert any("val/acc went from 1.00" in problem for problem in judge(lines).problems()) == is_named
