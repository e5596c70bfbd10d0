"""LoRA, added tokens, quantised bases and `export`."""

import copy
import json

import pytest
import torch
from tiny import ENCODER_DECODERS, dense_logprobs, dense_loss, gradients, random_examples, tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import steelyard as sy

ROWS = [{"prompt": "the cat is " * n, "completion": " good <ok>" if n % 2 else " bad"} for n in (1, 2, 5, 3)]
QUIET = {"progress": False, "precision": "fp32"}


@pytest.fixture
def saved(tmp_path, tokenizer):
    def save(family, **overrides):
        tiny_model(family, torch.float32, **overrides).save_pretrained(tmp_path / family)
        tokenizer.save_pretrained(tmp_path / family)
        return tmp_path / family

    return save


@pytest.mark.parametrize("family", ENCODER_DECODERS)
@pytest.mark.partly_slow(quick=2)
def test_adapters_move_in_encoder_and_decoder_under_checkpointing(family, tokenizer):
    settings = {"lora": 2, "max_steps": 2, "activation_checkpointing": True, **QUIET}
    model = sy.train(tiny_model(family, torch.float32), tokenizer, ROWS, **settings).model
    linear = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    assert [name for name in linear if "lora_" not in name and "base_layer" not in name] == ["base_model.model.lm_head"]
    assert [name for name, weight in model.named_parameters() if "lora_B" in name and not weight.any()] == []


def test_names_that_miss_a_stack_are_a_warning_and_those_that_miss_all_an_error(saved, caplog):
    folder = saved("led")
    sy.load(folder, lora=2, lora_targets="q_proj,v_proj")
    assert "misses the whole encoder, whose linear layers are fc1, fc2, key, key_global" in caplog.text
    with pytest.raises(sy.SteelyardError, match=r"no layer is named 'querry'\. Did you mean 'query'"):
        sy.load(folder, lora=2, lora_targets="q_proj,querry")


@pytest.mark.parametrize(
    ("family", "tied", "flags"),
    [
        ("llama", True, []),
        ("llama", False, []),
        ("gpt2", True, []),
        ("bart", True, []),
        ("t5", True, []),
        ("flan-t5", False, []),
        ("llama", True, ["--lora-targets", "q_proj,lm_head"]),
        ("bart", True, ["--lora-targets", "q_proj,lm_head"]),
    ],
)
@pytest.mark.partly_slow(quick=3)
def test_train_merge_and_reload_with_plain_transformers(family, tied, flags, saved, command, jsonl, tmp_path):
    base = saved(family, tie_word_embeddings=tied)
    run = tmp_path / "run"
    merged = tmp_path / "merged"
    flags = [*(flags or ["--add-tokens", "<ok>,<no>"]), "--lora", 2, "--lr", 0.02, "--epochs", 3, "--precision", "fp32"]
    data = jsonl(ROWS)
    assert command("train", "--model", base, "--data", data, "--eval", f"val={data}", "--out", run, *flags)[0] == 0
    assert command("export", "--model", run, "--out", merged)[0] == 0
    model_class = AutoModelForSeq2SeqLM if family in ENCODER_DECODERS else AutoModelForCausalLM
    plain = model_class.from_pretrained(merged)
    adapted, _ = sy.load(run / "model", precision="fp32")
    tokenizer = AutoTokenizer.from_pretrained(merged)
    examples = sy.encode(ROWS, tokenizer, model=plain)
    torch.testing.assert_close(
        dense_logprobs(plain, examples[0]), dense_logprobs(adapted, examples[0]), atol=1e-4, rtol=0
    )
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert dense_loss(plain, examples).item() == pytest.approx(last["val/loss"], rel=1e-4)
    if "--add-tokens" in flags:
        used, unused = plain.get_output_embeddings().weight[tokenizer.convert_tokens_to_ids(["<ok>", "<no>"])]
        assert (used - unused).norm() > 0.1  # both began at the mean of the others


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
@pytest.mark.partly_slow(quick=1)
def test_a_quantised_base_trains_with_evaluation_between_steps(quantize, saved):
    folder = saved("llama", hidden_size=64, intermediate_size=128)
    model, tokenizer = sy.load(folder, quantize=quantize, lora=4, precision="fp32")
    evals = {"val": ROWS, "text": {"data": ROWS, "metrics": "chrf", "max_new_tokens": 3}}
    settings = {"max_steps": 6, "lr": 0.01, "eval_every": 1, "optimizer": "adamw_8bit", **QUIET}
    history = sy.train(model, tokenizer, ROWS, evals=evals, **settings).history
    assert history[-1]["val/loss"] < 0.8 * history[0]["val/loss"]
    assert history[2]["loss"] == pytest.approx(history[1]["val/loss"], rel=1e-2)


