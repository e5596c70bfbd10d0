"""Distillation from a teacher and from stored scores. test_objectives.py has the formulas."""

import copy
import gc
import json
import shutil
import weakref

import pytest
import torch
from objective_formulas import GOOD, QUIET, dense_kl, distributions, perturbed_copy
from tiny import tiny_model
from tiny_tokenizers import tiny_tokenizer
from trials import lines_of

import steelyard as sy
from steelyard.runs.saved_models import SavedModel

ROWS = [{"prompt": row["prompt"], "completion": row["completion"]} for row in GOOD]
CHATS = [
    {"messages": [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]}
    for texts in (["one", "two three", "the cat", "is good"], ["is", "football", "two", "one"])
]


def first_step(model, tokenizer, rows, **settings):
    metrics = sy.train(copy.deepcopy(model), tokenizer, rows, objective="distill", **QUIET | settings).history[0]
    return pytest.approx([metrics["loss"], metrics["grad_norm"]], rel=2e-4)


@pytest.fixture
def teacher(model):
    return perturbed_copy(model)


@pytest.fixture
def teacher_folder(teacher, tokenizer, tmp_path):
    teacher.save_pretrained(tmp_path / "teacher")
    tokenizer.save_pretrained(tmp_path / "teacher")
    return tmp_path / "teacher"


def test_a_student_that_equals_its_teacher_has_nothing_to_learn(model, tokenizer):
    metrics = sy.train(model, tokenizer, ROWS, objective="distill", teacher=copy.deepcopy(model), **QUIET).metrics
    assert abs(metrics["loss"]) < 1e-5
    assert metrics["grad_norm"] < 1e-4


def test_it_ends_nearer_to_the_teacher_than_training_on_the_text(model, teacher, tokenizer):
    settings = {"max_steps": 15, "lr": 3e-3, "evals": {"v": ROWS}, **QUIET}
    plain = sy.train(copy.deepcopy(model), tokenizer, ROWS, reference_model=teacher, **settings).history
    distilled = sy.train(model, tokenizer, ROWS, objective="distill", teacher=teacher, **settings).history
    assert distilled[0]["v/teacher_kl"] == pytest.approx(plain[0]["v/kl"])
    assert distilled[-1]["v/teacher_kl"] < plain[0]["v/kl"] / 2 < plain[-1]["v/kl"]


def test_scores_are_those_of_the_dense_model(model, tokenizer):
    rows = sy.score(model, tokenizer, [row | {"loss": 7.0} for row in ROWS], top_logprobs=3, micro_batch_tokens=4)
    for given, row in zip(ROWS, rows, strict=True):
        tokens, table = distributions(model, tokenizer, **given)
        own = table[range(len(tokens)), tokens]
        assert (row["prompt"], row["input_loss"], row["token_ids"]) == (given["prompt"], 7, tokens.tolist())
        assert row["top_token_ids"] == table.topk(3).indices.tolist()
        expected = {"logprobs": own, "entropies": -(table.exp() * table).sum(1), "loss": -own.mean()}
        for name, values in (expected | {"top_logprobs": table.topk(3).values}).items():
            torch.testing.assert_close(torch.tensor(row[name]).double(), values, atol=2e-5, rtol=0)


@pytest.mark.parametrize("file", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (ROWS + CHATS, {}),
        ([{"q": "the cat " * 9, "a": " one two" * 9}], {"prompt": "{q}", "completion": "{a}", "max_length": 12}),
        ([{"input_ids": [5] + [6, 7] * 40}], {}),
        ([{"pieces": [["one", 0], [" two", 3]]}, {"pieces": [{"text": "a cat", "weight": 0.5}]}], {}),
    ],
)
@pytest.mark.partly_slow(quick=4)
def test_a_file_of_scores_trains_as_the_teacher_does(rows, settings, file, model, teacher, tokenizer, tmp_path, warned):
    expected = first_step(model, tokenizer, rows, teacher=teacher, top_logprobs=4, **settings).expected
    sy.score(teacher, tokenizer, rows, top_logprobs=4, out=tmp_path / file, **settings)
    assert first_step(model, tokenizer, tmp_path / file, **settings) == expected
    assert [message for message in warned if "column" in message] == []
    assert first_step(model, tokenizer, tmp_path / file, stream=True, max_steps=1, **settings) == expected


