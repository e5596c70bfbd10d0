"""Checkpoints and resuming, with real processes, signals and limits."""

import copy
import json
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import trials
from paths import STORED
from processes import Child, steelyard
from tiny import tiny_model
from trials import ROWS, lines_of, wait_for, weights_of

import steelyard as sy
from steelyard import fileio

posix = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's signals and limits")


@pytest.fixture
def train(jsonl, tokenizer, tmp_path):
    """The arguments of a run with dropout, into a folder."""
    tiny_model("gpt2", torch.float32).save_pretrained(tmp_path / "gpt2")
    tokenizer.save_pretrained(tmp_path / "gpt2")
    data = jsonl(ROWS)
    given = ["--model", tmp_path / "gpt2", "--data", data, "--eval", f"val={data}", "--eval-every", 3]
    return lambda out, *more: [
        *("train", *given, "--batch-size", 4, "--lr", 0.003, "--max-steps", 8, "--save-every", 2, "--no-progress"),
        *("--precision", "fp32", "--out", tmp_path / out, *more),
    ]


def assert_same_run(one, other):
    assert lines_of(one) == lines_of(other)
    torch.testing.assert_close(weights_of(one / "model"), weights_of(other / "model"), rtol=0, atol=0)
    files = [{path.relative_to(out): path.read_bytes() for path in out.glob("evals/*/*")} for out in (one, other)]
    assert files[0] == files[1]


def cut_short(out, step):
    """As if the run had died soon after this step's checkpoint."""
    for folder in [out / "model", *(path for path in out.glob("checkpoints/*") if int(path.name[5:]) > step)]:
        shutil.rmtree(folder)


@posix
@pytest.mark.parametrize("kills", [6, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_killed_at_random_moments_it_ends_as_an_unbroken_run(kills, train, tmp_path):
    flags = ["--max-steps", 10 * kills, "--keep-best", "--resume"]
    out = tmp_path / "broken"
    rng = random.Random(0)
    whole = Child(steelyard, *train("whole", *flags))
    log = out / "metrics.jsonl"
    for kill in range(kills):
        if kill % 3 == 1:
            child = Child(trials.killed_while_saving, rng.randint(1, 2), *train("broken", *flags))
        else:
            goal = (log.read_bytes().count(b"\n") if log.exists() else 0) + rng.randint(1, 5)
            child = Child(steelyard, *train("broken", *flags))
            wait_for(lambda goal=goal: log.exists() and log.read_bytes().count(b"\n") >= goal)
            time.sleep(rng.random() * 0.03)
            child.process.kill()
        assert child.wait() == -signal.SIGKILL, child.output
    assert Child(steelyard, *train("broken", *flags)).wait() == whole.wait() == 0
    assert_same_run(out, tmp_path / "whole")
    torch.testing.assert_close(weights_of(out / "best"), weights_of(tmp_path / "whole" / "best"), rtol=0, atol=0)
    assert [line["step"] for line in lines_of(out)] == list(range(10 * kills + 1))


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--lora", 2, "--lora-dropout", 0.1, "--add-tokens", "the cat"],
        ["--optimizer", "adamw_8bit"],
        ["--optimizer", "muon", "--schedule", "wsd"],
        ["--precision", "fp16"],
        ["--precision", "bf16"],
    ],
)
@pytest.mark.partly_slow(quick=1)
def test_a_moved_folder_resumes_from_its_own_config(flags, train, command, tmp_path):
    assert command(*train("whole", *flags, "--keep-checkpoints", 9))[0] == 0
    moved = shutil.copytree(tmp_path / "whole", tmp_path / "moved")
    cut_short(moved, 4)
    status, _, error = command("train", moved / "config.yaml", "--resume")
    assert status == 0
    assert "Resuming after step 4" in error
    assert_same_run(moved, tmp_path / "whole")
    elapsed = [json.loads(line).get("elapsed", 0) for line in (moved / "metrics.jsonl").read_text().splitlines()]
    assert elapsed == sorted(elapsed)


@pytest.mark.parametrize("damage", ["truncated", "a changed byte", "no state"])
@pytest.mark.partly_slow(quick=1)
def test_a_damaged_checkpoint_is_passed_over(damage, train, command, tmp_path):
    command(*train("whole"))
    out = shutil.copytree(tmp_path / "whole", tmp_path / "damaged")
    cut_short(out, 8)
    path = next(out.glob("checkpoints/step-000008/*.safetensors"))
    content = path.read_bytes()
    path.write_bytes(content[:-9] + {"truncated": b"", "a changed byte": b"12345678!"}.get(damage, content[-9:]))
    if damage == "no state":
        (path.parent / "state.json").write_text("{")
    assert "step-000008 is damaged" in command(*train("damaged", "--resume"))[2]
    assert_same_run(out, tmp_path / "whole")