def test_4bit_gradients_equal_those_of_its_dequantised_twin_after_an_evaluation(saved):
    from bitsandbytes.functional import dequantize_4bit

    folder = saved("llama", hidden_size=64, intermediate_size=128)
    model, tokenizer = sy.load(folder, quantize="4bit", lora=4, precision="fp32")
    twin, _ = sy.load(folder, lora=4, precision="fp32")
    weights = dict(model.named_parameters())
    for name, weight in twin.named_parameters():
        state = getattr(weights[name], "quant_state", None)
        weight.data = dequantize_4bit(weights[name].data, state) if state else copy.deepcopy(weights[name].data)
    examples = random_examples(0)
    sy.evaluate(model, tokenizer, {"val": examples}, progress=False)
    model(torch.tensor([[5, 6]], device=model.device))  # the user's own pass in eval mode
    actual = gradients(model, sy.loss(model, examples))
    expected = gradients(twin, dense_loss(twin, examples))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def test_what_cannot_be_trained_or_merged_is_refused(model_folder, model, tokenizer, command, tmp_path):
    with pytest.raises(sy.SteelyardError, match="Set lora"):
        sy.train(*sy.load(model_folder, quantize="4bit"), ROWS, **QUIET)
    with pytest.raises(sy.SteelyardError, match="already loaded"):
        sy.train(model, tokenizer, ROWS, quantize="4bit", lora=2, **QUIET)
    status, _, error = command("export", "--model", model_folder, "--best", "--out", tmp_path / "new")
    assert status == 2
    assert "is not a run's folder" in error


@pytest.mark.parametrize("family", ["llama", "flan-t5", "bart"])
def test_added_tokens_leave_the_other_logits_alone(family, saved):
    folder = saved(family, vocab_size=296)
    example = sy.Example([5, 6, 7], [0, 1, 1], [8, 9] if family in ENCODER_DECODERS else None)
    words = ",".join(f"<{number}>" for number in range(20))
    before, _ = sy.load(folder, lora=2, precision="fp32")
    after, _ = sy.load(folder, lora=2, precision="fp32", add_tokens=words)
    assert after.config.vocab_size > 296
    old = dense_logprobs(before, example)[:, :280].log_softmax(-1)
    new = dense_logprobs(after, example)[:, :280].log_softmax(-1)
    torch.testing.assert_close(new, old, atol=1e-5, rtol=0)


def test_added_tokens_are_trained_or_refused_in_whatever_order(model_folder):
    model, tokenizer = sy.load(model_folder, add_tokens="<ok>")
    trained = sy.train(model, tokenizer, ROWS, lora=2, **QUIET).model
    assert any("trainable_tokens" in name for name, weight in trained.named_parameters() if weight.requires_grad)
    with pytest.raises(sy.SteelyardError, match="together with lora"):
        sy.train(*sy.load(model_folder, lora=2), ROWS, add_tokens="<ok>")
    with pytest.raises(sy.SteelyardError, match="out of lora_targets"):
        sy.load(model_folder, lora=2, lora_targets="q_proj,lm_head", add_tokens="<ok>")