def test_an_interrupt_leaves_the_scored_rows_readable(model, tokenizer, tmp_path, monkeypatch):
    from pyarrow.parquet import read_table

    monkeypatch.setattr("steelyard.evals.distributions.scored_rows._BLOCK_TOKENS", 1)
    expected = sy.score(model, tokenizer, ROWS)
    passes = iter(range(2))

    def interrupt(*_):
        if next(passes, None) is None:
            raise KeyboardInterrupt

    model.model.embed_tokens.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        sy.score(model, tokenizer, ROWS, out=tmp_path / "a.parquet")
    assert read_table(tmp_path / "a.parquet.so-far")["token_ids"].to_pylist() == [r["token_ids"] for r in expected[:2]]
    assert not (tmp_path / "a.parquet").exists()


def as_served(row, tokenizer, form):
    """A scored row as a server gives it, with the tokens named by their text or their id."""

    def text(token):
        return f"token_id:{token}" if "ids" in form else tokenizer.decode(token)

    tops = [
        {text(token): value for token, value in zip(*top, strict=True)}
        for top in zip(row["top_token_ids"], row["top_logprobs"], strict=True)
    ]
    tokens = list(map(text, row["token_ids"]))
    given = {"prompt": row["prompt"], "completion": row["completion"]}
    if form == "columns":
        return given | {"logprobs": row["logprobs"], "top_logprobs": tops}
    if "completion" in form:
        return given | {"logprobs": {"tokens": tokens, "token_logprobs": row["logprobs"], "top_logprobs": tops}}
    content = [
        {"token": token, "logprob": value, "top_logprobs": [{"token": t, "logprob": v} for t, v in top.items()]}
        for token, value, top in zip(tokens, row["logprobs"], tops, strict=True)
    ]
    return given | {"logprobs": {"content": content}}


@pytest.mark.parametrize("form", ["chat", "chat with ids", "completion", "columns"])
def test_a_servers_logprobs_train_alike(form, model, tokenizer):
    teacher = tiny_model("phi", torch.float32)
    teacher.lm_head.bias.data[[not tokenizer.decode(token).isascii() for token in range(300)]] = -20
    teacher.lm_head.bias.data[len(tokenizer) :] = -20
    scored = sy.score(teacher, tokenizer, ROWS, top_logprobs=4, chat=True)
    served = [as_served(row, tokenizer, form) for row in scored]
    assert first_step(model, tokenizer, served, chat=True) == first_step(model, tokenizer, scored, chat=True).expected


@pytest.mark.parametrize("first_bytes", ["", "bytes:\\xc3"])
def test_a_character_that_a_token_completes_is_not_taken_for_another_token(first_bytes, model):
    tokenizer = tiny_tokenizer("bos")
    tokenizer.add_tokens(["\u00e8"])
    model.resize_token_embeddings(len(tokenizer))
    row = {"prompt": "one", "completion": "\u00e9"}  # two tokens, of one byte each

    def served(alternatives):
        tops = [{first_bytes: -0.5, "\u00e8": -2.0}, {"\u00e9": -1.0, **alternatives}]
        logprobs = {"tokens": [first_bytes, "\u00e9"], "token_logprobs": [-0.5, -1.0], "top_logprobs": tops}
        return [row | {"logprobs": logprobs}]

    expected = first_step(model, tokenizer, served({})).expected
    assert first_step(model, tokenizer, served({"\u00e8": -0.7, "a": None})) == expected