def test_changed_data_settings_or_model_are_named_and_nothing_is_lost(train, command, jsonl, tmp_path):
    command(*train("run", "--lora", 2))
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*") if path.is_file()}
    assert "lr was 0.003 and is 0.01" in command(*train("run", "--lora", 2, "--resume", "--lr", 0.01))[2]
    jsonl([*ROWS[:-1], {**ROWS[-1], "weight": 2}])
    tiny_model("gpt2", torch.float32, initializer_range=0.1).save_pretrained(tmp_path / "gpt2")
    status, _, error = command(*train("run", "--lora", 2, "--resume"))
    assert status == 2
    assert "the training set train has changed; the evaluation set val has changed; the model has changed" in error
    assert before == {path: path.read_bytes() for path in before}


def test_the_last_checkpoints_and_the_best_are_kept(model, tokenizer, tmp_path):
    scores = iter([1, 2, 9, 3, 4, 5, 6])
    settings = {"best_metric": "own/score", "eval_every": 1, "save_every": 1, "max_steps": 6, "out": tmp_path / "a"}
    sy.train(model, tokenizer, ROWS, evals={"own": lambda *_: next(scores)}, **settings)
    assert sorted(path.name for path in tmp_path.glob("a/checkpoints/*")) == [f"step-00000{n}" for n in (2, 5, 6)]
    assert {path.suffix for path in tmp_path.glob("a/checkpoints/*/*")} == {".json", ".safetensors"}


def test_checkpoints_by_time_and_a_finished_run(model, tokenizer, tmp_path):
    sy.train(model, tokenizer, ROWS, max_steps=2, save_every="0s", out=tmp_path / "a")
    assert len(list(tmp_path.glob("a/checkpoints/*"))) == 2
    again = sy.train(tiny_model(dtype=torch.float32), tokenizer, ROWS, max_steps=2, resume=True, out=tmp_path / "a")
    torch.testing.assert_close(again.model.state_dict(), model.state_dict(), rtol=0, atol=0)


@posix
@pytest.mark.parametrize(
    ("number", "in_evaluation"), [(signal.SIGTERM, False), (signal.SIGINT, False), (signal.SIGTERM, True)]
)
@pytest.mark.partly_slow(quick=1)
def test_a_signal_saves_and_exits_cleanly(number, in_evaluation, tmp_path):
    whole = Child(trials.signalled, 0, False, tmp_path / "whole")
    child = Child(trials.signalled, number, in_evaluation, tmp_path / "a")
    assert child.wait() == 128 + number
    assert "Stopped and saved after step 3" in child.output
    assert "Traceback" not in child.output
    assert Child(trials.signalled, 0, False, tmp_path / "a").wait() == whole.wait() == 0
    assert_same_run(tmp_path / "a", tmp_path / "whole")


@posix
def test_a_full_disk_is_a_clear_error_and_leaves_the_last_checkpoint_whole(train, tmp_path):
    assert Child(steelyard, *train("whole", "--keep-checkpoints", 9)).wait() == 0
    out = shutil.copytree(tmp_path / "whole", tmp_path / "full")
    cut_short(out, 4)
    child = Child(trials.with_file_limit, 100_000, *train("full", "--resume"))
    assert child.wait() == 2
    assert "error: out: cannot write to" in child.output
    assert sorted(os.listdir(out / "checkpoints")) == ["step-000002", "step-000004"]  # noqa: PTH208
    assert Child(steelyard, *train("full", "--resume")).wait() == 0
    assert_same_run(out, tmp_path / "whole")


@posix
@pytest.mark.parametrize("row", [{"prompt": "one " * 50}, {"query": "one " * 50, "choices": ["two", "three"]}])
def test_predictions_on_a_full_disk_name_their_file_and_leave_nothing(row, model_folder, jsonl, tmp_path):
    out = tmp_path / "predictions" / "out.jsonl"
    flags = ["--model", model_folder, "--data", jsonl([row] * 12), "--max-new-tokens", 2, "--no-progress"]
    child = Child(trials.with_file_limit, 1024, "predict", *flags, "--out", out)
    assert child.wait() == 2
    assert f"cannot write to {out}" in child.output
    assert list(out.parent.iterdir()) == []


