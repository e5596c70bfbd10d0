"""Dataset formats, templates, rules, negative rows and long rows."""

import pickle

import pytest
import torch
from datasets import ClassLabel, Dataset
from hypothesis import given
from hypothesis import strategies as st
from tiny import tiny_model
from tiny_tokenizers import runs, tiny_tokenizer, weighted_runs
from transformers import T5Config

import steelyard as sy
from steelyard.data.readers.mixture import named_sets
from steelyard.data.tokens.limits import max_seq_length


@pytest.fixture
def trained(tokenizer):
    """For each example that the rows make, its weighted runs of text."""
    return lambda *rows, **settings: [weighted_runs(e, tokenizer) for e in sy.encode(rows, tokenizer, **settings)]


def test_other_columns_stay_as_meta_and_a_near_miss_gets_a_warning(tokenizer, caplog):
    (example,) = sy.encode([{"Text": "one", "weight": 2, "id": 7, "wieght": 3, "tags": ["a"]}], tokenizer)
    assert example.meta == {"id": 7, "wieght": 3, "tags": ["a"]}
    assert set(example.weights) == {0, 2}
    assert "'wieght' is not 'weight'" in caplog.text
    assert "'tags'" not in caplog.text


def test_alpaca_is_a_chat_where_there_is_a_template(tokenizer):
    row = {"instruction": "Count", "input": "to two", "output": "one two", "text": "ignored"}
    chat = [{"role": "user", "content": "Count\n\nto two"}, {"role": "assistant", "content": "one two"}]
    assert sy.encode([row], tokenizer) == sy.encode([{"messages": chat, "text": "ignored"}], tokenizer)
    assert runs(sy.encode([row], tiny_tokenizer("bos"))[0], tokenizer) == [
        ("<s>### Instruction:\nCount\n\n### Input:\nto two\n\n### Response:\n", 0),
        ("one two</s>", 1),
    ]


@pytest.mark.parametrize(
    ("extra", "weights"),
    [
        ({}, [0, 1, 1]),
        ({"labels": [-100, -100, -100, 7, -100]}, [0, 0, 1]),
        ({"weights": [9, 1, 2, -3, 9], "weight": 2}, [0, 4, -6]),
        ({"completion_mask": [0, 0, 0, 1, 1], "negative": True}, [0, 0, -1]),
    ],
)
def test_tokenised_rows_lose_their_padding(extra, weights, tokenizer):
    row = {"input_ids": [2, 5, 2, 7, 2], "attention_mask": [0, 1, 1, 1, 0], **extra}
    assert sy.encode([row], tokenizer) == [sy.Example([5, 2, 7], weights)]


@pytest.mark.parametrize("flag", [{"negative": True}, {"negative": "TRUE"}, {"label": False}, {"label": "no"}])
def test_a_negative_row_negates_what_would_have_been_trained(flag, trained):
    assert trained({"prompt": "Answer:", "completion": " no", **flag}, prompt_weight=0.5) == [[(" no", -1)]]


def test_a_class_is_not_taken_for_a_flag(tokenizer):
    (example,) = sy.encode([{"text": "one", "label": 0}], tokenizer)
    assert (min(example.weights), example.meta) == (0, {"label": 0})
    with pytest.raises(sy.SteelyardError, match="unclear whether"):
        sy.encode([{"prompt": "a", "completion": "b", "label": label} for label in (0, 2)], tokenizer)


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "Answer:", "chosen": " the cat is good", "rejected": " the cat is bad"}],
        [
            {"prompt": "Answer:", "completion": " the cat is good", "label": True},
            {"prompt": "Answer: ", "completion": "the cat is bad", "label": False},
        ],
    ],
)
def test_a_rejected_answer_counts_from_where_it_differs(rows, trained):
    assert trained(*rows) == [[(" the cat is good</s>", 1)], [(" bad", -1)]]


