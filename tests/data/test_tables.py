"""Tables and columns as pandas, spreadsheets and people write them."""

import json

import openpyxl
import pandas as pd
import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

import steelyard as sy
from steelyard.data.rows.python_repr import parse_repr

CHAT = {
    "prompt": [{"role": "user", "content": 'It\'s "one"\n'}] * 2,
    "completion": [{"role": "assistant", "content": "Z"}],
}
QUESTION = {"question": "Which?", "choices": ["one", "it's two", "three"], "answer": 1}
WRITERS = [
    lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
    lambda rows, path: Dataset.from_list(rows).to_csv(path),
]


@pytest.mark.parametrize("write", WRITERS, ids=["pandas", "datasets"])
def test_lists_that_were_printed_into_cells(write, model, tokenizer, tmp_path):
    write([CHAT], tmp_path / "a.csv")
    assert sy.encode(tmp_path / "a.csv", tokenizer) == sy.encode([CHAT], tokenizer)
    write([QUESTION], tmp_path / "b.csv")
    assert sy.score_choices(model, tokenizer, tmp_path / "b.csv") == sy.score_choices(model, tokenizer, [QUESTION])


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()


@given(st.lists(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8)))
def test_any_printed_list_is_read_back(value):
    assert parse_repr(repr(value)) == value


def test_an_answer_that_looks_like_a_list_stays_text(tokenizer):
    (example,) = sy.encode([{"prompt": "Q", "completion": "['a', 'b']"}], tokenizer)
    assert tokenizer.decode(example.tokens) == "<s>Q['a', 'b']</s>"


def test_a_list_for_each_column_and_a_single_row_with_lists(read, tokenizer):
    templates = {"prompt": "{q}", "completion": " {a}"}
    expected = sy.encode([{"q": "Q", "a": "Y"}, {"q": "R", "a": "Z"}], tokenizer, **templates)
    assert read("a.json", '{"q": ["Q", "R"], "a": ["Y", "Z"]}', **templates) == expected
    for row in ({"input_ids": [5, 6], "labels": [5, 6]}, {"pieces": ["a", "b"]}, CHAT | {"prompt": CHAT["prompt"][:1]}):
        assert read("a.json", json.dumps(row)) == sy.encode([row], tokenizer)


@pytest.mark.parametrize(
    ("name", "content", "settings", "rows"),
    [
        ("a.csv", "text,prompt,completion\nOne.,,\n,Q,Z\n", {}, [{"text": "One."}, {"prompt": "Q", "completion": "Z"}]),
        ("a.tsv", "text\nOne, two\nThree, four\n", {}, [{"text": "One, two"}, {"text": "Three, four"}]),
        ("a.csv", "text\nOne; two\nThree; four\n", {}, [{"text": "One; two"}, {"text": "Three; four"}]),
        ("a.tsv", "One, or two.\nThree, four\n", {}, [{"text": "One, or two."}, {"text": "Three, four"}]),
        (
            "a.txt",
            "Mind these: speed, text, cost\nA, b, c\n",
            {},
            [{"text": "Mind these: speed, text, cost"}, {"text": "A, b, c"}],
        ),
        ("a.tsv", "Yes, please\nNo, thanks\n", {}, [{"text": "Yes, please"}, {"text": "No, thanks"}]),
        (
            "a.csv",
            "Why?,Y\nWhat is this?,text\n",
            {},
            [{"prompt": "Why?", "completion": "Y"}, {"prompt": "What is this?", "completion": "text"}],
        ),
        (
            "a.csv",
            "prompt,completion,weight\nQ,Y,2\nTotal,5,\nR,Z,3\nTotal:,,5.00\n",
            {},
            [
                {"prompt": "Q", "completion": "Y", "weight": 2},
                {"prompt": "Total", "completion": "5"},
                {"prompt": "R", "completion": "Z", "weight": 3},
            ],
        ),
        ("a.txt", "id,text\n1,One\n", {}, [{"id": "1", "text": "One"}]),
        (
            "a.csv",
            "Why?,Y\nHow?,Z\n",
            {},
            [{"prompt": "Why?", "completion": "Y"}, {"prompt": "How?", "completion": "Z"}],
        ),
        (
            "a.csv",
            "cat;2\ndog;3\n",
            {"columns": "text,weight"},
            [{"text": "cat", "weight": 2}, {"text": "dog", "weight": 3}],
        ),
        (
            "a.csv",
            "text,weight\ncat\t,2,\ndog,0.5",
            {},
            [{"text": "cat\t", "weight": 2}, {"text": "dog", "weight": 0.5}],
        ),
    ],
)
def test_a_table_is_read_as_it_was_meant(name, content, settings, rows, read, tokenizer):
    expected = [(example.tokens, example.weights) for example in sy.encode(rows, tokenizer)]
    assert [(example.tokens, example.weights) for example in read(name, content, **settings)] == expected