def test_scores_may_be_arrays_and_a_server_may_echo_the_prompt(model, teacher, tokenizer, tmp_path):
    import pandas as pd

    def through_pandas(rows):
        pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
        return pd.read_parquet(tmp_path / "a.parquet").to_dict("records")

    scored = sy.score(teacher, tokenizer, ROWS[:2], top_logprobs=4)
    expected = first_step(model, tokenizer, scored).expected
    echoed = [as_served(row, tokenizer, "completion with ids") for row in scored]
    for row in echoed:
        prompt = {"tokens": ["<s>", "x"], "token_logprobs": [None, -1.0], "top_logprobs": [None, {"x": -1.0}]}
        row["logprobs"] = {name: prompt[name] + values for name, values in row["logprobs"].items()}
    for rows in (scored, echoed, [as_served(row, tokenizer, "chat with ids") for row in scored]):
        assert first_step(model, tokenizer, through_pandas(rows)) == expected
    assert "logprobs" not in sy.predict(model, tokenizer, echoed, eval_kind="loss")[0]


@pytest.mark.parametrize("setting", ["teacher", "reference_model"])
def test_the_holdout_of_a_run_is_found_without_its_other_model(setting, model_folder, teacher, jsonl, tmp_path):
    settings = {"objective": "distill"} if setting == "teacher" else {"keep_tokens": 0.5}
    settings |= {setting: teacher, "holdout": 0.3, "out": tmp_path / "run"}
    expected = sy.train(model_folder, None, jsonl(ROWS), **settings, **QUIET).metrics
    metrics = sy.evaluate(tmp_path / "run", None, None, reference_model=teacher)
    assert metrics["holdout/loss"] == pytest.approx(expected["holdout/loss"])
    assert metrics["holdout/kl"] == pytest.approx(expected.get("holdout/teacher_kl") or expected["holdout/kl"])


def test_an_ending_that_the_server_has_not_scored_is_certain_unless_it_was_cut_off(model, teacher, tokenizer):
    served = as_served(sy.score(teacher, tokenizer, ROWS[:1], top_logprobs=4)[0], tokenizer, "chat with ids")
    served["logprobs"]["content"].pop()
    terms = dense_kl(model, teacher, tokenizer, **ROWS[0], entries=4)[:-1]
    ending = -distributions(model, tokenizer, **ROWS[0])[1][-1, tokenizer.eos_token_id]
    for reason, total in (("stop", terms.sum() + ending), ("length", terms.sum())):
        loss = first_step(model, tokenizer, [served | {"finish_reason": reason}]).expected[0]
        assert loss == pytest.approx(total.item() / (len(terms) + 1), rel=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"completion": " two"}, r"row 1: weighted token \d, after .*but its scores are those of"),
        ({"logprobs": None}, "row 1: it has no logprobs"),
        ({"logprobs": [0.0]}, "row 1: its logprobs and top_logprobs are in no known form"),
        ({"top_token_ids": None, "top_logprobs": None}, "row 1: it has no top_logprobs"),
        ("logits", "row 1: its scores of weighted token 0 are no log-probabilities"),
    ],
)
def test_scores_that_do_not_match_are_refused_or_skipped(change, message, model, teacher, tokenizer):
    rows = sy.score(teacher, tokenizer, ROWS[:2], top_logprobs=2)
    if change == "logits":
        change = {"top_logprobs": [[3.0, 2.0]] * len(rows[1]["logprobs"])}
    rows[1] |= change
    with pytest.raises(sy.SteelyardError, match=message):
        first_step(model, tokenizer, rows)
    assert first_step(model, tokenizer, rows, skip_bad_rows=True) == first_step(model, tokenizer, rows[:1]).expected


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (ROWS, {"teacher": None}, "distill needs a teacher"),
        ([*ROWS, ROWS[0] | {"completion": " two", "negative": True}], {}, "row 6 has a negative weight"),
        (ROWS, {"stream": True, "max_steps": 1}, "The teacher must score all rows"),
        (ROWS, {"avoid": "a", "samples": 2}, "does not work with the objective distill"),
        (ROWS, {"keep_tokens": 0.5}, "Set reference_model"),
        (ROWS, {"keep_tokens": 0.5, "objective": "kto"}, "kto compares whole answers"),
        (ROWS, {"teacher": "t5"}, "teacher: only one of it and the model is an encoder-decoder"),
        (ROWS, {"teacher": "small"}, "teacher: it has only 200 tokens"),
    ],
)
def test_what_cannot_be_distilled_is_refused(rows, settings, message, model, teacher, tokenizer):
    settings = {"objective": "distill", "teacher": teacher} | settings
    if settings["teacher"] == "t5":
        settings["teacher"] = tiny_model("t5")
    elif settings["teacher"] == "small":
        settings["teacher"] = tiny_model(vocab_size=200)
    with pytest.raises(sy.SteelyardError, match=message):
        sy.train(model, tokenizer, rows, **settings, **QUIET)


