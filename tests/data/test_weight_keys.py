"""The keys that weight a row, a message or a piece are followed or named in a warning, and never ignored."""

import re

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset
from tiny_tokenizers import tiny_tokenizer, weighted_runs

import steelyard as sy

END = "<|im_end|>"
MARKS = [
    *(({key: False}, 0) for key in ("train", "Train", "training", "loss", "LOSS", "loss_mask")),
    *(({key: 0.5}, 0.5) for key in ("weight", "Weight", "loss_weight", "loss_scale")),
    *(({key: True}, -1) for key in ("negative", "Negative", "negative_mask", "is_negative")),
    *(({key: False}, -1) for key in ("label", "Label", "kto_tag")),
    ({"weight": 2, "negative": "TRUE"}, -2),
    ({"negative": torch.tensor(1.0)}, -1),
    ({"negative": torch.tensor([True])}, -1),
    ({"label": np.False_}, -1),
    ({"weight": torch.tensor(3)}, 3),
    ({"train": True, "label": True, "negative": False}, 1),
]


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def trained(row, tokenizer, **settings):
    return weighted_runs(sy.encode([row], tokenizer, **settings)[0], tokenizer)


@pytest.mark.parametrize(("mark", "weight"), MARKS, ids=str)
def test_a_mark_works_at_every_level(mark, weight, tokenizer, caplog):
    rows = [
        {"prompt": "Q", "completion": "Z", **mark},
        {"messages": [user("Q"), reply("Z")], **mark},
        {"messages": [user("Q"), reply("Z", **mark)]},
        {"messages": [user("Q"), reply([{"text": "Z", **mark}])]},
        {"pieces": [{"text": "Q", "weight": 0}, {"text": "Z", **mark}]},
        {"input_ids": tokenizer.encode("Z"), **mark},
    ]
    (token,) = tokenizer.encode("Z", add_special_tokens=False)
    for row in rows:
        (example,) = sy.encode([row], tokenizer)
        assert (example.weights[example.tokens.index(token)], example.meta) == (weight, {}), row
    assert "has no effect" not in caplog.text


def test_other_tools_masks_within_a_row(tokenizer):
    turns = [user("Q"), reply("no"), user("R"), reply("yes")]
    assert trained({"messages": turns, "loss_mask": [0, 0, 0, 1]}, tokenizer) == [(f"yes{END}", 1)]
    with pytest.raises(sy.SteelyardError, match="loss_mask has 2 items for 4 messages"):
        trained({"messages": turns, "loss_mask": [0, 1]}, tokenizer)
    detail = [{"begin_offset": 0, "end_offset": 0, "train": False}, {"begin_offset": 1, "end_offset": 1, "train": True}]
    assert trained({"messages": [user("Q"), reply("XYZ", train_detail=detail)]}, tokenizer) == [("Y", 1)]
    segments = [{"label": False, "text": "Q"}, {"label": True, "text": "Z"}]
    assert trained({"segments": segments}, tokenizer) == [("Z</s>", 1)]
    assert trained({"messages": [user("Q", train=True), reply("Z", train=False)]}, tokenizer) == [("Q", 1)]


def test_a_negative_mask_for_each_token_of_padded_tensors(tokenizer):
    def row(mask, **more):
        return {"input_ids": torch.tensor([[1, 50, 51, 52, 2, 2, 2]]), "negative_mask": torch.tensor(mask), **more}

    attention = {"attention_mask": torch.tensor([[1, 1, 1, 1, 1, 0, 0]])}
    assert sy.encode([row([0, 0, 1, 0, 0, 0, 0], **attention)], tokenizer)[0].weights == [0, 1, -1, 1, 1]
    for mask in (1.0, [1] * 7):
        assert sy.encode([row(mask, **attention)], tokenizer)[0].weights == [0, -1, -1, -1, 0]