@posix
def test_an_export_to_a_full_disk_says_so_once_and_leaves_nothing(model_folder, tmp_path):
    sy.train(model_folder, None, ROWS, max_steps=1, out=tmp_path / "run", progress=False)
    out = tmp_path / "exports" / "model"
    child = Child(trials.with_file_limit, 20_000, "export", tmp_path / "run", "--out", out)
    assert child.wait() == 2
    assert child.output.count("cannot write to") == 1
    assert list(out.parent.iterdir()) == []


def test_two_runs_cannot_write_to_one_folder(train, command, tmp_path):
    first = Child(steelyard, *train("run", "--max-steps", 10**6))
    wait_for((tmp_path / "run" / "metrics.jsonl").exists)
    results = [command(*train("run", flag)) for flag in ("--overwrite", "--resume")]
    first.process.kill()
    first.wait()
    assert [(status, "another run is writing" in error) for status, _, error in results] == [(2, True)] * 2
    assert command(*train("run", "--overwrite"))[0] == 0


def test_it_keeps_to_windows_rules_for_renames(train, command, tmp_path, monkeypatch):
    replace = Path.replace
    held = set()

    def strict(path, target):
        if Path(target).is_dir():
            raise FileExistsError(target)
        if path.is_dir() and path not in held:  # a virus scanner has it open, once
            held.add(path)
            raise PermissionError(path)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", strict)
    monkeypatch.setattr(fileio, "_RENAME_WAITS", (0,))
    assert command(*train("ü 模型", "--keep-best"))[0] == command(*train("ü 模型", "--keep-best", "--resume"))[0] == 0
    assert sorted(path.name for path in (tmp_path / "ü 模型").glob("[!.]*") if path.is_dir()) == [
        "best",
        "checkpoints",
        "evals",
        "model",
    ]


@posix
@pytest.mark.parametrize("work", ["train", "score", "generate"])
@pytest.mark.partly_slow(quick=1)
def test_under_a_cap_on_memory_it_halves_its_batches_and_gives_the_same_result(work):
    free = Child(trials.under_memory_cap, 0, work)
    capped = Child(trials.under_memory_cap, 150_000_000, work)
    if work == "generate":
        assert capped.result == free.result
    else:
        torch.testing.assert_close(capped.result, free.result, rtol=1e-4, atol=0)
    assert "out of memory" in capped.output or "Memory ran out" in capped.output


def test_a_row_that_cannot_fit_is_named(model, tokenizer):
    fails_on_long_rows(model, False)
    rows = [*ROWS[:3], {"text": "one two " * 30}]
    with pytest.raises(sy.SteelyardError, match=r"Step 1: row 3 does not fit in memory by itself\. Lower max_length"):
        sy.train(model, tokenizer, rows)
    with pytest.raises(sy.SteelyardError, match="row 3 does not fit in memory by itself"):
        sy.evaluate(model, tokenizer, {"a": rows})


def fails_on_long_rows(model, unless_checkpointed):
    def limited(_, args):
        if args[0].numel() > 40 and not (unless_checkpointed and model.is_gradient_checkpointing):
            raise torch.OutOfMemoryError

    model.model.embed_tokens.register_forward_pre_hook(limited)
    return model


@pytest.mark.parametrize("checkpointing_helps", [True, False])
def test_a_long_row_gets_checkpointing_or_else_the_run_is_saved(checkpointing_helps, model, tokenizer, tmp_path):
    rows = [*ROWS[:4], {"text": "one two " * 30}, ROWS[4]]
    settings = {"batch_size": 2, "shuffle": False, "precision": "fp32", "lr": 0.01, "out": tmp_path / "a"}
    expected = sy.train(copy.deepcopy(model), tokenizer, rows, **settings | {"out": None}).history
    limited = fails_on_long_rows(copy.deepcopy(model), checkpointing_helps)
    if checkpointing_helps:
        history = sy.train(limited, tokenizer, rows, **settings).history
    else:
        with pytest.raises(sy.SteelyardError, match=r"Step 3: row 4 .* or set lora or quantize"):
            sy.train(limited, tokenizer, rows, **settings)
        assert (tmp_path / "a/checkpoints/step-000002").is_dir()
        history = sy.train(model, tokenizer, rows, resume=True, **settings).history
    assert [line["grad_norm"] for line in history] == pytest.approx([line["grad_norm"] for line in expected], rel=1e-4)
    assert not limited.is_gradient_checkpointing


def test_no_secret_reaches_the_folder(train, command, tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "WANDB_API_KEY"):
        monkeypatch.setenv(name, "a-made-up-secret")
    assert command(*train("run", "--lora", 2))[0] == 0
    assert not [path for path in (tmp_path / "run").rglob("*") if path.is_file() and b"made-up" in path.read_bytes()]


