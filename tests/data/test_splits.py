"""What is evaluated is not trained on, and no row sees its own answer: splits, shots and the holdout."""

import json
import re

import pytest
from datasets import Dataset, DatasetDict

import steelyard as sy
from steelyard.settings.training import TrainSettings
from steelyard.training.data.encoding import encode_sets


def texts(examples, tokenizer):
    return [tokenizer.decode(example.tokens, skip_special_tokens=True) for example in examples]


@pytest.fixture
def folder(tmp_path):
    def write(*names):
        for name in names:
            path = tmp_path / "data" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"text": name}))
        return tmp_path / "data"

    return write


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        ("train.jsonl", "validation.jsonl"),
        ("my_Train-00000-of-00001.jsonl", "my_dev.jsonl"),
        ("train/0.jsonl", "val/0.jsonl"),
        ("training_set.jsonl", "train/valid.jsonl"),
        ("train/unit_test.jsonl", "val/unit_test.jsonl"),
        ("myTrainSet.jsonl", "myHoldout.jsonl"),
        ("rows.jsonl", "evaluation.jsonl"),
    ],
)
def test_a_split_of_a_folder_or_a_glob(train, validation, folder, tokenizer):
    path = folder(train, validation, "test.jsonl")
    for data in (path, path / "**" / "*.jsonl"):
        assert texts(sy.encode(data, tokenizer, split="train"), tokenizer) == [train]
        assert texts(sy.encode(data, tokenizer, split="validation"), tokenizer) == [validation]
        with pytest.raises(sy.SteelyardError, match="holds the splits test, train, validation"):
            sy.encode(data, tokenizer)
    assert len(sy.encode([path / train, path / validation], tokenizer)) == 2


def test_a_word_inside_a_files_name_is_no_split(folder, tokenizer):
    assert len(sy.encode(folder("dev_ops.jsonl", "unit_test_notes.jsonl", "cooking.jsonl"), tokenizer)) == 3


def test_a_split_that_cannot_apply(folder, tokenizer, caplog):
    path = folder("train.jsonl", "rows.jsonl")
    rows = [{"text": "a"}]
    for data in (path, path / "train.jsonl", path / "rows.jsonl", rows, Dataset.from_list(rows)):
        with pytest.raises(sy.SteelyardError, match="has no split"):
            sy.encode(data, tokenizer, split="test")
    assert len(sy.encode(path / "rows.jsonl", tokenizer, split="train")) == 1
    assert "has no splits, so all of it is read" in caplog.text


def test_a_shared_split_is_for_the_sets_that_have_splits(folder, model, tokenizer):
    path = folder("train.jsonl", "test.jsonl")
    metrics = sy.evaluate(model, tokenizer, {"a": path, "b": [{"text": "test.jsonl"}]}, split="test")
    assert metrics["a/loss"] == pytest.approx(metrics["b/loss"])


def question(text):
    return {"query": text, "choices": ["yes", "no"], "answer": 0}


@pytest.mark.parametrize("saved_as", ["DatasetDict", "folder"])
def test_shots_come_from_the_train_split(saved_as, model, tokenizer, jsonl, tmp_path):
    splits = {"train": [question("one")], "test": [question("two")]}
    path = tmp_path / "set"
    if saved_as == "folder":
        path.mkdir()
        for name, rows in splits.items():
            jsonl(rows, f"set/{name}.jsonl")
    else:
        DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(path)
    actual = sy.score_choices(model, tokenizer, path, split="test", shots=1, shots_data=path)
    assert actual == sy.score_choices(model, tokenizer, [question("one yes\n\ntwo")])


def test_a_row_is_never_its_own_shot(model, tokenizer, jsonl, caplog):
    path = jsonl([question("one"), question("two")])
    actual = sy.score_choices(model, tokenizer, path, shots=1, shots_data=path)
    assert actual == sy.score_choices(model, tokenizer, [question("two yes\n\none"), question("one yes\n\ntwo")])
    assert "also a few-shot row" in caplog.text


@pytest.mark.parametrize("form", ["text", "tokens", "two sets"])
def test_a_prompts_rows_stay_on_one_side_of_the_holdout(form, model, tokenizer, tmp_path):
    rows = [{"prompt": f"Q{q}", "completion": f" {a}", "q": q} for q in range(10) for a in "XYZ"]
    if form == "tokens":
        rows = [{"input_ids": e.tokens, "weights": e.weights, **e.meta} for e in sy.encode(rows, tokenizer)]
    data = {"a": rows[::3], "b": rows[1::3] + rows[2::3]} if form == "two sets" else rows
    sy.train(model, tokenizer, data, holdout=0.2, max_steps=1, out=tmp_path / "a")
    files = tmp_path.glob("a/evals/*holdout/step-000000.jsonl")
    held = [json.loads(line)["q"] for path in files for line in path.read_text().splitlines()]
    assert (len(held), len(set(held))) == (6, 2)


def test_a_holdout_of_rows_that_all_have_one_prompt(model, tokenizer, caplog):
    rows = [{"prompt": "Story:", "completion": f" {n}"} for n in range(10)]
    assert "holdout/loss" in sy.train(model, tokenizer, rows, holdout=0.2).metrics
    assert re.search("same prompt.*both sides", caplog.text)


@pytest.mark.parametrize("seed", range(4))
def test_a_holdout_is_a_share_of_the_rows_where_prompts_have_unequal_numbers_of_them(seed, tokenizer):
    rows = [{"prompt": f"Q{n % 4 if n < 300 else n}", "completion": f" {n}"} for n in range(400)]
    (encoded,) = encode_sets(rows, tokenizer, None, TrainSettings(holdout=0.1, seed=seed)).values()
    assert 20 <= len(encoded.holdout.examples) <= 80
    assert len(encoded.examples) + len(encoded.holdout.examples) == 400


def test_the_objective_choices_trains_on_the_train_split(model, tokenizer):
    def questions(count):
        return Dataset.from_list(
            [{"query": "one " * n, "choices": ["two", "three"], "answer": 0} for n in range(1, count + 1)]
        )

    data = DatasetDict(train=questions(3), validation=questions(1))
    assert sy.train(model, tokenizer, data, objective="choices", batch_size=1).metrics["step"] == 3
