"""Training on the model's own graded samples."""

import json
import shutil

import pytest
import torch
from hf_ranks import arguments
from processes import on_ranks
from safetensors.numpy import load_file
from tiny import tiny_model
from tiny_tokenizers import CHATML, tiny_tokenizer
from trials import lines_of, weights_of

import steelyard as sy
from steelyard.data.chat.output.parsing import Reply
from steelyard.evals.sampling.sampler import Answer, Sampler
from steelyard.hf import WeightedTrainer

PROMPTS = ["the cat is", "one two three", "football", "two"]
USUAL = {"samples": 4, "avoid": "[a-e]", "max_new_tokens": 4, "batch_size": 8, "lr": 1e-2, "precision": "fp32"}


def run(out=None, family="llama", **settings):
    model = tiny_model(family, torch.float32, **({"dropout_rate": 0.0} if family == "t5" else {}))
    return sy.train(model, tiny_tokenizer("bos", CHATML), PROMPTS, out=out, **USUAL | settings)


def samples_of(out, number):
    return [json.loads(line) for line in (out / f"samples/round-00{number}.jsonl").read_text().split("\n")[:-1]]


@pytest.mark.parametrize("settings", [{}, {"chat": True, "lora": 2}, {"family": "t5"}, {"objective": "dpo"}])
@pytest.mark.partly_slow(quick=2)
def test_a_round_is_ordinary_training_on_its_samples(settings, tmp_path):
    sampled = run(tmp_path, batch_size=16, **settings)
    rows = samples_of(tmp_path, 1)
    assert (len(rows), {row["negative"] for row in rows}) == (16, {True, False})
    if settings.get("objective"):
        rows = [row | {"spans": []} for row in rows]
    family = settings.get("family", "llama")
    model = tiny_model(family, torch.float32, **({"dropout_rate": 0.0} if family == "t5" else {}))
    plain = {name: value for name, value in settings.items() if name not in ("chat", "family")}
    expected = sy.train(model, tiny_tokenizer("bos", CHATML), rows, lr=1e-2, precision="fp32", **plain)
    for name in ("loss", "grad_norm"):
        assert sampled.metrics[name] == pytest.approx(expected.metrics[name], rel=1e-5)


def test_the_habit_goes_and_the_holdout_shows_it(tmp_path):
    result = run(tmp_path, rounds=4, samples=16, batch_size=24, holdout=0.25, lr=3e-2, keep_best=True)
    rates = [line["holdout/avoid_rate"] for line in result.history if "holdout/avoid_rate" in line]
    assert (len(rates), rates[0] > 0.2, rates[-1] < rates[0] / 3) == (5, True, True)
    assert [line["round"] for line in result.history[1:]] == [1, 1, 2, 2, 3, 3, 4, 4]
    assert len({row["prompt"] for row in samples_of(tmp_path, 4)}) == 3
    assert "4 rounds of 16 samples for each of 3 prompts" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("step", "settings"), [(3, {}), (2, {}), (3, {"anchor": 1})])
@pytest.mark.partly_slow(quick=1)
def test_it_resumes_inside_a_round_and_between_two(step, settings, tmp_path):
    run(tmp_path / "whole", rounds=3, **settings)
    out = tmp_path / "broken"
    run(out, rounds=3, callbacks=[lambda event: event.step == step], **settings)
    if step == 3:
        edited = shutil.copytree(out, tmp_path / "edited")
        (edited / "samples/round-002.jsonl").write_text("")
        with pytest.raises(sy.SteelyardError, match="is missing or has changed"):
            run(edited, rounds=3, resume=True, **settings)
    run(out, rounds=3, resume=True, **settings)
    assert lines_of(out) == lines_of(tmp_path / "whole")
    for file in out.rglob("reference.safetensors"):
        assert len({key.partition("/")[0] for key in load_file(file)}) == 1  # of one round
    assert samples_of(out, 3) == samples_of(tmp_path / "whole", 3) != samples_of(out, 2)
    torch.testing.assert_close(weights_of(out / "model"), weights_of(tmp_path / "whole/model"), rtol=0, atol=0)


def test_a_failed_grader_loses_nothing_and_more_rounds_extend_the_run(tmp_path):
    calls = iter(range(20))
    with pytest.raises(sy.SteelyardError, match=r"raised StopIteration.* on row 1 with the text .*ungraded\.jsonl"):
        run(tmp_path, rounds=2, reward=lambda row, text: next(calls) >= 0)
    assert len((tmp_path / "ungraded.jsonl").read_text().split("\n")) == 17
    earlier = lines_of(tmp_path)
    result = run(tmp_path, rounds=3, reward=lambda row, text: True, resume=True)
    assert (result.metrics["step"], lines_of(tmp_path)[:2]) == (6, earlier)