def test_another_tokenizer_is_refused_by_name_and_as_an_object(model, teacher_folder, tokenizer):
    tiny_tokenizer("metaspace").save_pretrained(teacher_folder)
    for teacher in (teacher_folder, sy.load(teacher_folder)[0]):
        with pytest.raises(sy.SteelyardError, match=r"teacher: its token \d+ is .*the same tokenizer"):
            first_step(model, tokenizer, ROWS, teacher=teacher)


def test_the_embeddings_of_either_may_be_padded(model, teacher, tokenizer):
    expected = first_step(model, tokenizer, ROWS, teacher=teacher, top_logprobs=300).expected
    padded = copy.deepcopy(teacher)
    padded.resize_token_embeddings(320)
    assert first_step(model, tokenizer, ROWS, teacher=padded, top_logprobs=300) == expected
    assert first_step(model, tokenizer, sy.score(padded, tokenizer, ROWS, top_logprobs=320)) == expected
    assert 0 < first_step(padded, tokenizer, ROWS, teacher=teacher, top_logprobs=320).expected[0] < 0.2


def test_the_teacher_is_freed_before_training_and_a_resume_needs_it_no_more(
    model_folder, teacher_folder, tmp_path, monkeypatch
):
    loaded = []
    weights = SavedModel.weights

    def watched(self, *args, **kwargs):
        model = weights(self, *args, **kwargs)
        loaded.append(weakref.ref(model))
        return model

    def run(out, **more):
        settings = {"objective": "distill", "teacher": teacher_folder, "lora": 2, "batch_size": 2, "holdout": 0.2}
        return sy.train(model_folder, None, ROWS + CHATS, out=tmp_path / out, **settings, **more, **QUIET)

    run("whole")
    monkeypatch.setattr(SavedModel, "weights", watched)
    gc.disable()
    try:
        run("broken", callbacks=[lambda event: event.step == 2 and loaded[1]() is None])
    finally:
        gc.enable()
    assert lines_of(tmp_path / "broken")[-1]["step"] == 2
    shutil.rmtree(teacher_folder)
    run("broken", resume=True)
    assert lines_of(tmp_path / "broken")[3:] == lines_of(tmp_path / "whole")[3:]
    assert "holdout/teacher_kl" in lines_of(tmp_path / "whole")[-1]


def test_the_commands_score_plan_train_and_notice_changed_scores(
    command, model_folder, teacher_folder, jsonl, tmp_path
):
    scored = tmp_path / "scored.jsonl"
    flags = [teacher_folder, "--data", jsonl(CHATS), "--top-logprobs", 4]
    assert command("score", *flags, "--out", scored)[0] == 0
    assert command("score", *flags)[1] == scored.read_text()
    assert "exists" in command("score", *flags, "--out", scored)[2]
    flags = ["--model", model_folder, "--data", scored, "--objective", "distill"]
    assert command("plan", *flags, "--teacher", teacher_folder, "--anchor", 1)[0] == 0
    flags += ["--out", tmp_path / "run", "--eval-train"]
    assert command("train", *flags)[0] == 0
    assert "top_logprobs" not in (tmp_path / "run/evals/train/step-000000.jsonl").read_text()
    rows = list(map(json.loads, scored.read_text().splitlines()))
    rows[0]["top_logprobs"][0][0] -= 1
    jsonl(rows, "scored.jsonl")
    assert "has changed" in command("train", *flags, "--resume", "--epochs", 2)[2]