def test_padding_without_a_mask_is_left_out_with_a_warning(tokenizer, caplog):
    assert sy.encode([{"input_ids": [1, 50, 2]}], tokenizer)[0].tokens == [1, 50, 2]
    assert not caplog.text
    assert sy.encode([{"input_ids": [1, 50, 2, 2, 2]}], tokenizer)[0].tokens == [1, 50, 2]
    assert "Pad tokens" in caplog.text


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [user("Q"), reply("Z", mask=True)]}, "message's field 'mask'"),
        ({"messages": [user("Q"), reply("Z", rating=2)]}, "message's field 'rating'"),
        ({"messages": [user("Q", negative=True), reply("Z")]}, "marked as negative is context"),
        ({"pieces": [{"text": "Z", "label": 0}]}, "piece's field 'label'"),
        *(
            ({"text": "Z", name: 2}, f"column '{name}'")
            for name in ("reward", "lossMask", "sample_weight", "advantages")
        ),
        ({"text": "Z", "loss": 2.3}, "column 'loss'"),
        ({"text": "Z", "negative_mask": [0, 1]}, "column 'negative_mask'"),
        ({"prompt": "Q", "completion": "Z", "rejected_v2": "Y"}, "column 'rejected_v2'"),
        ({"instruction": "Q", "output": "Z", "label": 0}, "label 0 is only kept as meta"),
        ({"prompt": "Q", "completion": "Z", "history": [["a", "b", "c"]]}, "history is only kept as meta"),
        ({"prompt": "Q", "input": "C", "output": "Z"}, "'input' is only kept as meta"),
        ({"prompt": "Q", "completion": "Z", "image_url": "https://example.org/a"}, "field 'image_url'"),
        ({"text": "Z", "image": "a.jpg"}, "field 'image'"),
    ],
)
def test_what_is_not_followed_is_named(row, named, tokenizer, caplog):
    sy.encode([row], tokenizer)
    assert named in caplog.text


TOOLS_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_ordinary_data_gets_no_warning_and_an_unknown_mark_on_a_call_does(caplog):
    tokenizer = tiny_tokenizer("bos", TOOLS_TEMPLATE)
    call = {"id": "c1", "index": 0, "type": "function", "function": {"name": "tide", "arguments": "{}"}}
    result = {"role": "tool", "content": "6", "tool_call_id": 1, "name": "tide"}
    ordinary = {"id": 7, "source": "web", "score": 0.3, "train": "ICE 12", "glossary": "a", "image": "ubuntu"}
    rows = [
        {
            "messages": [
                user("Q", id=3, timestamp=17, turn=1),
                reply("", tool_calls=[call]),
                result,
                reply("Z", refusal=None),
            ],
            **ordinary,
        },
        {"prompt": "Q", "chosen": "Y", "rejected": "Z", "score_rejected": 1, "images": []},
        {"input_ids": [1, 50, 2], "token_type_ids": [0, 0, 0], "special_tokens_mask": [1, 0, 1]},
    ]
    assert sy.encode(rows, tokenizer)[0].meta == ordinary
    assert not caplog.text
    sy.encode([{"messages": [user("Q"), reply("", tool_calls=[call | {"reward": 2}])]}], tokenizer)
    assert "tool call's field 'reward'" in caplog.text


@pytest.mark.parametrize("mark", [{"label": False}, {"negative": True}, {"kto_tag": False}])
def test_a_bad_conversation_is_negative_in_its_last_reply(mark, tokenizer):
    turns = [user("Q"), reply("Y"), user("R"), reply("Z")]
    assert trained({"messages": turns, **mark}, tokenizer) == [("Z", -1)]
    assert trained({"instruction": "R", "output": "Z", "history": [["Q", "Y"]], **mark}, tokenizer) == [("Z", -1)]
    assert trained({"prompt": turns[:1], "completion": turns[1:], **mark}, tokenizer) == [("Z", -1)]
    assert trained({"messages": [*turns[:3], reply("Z", train=False)], **mark}, tokenizer) == [("Y", -1)]
    marked = [user("Q"), reply("Y", negative=True), user("R"), reply("Z")]
    assert trained({"messages": marked, **mark}, tokenizer) == [("Y", -1)]


def test_a_class_is_never_a_sign(tokenizer, tmp_path, caplog):
    rows = Dataset.from_list([{"prompt": "Q", "completion": "Z", "label": label} for label in (0, 1)])
    rows = rows.cast_column("label", ClassLabel(names=["sport", "news"]))
    rows.to_parquet(tmp_path / "a.parquet")
    for data in (rows, tmp_path / "a.parquet"):
        assert [(max(e.weights), e.meta) for e in sy.encode(data, tokenizer)] == [(1, {"label": 0}), (1, {"label": 1})]
    assert not caplog.text


def test_functions_and_history_reach_the_prompt_in_training_and_generation(model):
    tokenizer = tiny_tokenizer("bos", TOOLS_TEMPLATE)
    seen = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: seen.append(tokenizer.decode(args[0][0])))
    history = [["EARLIER", "BEFORE"]]
    for row, expected in [
        ({"messages": [user("Q"), reply("Z")], "functions": [{"name": "TIDE"}]}, ["TIDE"]),
        ({"messages": [user("Q"), reply("Z")], "history": history}, history[0]),
        ({"prompt": "Q", "completion": "Z", "history": history}, history[0]),
    ]:
        (example,) = sy.encode([row], tokenizer)
        prompt = tokenizer.decode(example.tokens[: example.weights.index(1)])
        assert all(text in prompt for text in expected)
        sy.generate(model, tokenizer, [row], max_new_tokens=1)
        assert seen[-1] == prompt


