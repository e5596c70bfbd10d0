"""What a saved model and DoRA need of the loop, of generation and of the fast paths."""

import json

import pytest
import torch
from tiny import random_examples
from transformers import AutoTokenizer

import steelyard as sy
from steelyard.model.forward.fast_paths import faster_ops
from steelyard.settings.fast_paths import switched
from tests.model.loading.test_dora import moved
from tests.report.test_model_card import CHATS, FAST, PLAIN, SHORT, program_of, without_answers


@pytest.mark.parametrize(
    ("rows", "settings", "sentence"),
    [
        (CHATS, {}, "takes a chat"),
        (PLAIN, {}, "with no chat template"),
        ([{"instruction": "one", "input": " two", "output": "three"}], {"chat": False}, "### Response"),
    ],
)
def test_the_card_says_what_the_model_was_trained_on(rows, settings, sentence, model, tokenizer, tmp_path):
    sy.train(model, tokenizer, rows, out=tmp_path / "a", **FAST | SHORT | settings)
    assert sentence in (tmp_path / "a/model/README.md").read_text(encoding="utf-8")
    assert bool(AutoTokenizer.from_pretrained(tmp_path / "a/model").response_template) == (rows is CHATS)
    expected = sy.generate(model, tokenizer, rows[:1], precision="fp32", **SHORT | settings)
    assert [program_of(tmp_path / "a/model")(without_answers(rows)[0])] == expected


def test_the_saved_default_cap_gets_no_note(model, tokenizer, tmp_path, warned):
    model.generation_config.eos_token_id = list(range(299))  # so that it stops at once
    sy.train(model, tokenizer, PLAIN, evals={"v": PLAIN}, metrics="chrf", out=tmp_path / "a", **FAST)
    assert json.loads((tmp_path / "a/model/generation_config.json").read_text())["max_new_tokens"] == 256
    sy.generate(*sy.load(tmp_path / "a/model"), ["one"])
    assert [message for message in warned if "generation config" in message] == []


def test_dora_in_half_precision_computes_as_peft_does(model_folder):
    model = moved(sy.load(model_folder, lora=2, dora=True, precision="bf16")[0])
    tokens = torch.tensor([random_examples(0)[0].tokens])
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(tokens).logits
        with switched({"cpu_matmuls": False}), faster_ops(model, "bf16"):
            torch.testing.assert_close(model(tokens).logits, expected, rtol=0, atol=0)
