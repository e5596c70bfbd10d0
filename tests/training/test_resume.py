"""What a resumed run must have in common with the earlier one, and how a finished run is extended."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from paths import STORED
from tiny import tiny_model
from trials import ROWS, lines_of, weights_of

import steelyard as sy
from steelyard.settings.code_digest import code_digest

USUAL = {"batch_size": 4, "lr": 1e-2, "precision": "fp32", "progress": False}
CONSTANT = USUAL | {"schedule": "constant", "warmup": 0}


def fresh():
    return tiny_model(dtype=torch.float32)


def stop_at_2(event):
    return event.step == 2


@pytest.mark.parametrize("callbacks", [[], [stop_at_2]])
def test_another_model_of_the_same_shape_is_refused(callbacks, tokenizer, tmp_path):
    sy.train(fresh(), tokenizer, ROWS, out=tmp_path, callbacks=callbacks, **USUAL)
    other = fresh()
    other.model.layers[1].mlp.up_proj.weight.data *= 1.001
    with pytest.raises(sy.SteelyardError, match="the model has changed"):
        sy.train(other, tokenizer, ROWS, out=tmp_path, resume=True, **USUAL)


def test_another_saved_adapter_is_refused(model_folder, tmp_path):
    for name, seed in {"a": 0, "b": 1}.items():
        sy.train(model_folder, None, ROWS, lora=2, max_steps=1, seed=seed, out=tmp_path / name, **USUAL)
    sy.train(tmp_path / "a", None, ROWS, max_steps=1, out=tmp_path / "run", **USUAL)
    with pytest.raises(sy.SteelyardError, match="the model has changed"):
        sy.train(tmp_path / "b", None, ROWS, max_steps=2, out=tmp_path / "run", resume=True, **USUAL)


@pytest.mark.parametrize("ending", [{}, {"callbacks": [stop_at_2]}], ids=["finished", "stopped"])
def test_an_adapter_on_an_fp32_base_resumes_on_that_base_in_bf16_and_on_no_other(ending, model_folder, tmp_path):
    settings = USUAL | {"precision": "bf16", "lora": 2, "out": tmp_path}
    model, tokenizer = sy.load(model_folder)
    sy.train(model, tokenizer, ROWS, max_steps=3, **settings, **ending)

    other, _ = sy.load(model_folder)
    other.model.layers[1].mlp.up_proj.weight.data *= 1.02
    with pytest.raises(sy.SteelyardError, match="the model has changed"):
        sy.train(other, tokenizer, ROWS, max_steps=4, resume=True, **settings)
    resumed = sy.train(model_folder, None, ROWS, max_steps=4, resume=True, **settings)
    assert resumed.model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert [record["step"] for record in resumed.history] == [1, 2, 3, 4]


def test_a_changed_loss_is_refused_and_a_new_comment_is_not(tokenizer, tmp_path):
    def run(code, **settings):
        (tmp_path / "mine.py").write_text(code)
        objective = f"{tmp_path / 'mine.py'}:loss"
        return sy.train(fresh(), tokenizer, ROWS, objective=objective, out=tmp_path / "run", **USUAL, **settings)

    run("def loss(t): return -t.weights * t.logprobs", callbacks=[stop_at_2])
    with pytest.raises(sy.SteelyardError, match="the code of objective has changed"):
        run("def loss(t): return -100 * t.weights * t.logprobs", resume=True)
    assert run("# Mine.\ndef loss(t):\n    return (-t.weights\n * t.logprobs)", resume=True).metrics["step"] == 4


def test_a_changed_evaluator_is_refused_if_it_picks_the_best_model(tokenizer, tmp_path, warned):
    def run(picks, other, **settings):
        evals = {"picks": picks, "other": other}
        sy.train(fresh(), tokenizer, ROWS, evals=evals, best_metric="picks/score", out=tmp_path, **USUAL, **settings)

    run(lambda *_: 16.7, lambda *_: 1, callbacks=[stop_at_2])
    with pytest.raises(sy.SteelyardError, match="evaluates picks, and so picks the best model, has changed"):
        run(lambda *_: 0.167, lambda *_: 1, resume=True)
    run(lambda *_: 16.7, lambda *_: 2, resume=True)
    assert any("evaluates other has changed" in warning for warning in warned)


def defined(code):
    names = {"__name__": "mine", "partial": partial}
    exec(code, names)
    return names["f"]


@pytest.mark.parametrize(
    "code",
    [
        "SCALE = {}\ndef f(x): return SCALE * x",
        "def g(x): return {} * x\ndef f(x): return [g(y) for y in x]",
        "def f(x, scale={}): return scale * x",
        "f = (lambda scale: lambda x: scale * x)({})",
        "f = partial(lambda x, scale: scale * x, scale={})",
        "class F:\n def __call__(self, x): return {} * x\nf = F()",
        "import torch\n@torch.no_grad()\ndef f(x): return {} * x",
    ],
)
def test_the_digest_of_a_function_covers_its_constants_and_helpers(code):
    def digest(scale):
        return code_digest(defined(code.format(scale)))

    assert digest(1) == digest(1) != digest(100)


def test_the_digest_of_a_function_leaves_out_its_counters():
    counter = defined("def make():\n n = 0\n def f():\n  nonlocal n\n  n += 1\n return f\nf = make()")
    before = code_digest(counter)
    counter()
    assert code_digest(counter) == before


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("given", ["its first model", "the trained object", "the loaded run", "the folder"])
@pytest.mark.partly_slow(quick=2)
def test_an_extended_run_equals_a_longer_one(given, lora, model_folder, jsonl, tmp_path):
    data = jsonl(ROWS)
    out = tmp_path / "run"
    settings = CONSTANT | {"lora": lora, "evals": {"val": data}, "keep_best": True}
    sy.train(model_folder, None, data, epochs=2, out=tmp_path / "whole", **settings)
    model, tokenizer = sy.load(model_folder)
    sy.train(model, tokenizer, data, out=out, **settings)
    earlier = (out / "metrics.jsonl").read_text()
    if given == "the folder":
        sy.train(out, None, None, out=out, resume=True, epochs=2)
    else:
        start = {"its first model": model_folder, "the trained object": model}.get(given) or sy.load(out)[0]
        sy.train(start, tokenizer, data, out=out, resume=True, epochs=2, **settings)
    assert (out / "metrics.jsonl").read_text().startswith(earlier)
    assert lines_of(out) == lines_of(tmp_path / "whole")
    torch.testing.assert_close(weights_of(out / "model"), weights_of(tmp_path / "whole/model"), rtol=0, atol=0)
    config = yaml.safe_load((out / "config.yaml").read_text())
    assert (config["epochs"], config["model"]) == (2, model_folder)


def test_the_model_from_before_an_extension_is_among_the_steps_to_choose_from(model_folder, jsonl, tmp_path):
    out = tmp_path / "run"
    sy.train(model_folder, None, jsonl(ROWS), out=out, max_steps=1, keep_checkpoints=1, **CONSTANT)
    sy.train(out, None, None, out=out, resume=True, max_steps=2)
    assert not (out / "checkpoints/step-000001").exists()
    with pytest.raises(sy.SteelyardError, match="It has those of steps 1, 2"):
        sy.load(out, step=9)


def test_an_extension_follows_the_schedule_of_the_longer_run(tokenizer, tmp_path):
    rates = [line["lr"] for line in sy.train(fresh(), tokenizer, ROWS, max_steps=5, **USUAL).history]
    sy.train(fresh(), tokenizer, ROWS, max_steps=2, out=tmp_path, **USUAL)
    extend = partial(sy.train, fresh(), tokenizer, ROWS, out=tmp_path, resume=True, **USUAL)
    with pytest.raises(sy.SteelyardError, match="max_steps overrides that"):
        extend(max_steps=2, epochs=3)
    assert [line["lr"] for line in extend(max_steps=5).history][2:] == rates[2:]
    with pytest.raises(sy.SteelyardError, match="max_steps was 5 and is 2, and a run can only be made longer"):
        extend(max_steps=2)


def test_a_run_that_stopped_early_goes_on_with_more_patience(tokenizer, tmp_path):
    settings = USUAL | {"evals": {"own": lambda *_: 1}, "best_metric": "own/score", "eval_every": 1, "resume": True}
    steps = [
        sy.train(fresh(), tokenizer, ROWS, out=tmp_path, patience=n, **settings).metrics["step"] for n in (1, 1, 3)
    ]
    assert steps == [1, 1, 3]


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.partly_slow(quick=1)
def test_a_finished_run_without_checkpoints_gives_its_result_again(lora, model_folder, tmp_path):
    def run(**settings):
        return sy.train(model_folder, None, ROWS, lora=lora, out=tmp_path, resume=True, save_every="never", **settings)

    first = run(**USUAL)
    again = run(**USUAL)
    torch.testing.assert_close(again.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    assert again.history == first.history
    with pytest.raises(sy.SteelyardError, match="lr was"):
        run(**USUAL | {"lr": 1})
    with pytest.raises(sy.SteelyardError, match="has no checkpoint to go on from"):
        run(epochs=2, **USUAL)


def test_a_run_of_format_2_can_be_extended_and_then_replaced(command, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "format_2", tmp_path / "format_2"))
    total = yaml.safe_load(Path("weighted/config.yaml").read_text())["max_steps"]
    for steps in (total, total + 1):
        status, _, error = command("train", "weighted/config.yaml", "--resume", "--max-steps", steps)
        assert (status, lines_of("weighted")[-1]["step"]) == (0, steps), error
    assert list(Path("weighted").rglob("*.kept")) == []
    status, _, error = command("train", "--model", "base", "--data", "pairs.jsonl", "--out", "weighted", "--overwrite")
    assert status == 0, error
