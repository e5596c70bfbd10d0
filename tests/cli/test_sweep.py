"""`steelyard sweep`."""

import pytest
import torch
from trials import ROWS, lines_of, weights_of

from steelyard.data.tokens.tokenize import ExampleTokenizer

GOOD_ROWS = [row for row in ROWS if not row["negative"]]


@pytest.fixture
def given(model_folder, jsonl):
    data = jsonl(GOOD_ROWS)
    return ["--model", model_folder, "--data", data, "--eval", f"val={data}", "--max-steps", 3, "--precision", "fp32"]


@pytest.fixture
def tokenised(monkeypatch):
    texts = []
    call = ExampleTokenizer.__call__
    monkeypatch.setattr(ExampleTokenizer, "__call__", lambda self, new: texts.extend(new) or call(self, new))
    return texts


def test_each_trial_is_the_run_that_train_makes_and_the_data_is_tokenised_once(given, command, tokenised, tmp_path):
    assert command("train", *given, "--lr", 0.01, "--lora", 2, "--out", tmp_path / "alone")[0] == 0
    once = len(tokenised)
    out = tmp_path / "sweep"
    status, output, _ = command("sweep", *given, "--try", "lr=1e-4,1e-2", "--try", "lora=2,none", "--out", out)
    assert (status, len(tokenised)) == (0, 2 * once)
    trial = out / "lora-2_lr-0.01"
    assert lines_of(trial) == lines_of(tmp_path / "alone")
    torch.testing.assert_close(weights_of(trial / "model"), weights_of(tmp_path / "alone/model"), rtol=0, atol=0)
    losses = {path: lines_of(path)[-1]["val/loss"] for path in out.iterdir() if path.is_dir()}
    assert len(losses) == 4
    assert f"The best trial is {min(losses, key=losses.get)}," in output
    assert all(path.name in (out / "report.html").read_text() for path in losses)


def test_a_setting_that_changes_the_tokens_is_applied_to_each_trial(given, command, tmp_path):
    (tmp_path / "sweep.yaml").write_text("try: {prompt_weight: [0, 1]}")
    assert command("sweep", tmp_path / "sweep.yaml", *given, "--out", tmp_path / "sweep")[0] == 0
    assert command("train", *given, "--prompt-weight", 1, "--out", tmp_path / "alone")[0] == 0
    assert lines_of(tmp_path / "sweep/prompt_weight-1") == lines_of(tmp_path / "alone")


def test_it_survives_trials_that_diverge_and_is_resumed(given, command, tmp_path):
    sweep = ["sweep", *given, "--out", tmp_path / "sweep", "--weight-decay", "1e-9"]
    status, output, _ = command(*sweep, "--try", "lr=10,0.001")
    assert (status, "diverged" in output, "lr-0.001, with" in output) == (0, True, True)
    log = tmp_path / "sweep/lr-0.001/metrics.jsonl"
    before = log.stat().st_mtime_ns
    assert "already holds a run" in command(*sweep, "--try", "lr=1e-3")[2]
    assert "batch_size was 16" in command(*sweep, "--try", "lr=1e-3", "--resume", "--batch-size", 2)[2]
    status, output, _ = command(*sweep, "--try", "lr=10,1e-3,1e-2", "--resume")
    assert (status, "lr-0.01, with" in output, log.stat().st_mtime_ns) == (0, True, before)

    status, output, _ = command("sweep", *given, "--try", "weight_decay=1e30,0", "--out", tmp_path / "other")
    assert (status, "failed" in output, "weight_decay-0, with" in output) == (0, True, True)


@pytest.mark.parametrize(
    ("tries", "message"),
    [
        (["lr=1e-3,fast"], "The trial with lr=fast: lr is 'fast'"),
        (["learning_rate=1,2"], "Use --lr"),
        (["lr=1e-3,0.001"], "is given twice"),
        (["out=a,b"], "cannot differ"),
        (["lr"], "as in lr=1e-4,3e-4"),
        (["lr=" + ",".join("123456789"), "seed=" + ",".join("123456789")], "81 trials, and the limit is 64"),
    ],
)
def test_a_bad_trial_is_refused_before_any_is_trained(tries, message, given, command, tmp_path):
    status, _, error = command("sweep", *given, *(f"--try={each}" for each in tries), "--out", tmp_path / "sweep")
    assert (status, message in error, (tmp_path / "sweep").exists()) == (2, True, False)
