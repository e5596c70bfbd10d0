"""What people read: JSON, errors and warnings."""

import json
import pickle
import sys
import unicodedata

import pytest
import regex

import steelyard as sy
from steelyard.fileio import json_line
from steelyard.logging import CachedResult, about_set, recording_warnings, run_scope, warn, warn_once

ROWS = [{"prompt": "one", "completion": " two"}]


def test_json_escapes_every_control_character_and_keeps_the_value():
    characters = map(chr, range(sys.maxunicode + 1))
    controls = "".join(regex.findall(r"[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]", "".join(characters)))
    record = {controls: ["\\" + character for character in controls]}
    line = json_line(record)
    assert line[:-1].isascii()
    assert line[:-1].isprintable()
    assert json.loads(line) == record


def test_json_leaves_the_text_of_any_language_readable():
    text = "ёж 猫 שלום می\u200cروم"
    assert text in json_line({"text": text})


def test_the_commands_write_no_control_characters(command, model_folder, jsonl, tmp_path):
    prompt = "one\x85\x9d\x7f\u2067two"
    flags = ["--model", model_folder, "--data", jsonl([{"prompt": prompt, "completion": " three", "id": "\x90"}])]
    inspected = command("inspect", *flags, "--json")[1]
    predicted = command("predict", *flags, "--max-new-tokens", 2)[1]
    command("predict", *flags, "--max-new-tokens", 2, "--out", tmp_path / "out.jsonl")
    written = (tmp_path / "out.jsonl").read_text(encoding="utf-8")
    for output in (inspected, predicted, written):
        assert "\\u0090" in output
        assert not [character for character in output[:-1] if unicodedata.category(character) in ("Cc", "Cf")]
    assert json.loads(predicted)["prompt"] == prompt


def test_an_error_is_escaped_once_and_keeps_its_lines():
    error = sy.SteelyardError("a\x1b[2J\u202e\r in C:\\data\n  é")
    expected = "a\\x1b[2J\\u202e\\r in C:\\data\n  é"
    assert str(error) == expected
    assert str(pickle.loads(pickle.dumps(error))) == expected
    assert str(sy.SteelyardError(f"Outer: {error}")) == f"Outer: {expected}"


def test_a_columns_name_is_escaped_in_python_and_by_the_command(model, tokenizer, command, model_folder, jsonl):
    rows = [{"bell\x07": None}]
    with pytest.raises(sy.SteelyardError, match=r"(?s)Evaluation set val: .*bell\\x07") as raised:
        sy.evaluate(model, tokenizer, {"val": rows})
    assert "\x07" not in str(raised.value)
    assert "bell\\x07" in command("inspect", "--model", model_folder, "--data", jsonl(rows))[2]


def test_only_records_from_outside_a_set_get_its_label(warned, caplog):
    inner = []
    with about_set("Training set web"), recording_warnings(inner):
        warn("A row is long.")
    warn("The run is short.")
    assert inner == ["A row is long."]
    assert warned == caplog.messages == ["Training set web: A row is long.", "The run is short."]


def test_a_warning_that_comes_once_comes_once_for_each_set(caplog):
    with run_scope():
        for name in ("a", "b", "a"):
            inner = []
            with about_set(f"Set {name}"), recording_warnings(inner):
                warn_once("A row is long.")
            assert inner == ["A row is long."]
    assert caplog.messages == ["Set a: A row is long.", "Set b: A row is long."]


@pytest.mark.parametrize(
    ("message", "is_labelled"),
    [
        ("Evaluation set text has 2 rows with no weight.", False),
        ("text has 2 rows with no reference.", False),
        ("The rule matches no weighted text.", True),
        ("Evaluation set texts has 2 rows with no weight.", True),
    ],
)
def test_a_set_is_not_named_twice(message, is_labelled, warned):
    with about_set("Evaluation set text"):
        warn(message)
    label = "Evaluation set text: " if is_labelled else ""
    assert warned == [label + message]


def test_a_result_that_sets_share_warns_once_and_names_none(caplog):
    with run_scope():
        with about_set("Set a"):
            result = CachedResult(lambda: warn_once("The model is slow."))
        with about_set("Set b"):
            result.get()
    assert caplog.messages == ["The model is slow."]


def test_sets_that_read_one_file_are_each_named_also_from_the_cache(model, tokenizer, jsonl, caplog):
    path = jsonl(ROWS)
    for names in (["near", "far"], ["later"]):
        caplog.clear()
        sy.evaluate(model, tokenizer, dict.fromkeys(names, path), weight_rules={"zebra": 2})
        labels = [message.partition(": The weight rule")[0] for message in caplog.messages]
        assert labels == [f"Evaluation set {name}" for name in names]


def test_warnings_while_a_set_is_evaluated_name_it_unless_they_are_about_the_model(model, tokenizer, warned):
    model.generation_config.update(max_new_tokens=2, min_new_tokens=2)
    sy.evaluate(model, tokenizer, {"near": ROWS, "far": ROWS}, metrics="rouge")
    starts = [message.partition(":")[0] for message in warned]
    assert starts == ["From the model's generation config", "Evaluation set near", "Evaluation set far"]