def test_a_run_of_format_1_still_opens_and_resumes(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format_1", tmp_path / "format_1"))
    expected = lines_of("run")
    weights = weights_of("run/model")
    cut_short(Path("run"), 2)
    status, _, error = command("train", "run/config.yaml", "--resume")
    assert status == 0
    assert "Resuming after step 2" in error
    lines = [{name: value for name, value in line.items() if "/preference_" not in name} for line in lines_of("run")]
    assert lines == [pytest.approx(line, rel=1e-4) for line in expected]  # 0.1 had no metrics of pairs
    torch.testing.assert_close(weights_of("run/model"), weights, rtol=0, atol=1e-4)


@posix
@pytest.mark.slow
def test_resident_memory_is_flat_over_2000_steps():
    memory = Child(trials.resident_memory, 2000).result
    print(memory[4], memory[-1])
    assert memory[-1] < memory[4] * 1.01


def test_resume_never_starts_afresh_over_what_is_not_this_run(model, tokenizer, tmp_path):
    (tmp_path / "mine" / "checkpoints").mkdir(parents=True)
    (tmp_path / "mine" / "config.yaml").write_text("lr: 1")
    with pytest.raises(sy.SteelyardError, match="is not a run's folder"):
        sy.train(model, tokenizer, ROWS, out=tmp_path / "mine", resume=True)
    sy.train(model, tokenizer, ROWS, out=tmp_path / "a", save_model=False)
    assert sy.train(model, tokenizer, ROWS, out=tmp_path / "a", resume=True, save_model=False).model is None
    with pytest.raises(sy.SteelyardError, match="is finished"):
        sy.train(model, tokenizer, ROWS, out=tmp_path / "a", resume=True)
    (tmp_path / "a" / "overview.json").unlink()
    with pytest.raises(sy.SteelyardError, match="epochs was 1"):
        sy.train(model, tokenizer, ROWS, out=tmp_path / "a", resume=True, epochs=2)


def test_changed_answers_order_and_config_are_changes(model, tokenizer, tmp_path):
    def run(model, names, answer):
        quiz = [{"query": "one", "choices": ["two", "three"], "answer": answer}]
        sy.train(model, tokenizer, dict.fromkeys(names, ROWS), evals={"quiz": quiz}, out=tmp_path / "a", resume=True)

    run(model, "ab", 0)
    with pytest.raises(sy.SteelyardError, match=r"hidden_act was 'silu'.*order of the training sets.*quiz has changed"):
        run(tiny_model(dtype=torch.float32, hidden_act="relu"), "ba", 1)


def test_a_failed_evaluation_costs_no_training_and_backups_stay(model, tokenizer, tmp_path):
    settings = {"out": tmp_path / "a", "resume": True, "max_steps": 3, "eval_every": "end"}
    scores = iter([1])
    with pytest.raises(StopIteration):
        sy.train(model, tokenizer, ROWS, evals={"own": lambda *_: next(scores)}, **settings)
    for name in ("model.old", "checkpoints/step-000003.keep"):
        (tmp_path / "a" / name).mkdir()
    result = sy.train(tiny_model(dtype=torch.float32), tokenizer, ROWS, evals={"own": lambda *_: 2}, **settings)
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert [(line["step"], line.get("own/score")) for line in lines_of(tmp_path / "a")] == [
        (0, 1),
        (1, None),
        (2, None),
        (3, 2),
    ]
    assert all((tmp_path / "a" / name).exists() for name in ("model.old", "checkpoints/step-000003.keep"))


def test_best_goes_back_with_a_damaged_checkpoint(model, tokenizer, tmp_path):
    def run(model, *scores):
        own = iter(scores)
        settings = {"eval_every": 1, "save_every": 1, "max_steps": 3, "keep_checkpoints": 3}
        evals = {"own": lambda *_: next(own)}
        out = tmp_path / "a"
        return sy.train(model, tokenizer, ROWS, evals=evals, best_metric="own/score", out=out, resume=True, **settings)

    run(model, 0, 5, 1, 9)
    state = tmp_path / "a/checkpoints/step-000003/state.json"
    state.write_text(state.read_text().replace('"waited": 0', '"waited": 1'))
    assert run(tiny_model(dtype=torch.float32), 2).best_step == 1
    kept = weights_of(tmp_path / "a/checkpoints/step-000001")
    assert all(torch.equal(weight, kept[name]) for name, weight in weights_of(tmp_path / "a" / "best").items())