def test_it_must_differ_from_every_right_answer_to_its_own_prompt_only(trained):
    answers = [("A:", " one two", True), ("A:", " one two three", False), ("B:", " one", False), ("A:", " no", True)]
    rows = [{"prompt": p, "completion": c, "label": label} for p, c, label in answers]
    assert trained(*rows)[1:3] == [[(" three", -1)], [(" one", -1)]]


def test_preferences_with_the_prompt_inside_them(trained):
    assert trained({"chosen": "the cat is good", "rejected": "the cat is bad"}) == [[(" good</s>", 1)], [(" bad", -1)]]
    chosen = [{"role": "user", "content": "Answer:"}, {"role": "assistant", "content": "the cat is good"}]
    rejected = [{"role": "user", "content": "Answer:"}, {"role": "assistant", "content": "the cat is bad"}]
    expected = [[("the cat is good<|im_end|>", 1)], [(" bad", -1)]]
    for prompt in ({}, {"prompt": "Answer:"}, {"prompt": chosen[:1]}):
        assert trained({"chosen": chosen, "rejected": rejected, **prompt}) == expected


def test_templates_reach_into_rows(tokenizer):
    row = {"doc": {"lines": ["one ", "two"]}, "refs": ["three", "x"], "n": 7, "Best Label": 1, "weight": "heavy"}
    templates = {"prompt": "{{{doc.lines}}} {refs[0]} {n} {weight}:", "completion": " {best label}"}
    (example,) = sy.encode([row], tokenizer, **templates, prompt_weight=0.25, label_names={"Best Label": ["no", "yes"]})
    assert runs(example, tokenizer) == [("<s>", 0), ("{one two} three 7 heavy:", 0.25), (" yes</s>", 1)]


def test_a_datasets_class_labels_have_names_and_minus_one_is_none(tokenizer):
    data = Dataset.from_dict({"q": ["a", "b"], "label": [1, -1]}).cast_column("label", ClassLabel(names=["no", "yes"]))
    with pytest.raises(sy.SteelyardError, match="row 1: label is -1, which means that the row has no label"):
        sy.encode(data, tokenizer, prompt="{q}", label_column="label")
    (example,) = sy.encode(data, tokenizer, prompt="{q}", completion=" {label}", skip_bad_rows=True)
    assert weighted_runs(example, tokenizer) == [(" yes</s>", 1)]


def test_rules_and_spans_multiply_weighted_text_only(trained, caplog):
    row = {"prompt": "the cat is", "completion": " one cat two", "weight": 2}
    rules = {" cat": 3, " two$": 0, "absent": 5}
    assert trained(row, weight_rules=rules) == [[(" one", 2), (" cat", 6)]]
    assert "'absent' matches no weighted text" in caplog.text
    assert trained(row | {"spans": [{"start": 5, "end": 8, "weight": -1}]}) == [
        [(" one", 2), (" cat", -2), (" two</s>", 2)]
    ]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"question": "a", "answer": "b"}, {}, "prompt='{question}', completion=' {answer}'"),
        ({"mesages": []}, {}, "Did you mean 'messages'"),
        ({"text": None}, {}, "text is missing or null"),
        ({"text": 7}, {}, "text is 7"),
        ({"text": "a\ud83d"}, {}, "surrogate"),
        ({"text": "a", "negative": "perhaps"}, {}, "negative is 'perhaps'"),
        ({"text": "a", "weight": "1,000"}, {}, "decimals or thousands"),
        ({"text": "a", "weight": float("inf")}, {}, "finite"),
        ({"text": "a", "spans": [[0, 9, 2]]}, {}, "a text of 1 characters"),
        ({"pieces": [{"text": "a", "wieght": 0}]}, {}, "Did you mean 'weight'"),
        ({"pieces": "a"}, {}, "Give a list"),
        ({"prompt": "a", "chosen": "b"}, {}, "rejected is missing"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, {}, "unshifted"),
        ({"input_ids": [1, 2], "weights": [1]}, {}, "1 items for 2 input_ids"),
        ({"input_ids": [1, 5000]}, {}, "holds 5000"),
        ({"input_ids": [1, -1]}, {}, "input_ids holds -1"),
        ({"input_ids": [5, 6], "labels": [5, -1]}, {"model": T5Config()}, "labels holds -1"),
        ({"input_ids": [5, -1], "labels": [5, 6]}, {"model": T5Config()}, "input_ids holds -1"),
        ({"hyp": "a"}, {"completion": "{hypo}"}, "Did you mean 'hyp'"),
        ({"a": "b"}, {"completion": "{a.__class__}"}, "has no '__class__'"),
        ({"a": None}, {"completion": "{a}"}, "a is missing or null"),
        ({"a": "b"}, {"completion": "{a"}, "names no column"),
        ({"a": "b"}, {"prompt": "{a}"}, "Set completion"),
        ({"text": "a"}, {"weight_rules": ["(=2"]}, "regular expression"),
        ({"text": "a"}, {"max_lenght": 5}, "Did you mean 'max_length'"),
    ],
)
def test_a_fault_is_named_with_its_remedy(row, settings, message, tokenizer):
    with pytest.raises(sy.SteelyardError) as caught:
        sy.encode([row], tokenizer, **settings)
    assert message in str(caught.value)