def test_the_commands_take_prompts(command, model_folder, jsonl, tmp_path):
    (tmp_path / "mine.py").write_text("def grade(row, text): return len(text)")
    data = jsonl([{"q": prompt} for prompt in PROMPTS])
    flags = ["--model", model_folder, "--data", data, "--prompt", "{q}:", "--max-new-tokens", 3, "--holdout", 0.25]
    flags += ["--reward", f"{tmp_path / 'mine.py'}:grade", "--avoid", "a", "--avoid", "b"]
    run_folder = tmp_path / "run"
    for words in (
        ["inspect", *flags],
        ["plan", *flags],
        ["train", *flags, "--out", run_folder],
        ["train", run_folder / "config.yaml", "--resume", "--rounds", 2],
        ["predict", run_folder, "--data", data],
        ["sample", run_folder, "--data", data],
        ["eval", run_folder],
    ):
        status, output, error = command(*words)
        assert status == 0, error
    assert ("holdout/avoid_rate" in output, "reward function is not run" in error) == (True, True)


@pytest.mark.parametrize("grading", [{"avoid": "a"}, {"reward": lambda row, text: len(text)}], ids=["avoid", "reward"])
def test_the_holdout_is_found_again_with_other_settings_but_not_in_changed_data(grading, model_folder, jsonl, tmp_path):
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    out = tmp_path / "run"
    sy.train(model_folder, None, jsonl(rows), holdout=0.5, max_steps=1, max_new_tokens=3, out=out, **grading)
    held = [json.loads(line)["prompt"] for line in (out / "evals/holdout/step-000000.jsonl").read_text().splitlines()]
    predicted = sy.predict(out, None, None, max_new_tokens=5)
    assert [row["prompt"] for row in predicted] == held
    assert "holdout/avoid_rate" in sy.evaluate(out, None, None, max_new_tokens=5, avoid="b")
    jsonl([*rows[1:], {"prompt": "three"}])
    with pytest.raises(sy.SteelyardError, match="its holdout cannot be found"):
        sy.evaluate(out, None, None)


def test_max_steps_must_leave_a_step_for_every_round():
    with pytest.raises(sy.SteelyardError, match=r"leaves the last of the 3 rounds no step\. Set it to 6"):
        run(rounds=3, max_steps=4)
    assert [line["round"] for line in run(rounds=3, max_steps=5).history] == [1, 1, 2, 2, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"avoid": []}, "needs a way to grade them"),
        ({"stream": True, "max_steps": 2}, "does not work with stream"),
        ({"temperature": 0}, "needs sampling"),
        ({"reward": lambda row, text: False}, "no good sample at all"),
        ({"reward": lambda text: 1}, r"must be a function of \(row, text\)"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(sy.SteelyardError, match=message):
        run(**settings)


def test_rows_with_answers_are_not_silently_taken_for_prompts(model, tokenizer):
    with pytest.raises(sy.SteelyardError, match="The training rows have answers"):
        sy.train(model, tokenizer, [{"prompt": "one", "completion": " two"}], avoid="a")


def test_a_trainer_refuses_to_sample(model, tokenizer, tmp_path):
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    for given in ({"train_dataset": {"a": {"data": rows, "avoid": "a"}}}, {"train_dataset": rows, "avoid": "a"}):
        with pytest.raises(sy.SteelyardError, match="A trainer does not sample its data"):
            WeightedTrainer(model, arguments(tmp_path), processing_class=tokenizer, **given)


def history_of(parallel):
    history = run(rounds=2, parallel=parallel, evals={"v": PROMPTS}).history
    return [line.get(name, 0) for line in history for name in ("loss", "good_samples", "v/avoid_rate")]


@pytest.mark.parametrize("parallel", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_two_ranks_sample_and_train_as_one(parallel):
    assert on_ranks(2, history_of, parallel)[1] == pytest.approx(history_of("auto"), rel=1e-4)


def test_without_a_reward_an_answer_is_also_trained_without_its_avoided_phrase(tmp_path, monkeypatch):
    monkeypatch.setattr(Sampler, "_answer", lambda self, index, output: Answer(Reply(" Yes, the cat"), output))
    sampled = run(tmp_path, avoid="Yes", samples=1, batch_size=8)
    assert {row["edited_completion"] for row in samples_of(tmp_path, 1)} == {" The cat"}
    rows = [{"prompt": prompt, "completion": " The cat", "hit_cap": True} for prompt in PROMPTS]
    spans = [{"start": 1, "end": 2, "weight": -1}]  # the first token of the word
    rows += [row | {"completion": " Yes, the cat", "spans": spans, "negative": True} for row in rows]
    expected = sy.loss(tiny_model(dtype=torch.float32), sy.encode(rows, tiny_tokenizer("bos", CHATML)))
    assert sampled.metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    model = tiny_model(dtype=torch.float32)
    tokenizer = tiny_tokenizer("bos", CHATML)
    rows = sy.sample(model, tokenizer, PROMPTS, avoid="Yes", samples=1, max_new_tokens=1)
    assert sy.loss(model, sy.encode(rows, tokenizer)).item() == pytest.approx(expected.item(), rel=1e-5)