def test_a_guess_at_missing_names_or_cells_is_said(read, caplog):
    read("a.csv", "Why?,Y\n")
    assert "seems to have no header, so its columns are read as prompt, completion" in caplog.text
    read("a.csv", "prompt,completion,weight\nQ,Y\nR,Z,2\n")
    assert "fewer cells than the header" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prompt,completion,weight,negative\nQ,Y,1,true\nR,Bad ans", "line 3: the file ends after 2 .* cut off"),
        ("text\tweight\na\t2,5\nb\t1.250\n", r"decimal comma in '2,5' .*line 2.*'1.250' .*line 3"),
        ("text\tloss_weight\nb\t1.250\na\t2,5\n", "one decimal mark"),
    ],
)
def test_a_table_that_reads_two_ways_is_refused(content, message, read):
    with pytest.raises(sy.SteelyardError, match=message):
        read("a.csv", content)


def test_the_sheets_of_a_workbook(tokenizer, tmp_path, caplog):
    workbook = openpyxl.Workbook()
    for title, answer in (("first", 4), ("second", 0.1 + 0.2)):
        sheet = workbook.create_sheet(title)
        sheet.append(["prompt", "completion"])
        sheet.append(["Q", answer])
    path = tmp_path / "a.xlsx"
    workbook.save(path)
    assert sy.encode(path, tokenizer) == sy.encode([{"prompt": "Q", "completion": "4"}], tokenizer)
    assert "only the sheet 'first' is read" in caplog.text
    assert sy.encode(path, tokenizer, subset="second") == sy.encode([{"prompt": "Q", "completion": "0.3"}], tokenizer)


@pytest.mark.parametrize(
    "header", ["question,A,B,C,D,answer\n", "question,option_1,option_2,option_3,option_4,answer\n", ""]
)
def test_a_column_for_each_choice(header, model, tokenizer, tmp_path):
    (tmp_path / "a.csv").write_text(f"{header}Which?,one,it's two,three,,B\n")
    assert sy.evaluate(model, tokenizer, {"a": tmp_path / "a.csv"}) == sy.evaluate(model, tokenizer, {"a": [QUESTION]})


def test_columns_that_a_template_uses_are_no_choices(model, tokenizer):
    rows = [{"question": "sum", "a": "1", "b": "2", "c": "3"}]
    assert "a/loss" in sy.evaluate(model, tokenizer, {"a": rows}, prompt="{a} + {b} =", completion=" {c}")


@pytest.mark.parametrize("skip", [False, True])
def test_answers_and_labels_that_count_from_1(skip, model, tokenizer):
    def quiz(first):
        return {"a": [QUESTION | {"answer": first + index} for index in (0, 2, 2)]}

    with pytest.raises(sy.SteelyardError, match=r"seem to count from 1\. Set count_from to 1"):
        sy.evaluate(model, tokenizer, quiz(1), skip_bad_rows=skip)
    assert sy.evaluate(model, tokenizer, quiz(1), count_from=1) == sy.evaluate(model, tokenizer, quiz(0))
    rows = [{"text": "Q", "label": 1}, {"text": "R", "label": [2]}]
    settings = {"prompt": "{text}", "label_column": "label"}
    with pytest.raises(sy.SteelyardError, match="seem to count from 1"):
        sy.encode(rows, tokenizer, label_names="Y,Z", skip_bad_rows=skip, **settings)
    examples = sy.encode(rows, tokenizer, label_names="Y,Z", count_from=1, **settings)
    assert [tokenizer.decode(example.tokens[1:-1]) for example in examples] == ["Q Y", "R Z"]


def test_two_spaces_before_an_answer_are_named(model, tokenizer, caplog):
    sy.score_choices(model, tokenizer, [{"query": "It is ", "choices": ["one", "two"]}])
    assert "two spaces before each choice" in caplog.text
    sy.encode([{"text": "Q", "label": "Z"}], tokenizer, prompt="{text} ", label_column="label")
    assert "prompt ends in a space" in caplog.text


def test_a_columns_name_without_braces_is_not_trained_as_text(tokenizer, caplog):
    rows = [{"question": "Why?", "answer": "Because."}]
    with pytest.raises(sy.SteelyardError, match=r"put it in braces: ' \{answer\}'"):
        sy.encode(rows, tokenizer, prompt="{question}", completion=" answer")
    sy.encode(rows, tokenizer, prompt="{question}", completion=" yes")
    assert "all rows are alike" not in caplog.text
    sy.encode(rows, tokenizer, prompt="Question", completion="Answer")
    assert "all rows are alike" in caplog.text