LONG = {"prompt": " one" * 200, "completion": " yes two three"}


def test_a_long_prompt_is_cut_and_the_answer_kept(tokenizer, caplog):
    (example,) = sy.encode([LONG], tokenizer, max_length=64)
    whole = sy.encode([LONG], tokenizer)[0]
    assert example == sy.Example([1, *whole.tokens[-63:]], [0, *whole.weights[-63:]])
    assert "1 row over 64 tokens: cut at the start of the prompt" in caplog.text


def test_the_other_policies(tokenizer, caplog):
    rows = [{"text": " one" * 200}, {"text": "two"}]
    cut = sy.encode(rows, tokenizer, max_length=64, long_rows="cut_end")[0]
    assert cut.tokens == sy.encode(rows, tokenizer)[0].tokens[:64]
    assert len(sy.encode(rows, tokenizer, max_length=64, long_rows="drop")) == 1
    assert "1 row over 64 tokens: dropped" in caplog.text
    for policy in ("error", "cut_prompt"):
        with pytest.raises(sy.SteelyardError, match=r"row 0: .*max_length"):
            sy.encode(rows, tokenizer, max_length=64, long_rows=policy)
    with pytest.raises(sy.SteelyardError, match="Every row is longer"):
        sy.encode(rows[:1], tokenizer, max_length=64, long_rows="drop")


@given(
    st.lists(st.sampled_from([0, 0, 0, 1, -2]), min_size=1, max_size=60),
    st.integers(3, 20),
    st.sampled_from(["auto", "split"]),
    st.sampled_from([1, 9]),
)
def test_no_weighted_token_is_lost_or_doubled(weights, limit, policy, first):
    tokens = [first, *range(10, 10 + len(weights))]
    weights = [0, *weights]
    parts = sy.encode([{"input_ids": tokens, "weights": weights}], tiny_tokenizer(), max_length=limit, long_rows=policy)
    assert all(len(part.tokens) <= limit and part.weights[0] == 0 for part in parts)

    def targets(tokens, weights):
        return [read for read in zip(tokens, tokens[1:], weights[1:], strict=False) if read[2]]

    assert [read for part in parts for read in targets(part.tokens, part.weights)] == targets(tokens, weights)


def test_the_model_gives_the_limit(tokenizer):
    model = tiny_model("gpt2", n_positions=32)
    assert len(sy.encode([LONG], tokenizer, model=model)[0].tokens) == 32
    with pytest.raises(sy.SteelyardError, match="the model has 32 positions"):
        sy.encode([LONG], tokenizer, model=model, max_length=64)


