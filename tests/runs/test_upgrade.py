"""Runs of earlier releases resume, also where their data is now read otherwise.

Each edit to the data of format 1 is one that 0.1 ignored, so its checkpoints are still those that 0.1 would write.
"""

import json
import shutil
from pathlib import Path

import pytest
from paths import STORED
from trials import lines_of

import steelyard as sy
from steelyard.runs import migrations
from steelyard.settings.training import TrainSettings
from steelyard.training.early_stopping import EarlyStopping


@pytest.fixture
def resume(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format_1", tmp_path / "format_1"))

    def run(after_step, *flags, **first_row):
        for name in ("model", *(f"checkpoints/step-{step:06d}" for step in range(after_step + 1, 5))):
            shutil.rmtree(Path("run", name), ignore_errors=True)
        first, *rest = Path("data.jsonl").read_text().splitlines()
        Path("data.jsonl").write_text("\n".join([json.dumps(json.loads(first) | first_row), *rest]))
        status, _, error = command("train", "run/config.yaml", "--resume", *flags)
        return status, error

    return run


def test_other_weights_are_named_and_later_changes_are_refused_again(resume):
    status, error = resume(2, "--save-every", 1, negative_mask=1)
    assert status == 0
    assert "other tokens or weights of the training set train and the evaluation set" in error
    assert [line["step"] for line in lines_of("run")] == [0, 1, 2, 3, 4]
    status, error = resume(3)
    assert status == 0
    assert "other tokens" not in error
    status, error = resume(3, weight=5)
    assert status == 2
    assert "the training set train has changed" in error


def test_another_number_of_rows_is_refused(resume):
    with Path("data.jsonl").open("a") as file:
        file.write('{"text": "one more"}')
    status, error = resume(2)
    assert status == 2
    assert "the training set train has changed" in error


def test_data_that_is_now_refused_goes_on_with_a_warning(resume, command):
    status, error = resume(2, images=["a.jpg"])
    assert status == 0
    assert "a new one would be refused" in error
    assert command("train", "run/config.yaml", "--out", "new")[0] == 2


def test_a_stored_run_can_be_replaced_but_not_a_users_file_in_it(resume, command):
    Path("run/model/model.gguf").write_text("mine")
    assert command("train", "run/config.yaml", "--out", "run", "--overwrite")[0] == 2
    Path("run/model/model.gguf").unlink()
    assert command("train", "run/config.yaml", "--out", "run", "--overwrite")[0] == 0


def test_an_edited_model_card_of_a_stored_run_is_kept(resume, command):
    with Path("run/model/README.md").open("a") as card:
        card.write("\nMy notes.\n")
    status, _, error = command("train", "run/config.yaml", "--out", "run", "--overwrite")
    assert status == 2
    assert "README.md" in error


def test_a_best_error_rate_changes_direction(caplog):
    stopping = EarlyStopping(TrainSettings(), has_eval_sets=True)
    watch = {"metric": "val/wer", "best_step": 3, "best_badness": -0.9, "waited": 2}
    migrated = migrations.migrated_early_stopping(
        {"watch": watch, "settings": {"best_is": "auto"}}, stopping.lower_is_better
    )
    assert migrated == watch | {"best_badness": 0.9, "waited": 0}
    assert "From here on it is the lowest" in caplog.text


@pytest.mark.parametrize("in_python", [False, True])
@pytest.mark.parametrize("run", ["qwen3_5-lora", "qwen3_5-full", "qwen3_moe-lora"])
@pytest.mark.partly_slow(quick=2)
def test_a_run_on_a_text_only_class_or_with_pefts_choice_of_layers(run, in_python, command, tmp_path, monkeypatch):
    """0.1 wrote these folders, whose last line of metrics is what it got after the stored checkpoint."""
    monkeypatch.chdir(shutil.copytree(STORED / "format_1_families", tmp_path / "stored"))
    base, kind = run.split("-")
    expected = lines_of(run)
    for _ in range(2):  # the second time from a checkpoint of today's
        if in_python:
            model, tokenizer = sy.load(base, lora=1 if kind == "lora" else None, precision="fp32")
            settings = {"max_steps": 3, "batch_size": 2, "lr": 0.01, "precision": "fp32", "save_every": 1}
            assert sy.train(model, tokenizer, "data.jsonl", out=run, resume=True, **settings).model is model
        else:
            assert command("train", f"{run}/config.yaml", "--resume")[0] == 0
        assert lines_of(run) == [pytest.approx(line, rel=1e-4) for line in expected]
        assert command("export", run, "--out", "merged")[0] == 0
        assert Path("merged/preprocessor_config.json").exists() == (base == "qwen3_5")
        for folder in ("merged", f"{run}/model", f"{run}/checkpoints/step-000003"):
            shutil.rmtree(folder)


@pytest.fixture
def format_2(tmp_path, monkeypatch):
    """0.2 stopped each run after step 2. `NAME_continued.jsonl` has the metrics that it got by resuming."""
    monkeypatch.chdir(shutil.copytree(STORED / "format_2", tmp_path / "format_2"))


@pytest.mark.parametrize("run", ["weighted", "dpo", "chat", "stream"])
def test_a_run_of_format_2_goes_on_as_its_release_would(run, format_2, command):
    Path("expected").mkdir()
    shutil.copy(f"{run}_continued.jsonl", "expected/metrics.jsonl")
    status, _, error = command("train", f"{run}/config.yaml", "--resume")
    assert status == 0
    assert "other tokens" not in error
    assert "has changed" not in error
    # That release did not give the loss of each part.
    lines = [{name: value for name, value in line.items() if "/part=" not in name} for line in lines_of(run)]
    assert lines == [pytest.approx(line, rel=1e-4, abs=1e-6) for line in lines_of("expected")]


@pytest.mark.parametrize("run", ["kto", "dpo_on_chats"])
def test_a_run_of_format_2_goes_on_where_its_objective_was_corrected(run, format_2, command):
    before = lines_of(run)
    status, _, error = command("train", f"{run}/config.yaml", "--resume")
    assert status == 0
    assert ("other tokens or weights" in error) == (run == "dpo_on_chats")
    assert lines_of(run)[: len(before)] == before
    assert lines_of(run)[-1]["step"] == 5


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.partly_slow(quick=1)
def test_the_same_rows_may_be_tokenised_differently_by_another_release_alone(
    stream, model_folder, jsonl, tmp_path, monkeypatch, warned
):
    rows = [{"prompt": f"{number} one", "completion": " two"} for number in range(8)]
    settings = {"max_steps": 4, "batch_size": 2, "stream": stream, "progress": False, "out": tmp_path / "run"}
    sy.train(model_folder, None, jsonl(rows), save_every=2, **settings)
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "step-000004")
    model, tokenizer = sy.load(model_folder)
    tokenizer.eos_token = "<|im_end|>"
    with pytest.raises(sy.SteelyardError, match="has changed"):
        sy.train(model, tokenizer, jsonl(rows), resume=True, **settings)

    monkeypatch.setattr(migrations, "__version__", "9.0")
    with pytest.raises(sy.SteelyardError, match="has changed"):
        sy.train(model, tokenizer, jsonl(rows[::-1]), resume=True, **settings)
    assert sy.train(model, tokenizer, jsonl(rows), resume=True, **settings).metrics["step"] == 4
    assert any("other tokens or weights" in message for message in warned)
