"""A run's folder stands for its model, its settings and its sets."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from tiny_tokenizers import CHATML, tiny_tokenizer

import steelyard as sy

ROWS = [{"q": "the cat" + " is" * n, "a": "good" + " one" * (n % 3)} for n in range(12)]
TEMPLATES = {"prompt": "{q}", "completion": "{a}", "chat": True}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def lines_of(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture(scope="module")
def trained(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = write(folder / "data.jsonl", ROWS)
    val = write(folder / "val.jsonl", ROWS[:2])
    settings = {"holdout": 0.25, "lr": 5e-2, "epochs": 2, "keep_best": True, "precision": "fp32", "max_rows": 12}
    evals = {"val": val, "in_memory": ROWS[:1]}
    return sy.train(*sy.load(model_folder), data, evals=evals, out=folder / "run", **settings, **TEMPLATES)


@pytest.fixture
def run(trained, tmp_path):
    """A copy of the run, and a function that edits its config."""
    folder = shutil.copytree(trained.out, tmp_path / "run")

    def edited(**changes):
        config = folder / "config.yaml"
        config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | changes))
        return folder

    return edited


@pytest.mark.parametrize("flags", [[], ["--model"], ["--best"]])
@pytest.mark.partly_slow(quick=1)
def test_eval_gives_the_runs_own_figures(flags, trained, command):
    status, out, notes = command("eval", *flags, trained.out, "--json")
    expected = trained.history[trained.best_step] if "--best" in flags else trained.metrics
    assert status == 0
    for name in ("holdout/loss", "val/loss"):
        assert json.loads(out)[name] == pytest.approx(expected[name], rel=1e-5)
    assert "in_memory is left out, since the run got it from Python" in notes


def test_another_model_is_compared_on_the_runs_sets(trained, command, model_folder):
    compared = json.loads(command("eval", "--model", model_folder, "--model", trained.out, "--json")[1])
    expected = trained.metrics["holdout/loss"] - trained.history[0]["holdout/loss"]
    assert compared["differences"]["holdout/loss"]["difference"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_with_another_tokenizer_is_compared_without_the_holdout(order, trained, command, tmp_path):
    other = shutil.copytree(trained.out / "model", tmp_path / "other")
    tiny_tokenizer("metaspace", CHATML).save_pretrained(other)
    first, second = [trained.out, other][::order]
    status, out, notes = command("eval", "--model", first, "--model", second)
    assert (status, "val/loss" in out, "holdout/loss" in out) == (0, True, False)
    assert "The holdout is left out" in notes


def test_predict_takes_the_holdout_or_new_rows_and_the_chat_setting(trained, command, tmp_path):
    held = lines_of((trained.out / "evals" / "holdout" / "step-000000.jsonl").read_text())
    new = write(tmp_path / "new.jsonl", [{"q": row["q"]} for row in held * 5])
    of_holdout = lines_of(command("predict", trained.out, "--max-new-tokens", 3)[1])
    of_new = lines_of(command("predict", trained.out, "--data", new, "--max-new-tokens", 3)[1])
    chats = [[{"role": "user", "content": row["q"]}] for row in held]
    expected = sy.generate(*sy.load(trained.out / "model"), chats, max_new_tokens=3)
    assert [(row["q"], row["prediction"]) for row in of_holdout] == list(
        zip((r["q"] for r in held), expected, strict=True)
    )
    assert [row["prediction"] for row in of_new] == expected * 5
    alone = ["--model", trained.out / "model", "--data", new, "--prompt", "{q}", "--max-new-tokens", 1]
    assert "was trained with chat on" in command("predict", *alone)[2]


@pytest.mark.parametrize("has_fingerprints", [True, False])
@pytest.mark.partly_slow(quick=1)
def test_the_holdout_of_changed_data_is_not_guessed(has_fingerprints, run, command, tmp_path):
    path = run() / "overview.json"
    overview = json.loads(path.read_text())
    path.write_text(json.dumps({key: overview[key] for key in overview if has_fingerprints or key != "fingerprints"}))
    assert "holdout/loss" in command("eval", run())[1]
    folder = run(data=write(tmp_path / "data.jsonl", ROWS[::-1]))
    status, out, notes = command("eval", folder)
    assert (status, "holdout/loss" in out, "val/loss" in out) == (0, False, True)
    assert "its holdout cannot be found" in notes
    assert command("predict", folder)[0] == 2


@pytest.mark.parametrize("name", ["eval", "predict", "export"])
def test_a_runs_folder_runs_no_code(name, run, command, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom transformers import LlamaConfig as Config\n"
    (tmp_path / "mine.py").write_text(code + "def score(a, b=0): return 0")
    function = f"{tmp_path / 'mine.py'}:score"
    evals = {"val": {"data": write(tmp_path / "val.jsonl", ROWS[:1]), "metrics": [function]}}
    folder = run(trust_remote_code=True, metrics=[function], objective=function, evals=evals, max_new_tokens=2)
    flags = ["--out", tmp_path / "exported"] if name == "export" else []
    assert command(name, folder, *flags)[0] == 0

    config = folder / "model" / "config.json"
    (folder / "model" / "mine.py").write_text(code)
    changes = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    status, _, error = command(name, folder, *(["--out", tmp_path / "again"] if flags else []))
    assert (status, "If you trust that, set trust_remote_code" in error) == (2, True)
    assert not (tmp_path / "ran").exists()


def test_a_run_without_what_is_asked_for_says_so(run, command, model_folder):
    assert "no config.yaml" in command("eval", model_folder)[2]
    assert "has no holdout" in command("predict", run(holdout=0.0))[2]
    assert "has no set to evaluate" in command("eval", run(evals={}))[2]
    shutil.rmtree(Path(run(), "model"))
    assert "Add --best" in command("eval", run())[2]


def test_a_lone_sets_own_settings_apply_to_new_rows(run, trained, command):
    val = str(trained.out.parent / "val.jsonl")
    data = str(trained.out.parent / "data.jsonl")
    folder = run(data={"a": {"data": data, "chat": True}}, chat=None)
    metrics = json.loads(command("eval", folder, "--eval", val, "--json")[1])
    assert metrics["val/loss"] == pytest.approx(trained.metrics["val/loss"], rel=1e-5)
    folder = run(data={"a": {"data": data, "chat": True}, "b": data})
    assert "each have their own chat" in command("eval", folder, "--eval", val)[2]


def test_a_second_run_that_was_trained_otherwise_is_noticed(run, trained, command):
    assert "was trained with" not in command("eval", "--model", trained.out, "--model", run())[2]
    notes = command("eval", "--model", trained.out, "--model", run(chat=False, holdout=0.0))[2]
    assert "was trained with another chat" in notes
    assert "may have been trained on its rows" in notes


def test_a_mistyped_or_moved_run_is_explained(run, command, tmp_path):
    assert f"Did you mean {str(run())!r}" in command("eval", tmp_path / "rnu")[2]
    assert command("export", "--out", tmp_path / "out", run())[0] == 0
    assert "holdout/loss" in command("eval", run(evals={}) / "config.yaml")[1]
    assert "is gone. Name the rows with --eval" in command("eval", run(evals={"a": str(tmp_path / "a.jsonl")}))[2]


def test_the_holdout_of_a_run_that_did_not_sample_can_be_sampled(trained):
    held = lines_of((trained.out / "evals" / "holdout" / "step-000000.jsonl").read_text())
    graded = []

    def grade(row, text):
        graded.append(row["q"])
        return len(text)

    sampling = {"samples": 2, "reward": grade, "avoid": "a", "max_new_tokens": 3}
    metrics = sy.evaluate(trained.out, None, None, **sampling)
    assert set(graded) == {row["q"] for row in held + ROWS[:2]}
    expected = sy.evaluate(trained.out, None, {"a": [{"q": row["q"]} for row in held]}, **sampling)
    for name in ("reward", "avoid_rate"):
        assert metrics[f"holdout/{name}"] == expected[f"a/{name}"]