@pytest.mark.parametrize("column", ["images", "image", "audios", "videos"])
def test_an_answer_about_an_image_is_refused(column, tokenizer):
    with pytest.raises(sy.SteelyardError, match=f"field '{column}' cannot reach the model"):
        sy.encode([{"messages": [user("What is this?"), reply("Z")], column: ["a.jpg"]}], tokenizer)
    with pytest.raises(sy.SteelyardError, match=f"field '{column}' cannot reach the model"):
        sy.encode([{"messages": [user("What is this?", **{column: ["a.jpg"]}), reply("Z")]}], tokenizer)


PAIR = {"prompt": "Q", "chosen": "Y", "rejected": "Z"}
ANSWERED = {"prompt": "Q", "completion": "4"}


@pytest.mark.parametrize(
    ("row", "meant"),
    [
        *(({"prompt": "Q", name: "4"}, ANSWERED) for name in ("response", "Answer", "output")),
        ({"query": "Q", "response": "4"}, ANSWERED),
        ({"conversation": [{"input": "Q", "output": "Z"}]}, {"messages": [user("Q"), reply("Z")]}),
        ({"conversation": [user("Q"), reply("Z")]}, {"messages": [user("Q"), reply("Z")]}),
        ({"prompt": "Q", "response": "4", "winner": "a", "loser": "b"}, ANSWERED | {"winner": "a", "loser": "b"}),
        ({"prompt": "Q", "completion": 4}, ANSWERED),
        ({"prompt": "Q", "completion": ["4"]}, ANSWERED),
        ({"instruction": "Q", "context": "C", "response": "Z"}, {"instruction": "Q", "input": "C", "output": "Z"}),
        ({"prompt": "Q", "chosen_response": "Y", "rejected_response": "Z"}, PAIR),
        ({"prompt": "Q", "response_chosen": "Y", "response_rejected": "Z"}, PAIR),
        ({"prompt": "Q", "preferred": "Y", "rejected": "Z"}, PAIR),
        ({"question": "Q", "good_answer": "Y", "bad_answer": "Z"}, PAIR),
        ({"query": "Q", "response": "Y", "rejected_response": "Z"}, PAIR),
        (
            {"messages": [user("Q"), reply("Y")], "rejected_response": "Z"},
            {"prompt": [user("Q")], "chosen": [reply("Y")], "rejected": [reply("Z")]},
        ),
    ],
    ids=str,
)
def test_other_names_for_the_same_fields(row, meant, tokenizer, caplog):
    assert sy.encode([row], tokenizer) == sy.encode([meant], tokenizer)
    assert not caplog.text


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"id": 1, "question": "Q", "answer": "Z", "topic": "T"}, "Q Z"),
        ({"prompt": "Q", "model_says": "Z", "row_id": 1}, "Q Z"),
        ({"sentence": "Z"}, "Z"),
        ({"question": "Q", "ideal": "Z", "wrong_answer": "Y"}, "Q Z"),
    ],
)
def test_the_hint_for_unknown_columns_works_when_followed(row, expected, tokenizer):
    with pytest.raises(sy.SteelyardError) as caught:
        sy.encode([row], tokenizer)
    templates = dict(re.findall(r"(\w+)='([^']*)'", str(caught.value)))
    assert tokenizer.decode(sy.encode([row], tokenizer, **templates)[0].tokens, skip_special_tokens=True) == expected


@pytest.mark.parametrize("row", [{"text": "a", "weight": 1e307}, {"pieces": [["a", 1e200]], "weight": 1e100}])
def test_weights_that_would_overflow_a_sum_are_refused(row, tokenizer):
    with pytest.raises(sy.SteelyardError, match=r"1e\+250"):
        sy.encode([row], tokenizer)
    with pytest.raises(sy.SteelyardError, match=r"1e\+250"):
        sy.Example([1, 2], [0, 1e307])


def test_one_weight_under_two_names_counts_once(tokenizer):
    row = {"input_ids": [1, 50, 51], "weights": [0, 2, 3]}
    for more in ({"loss_weight": [0, 2, 3]}, {"weight": ""}):
        assert sy.encode([row | more], tokenizer)[0].weights == [0, 2, 3]