def test_examples_render_as_text_in_a_notebook_and_pickle_without_the_tokenizer(tokenizer):
    examples = sy.encode([{"prompt": "<b>", "completion": " yes"}], tokenizer)
    html = examples._repr_html_()
    assert "> yes<" in html
    assert "<b>" not in html
    assert len(pickle.dumps(examples[0])) < 500
    assert pickle.loads(pickle.dumps(examples)) == examples


def test_templates_leave_flags_and_pairs_at_work(trained):
    assert trained({"prompt": "one", "completion": " no", "label": False}, prompt="Q: {prompt}") == [[(" no", -1)]]
    pair = {"q": "one", "chosen": " yes", "rejected": " no"}
    assert trained(pair, prompt="{q}:") == [[(" yes</s>", 1)], [(" no", -1)]]


def test_a_pairs_prompt_is_found_or_a_warning_says_that_it_is_missing(tokenizer, caplog):
    pair = {"chosen": " yes", "rejected": " no"}
    assert sy.encode([pair | {"question": "one"}], tokenizer) == sy.encode([pair | {"prompt": "one"}], tokenizer)
    sy.encode([pair | {"asked": "one"}], tokenizer)
    assert "have no prompt" in caplog.text


def test_shared_tokens_are_masked_for_negative_pieces_and_for_a_pair_that_is_split(trained):
    rows = [{"pieces": [["A:", 0], [f" the cat is {word}", weight]]} for word, weight in (("good", 1), ("bad", -1))]
    assert trained(*rows)[1] == [(" bad", -1)]
    pair = {"prompt": "A:", "chosen": " one" * 40 + " yes", "rejected": " one" * 40 + " no"}
    assert [run for example in trained(pair, max_length=16) for run in example if run[1] < 0] == [(" no", -1)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "one</s>\n"}, [("one</s>", 1)]),
        (
            {"prompt": "a", "completion": '[{"role": "user", "content": "b"}]'},
            [('[{"role": "user", "content": "b"}]</s>', 1)],
        ),
        ({"messages": [{"role": "user", "content": "one"}], "completion": "yes<|im_end|>"}, [("yes<|im_end|>", 1)]),
        ({"messages": [{"role": "assistant", "content": "one", "train": False}]}, []),
        ({"input_ids": [1, 3, 50, 4, 2], "loss_mask": [0, 0, 1, 1, 1], "negative": True}, [("N", -1)]),
    ],
)
def test_fields_that_are_easily_misread(row, expected, trained):
    assert trained(row) == [expected]


def test_a_field_that_the_format_does_not_use_gets_a_warning(trained, caplog):
    trained({"prompt": "one", "text": "two"})
    assert "'prompt' does not apply to this format" in caplog.text
    with pytest.raises(sy.SteelyardError, match="no template uses"):
        trained({"gold": 1}, completion=" {gold}", label_names=["no", "yes"])


def test_max_seq_length_is_found_without_walking_the_layers():
    model = tiny_model()
    assert max_seq_length(model) is None
    model.max_seq_length = 64
    model.model.max_seq_length = 48
    layer = model.model.layers[0]
    layer.get_input_embeddings = model.get_input_embeddings
    layer.max_seq_length = 8  # A walk through the layers would find this.
    assert max_seq_length(model) == 48
    assert max_seq_length(torch.nn.Sequential(torch.nn.Sequential(model))) == 48


def test_a_named_set_may_list_globs_but_not_texts(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text('{"text": "one"}')
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    data = {"glob": [str(tmp_path / "*.jsonl")], "home": ["~/a.jsonl"]}
    assert named_sets(data) == data
    for text in ("what is 2*3?", "猫" * 200):  # the second has too many bytes for a file's name
        with pytest.raises(sy.SteelyardError, match="A dict as data maps names to sets"):
            named_sets({"text": [text]})
