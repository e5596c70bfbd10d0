"""Unsloth's own CPU back end gives the losses, gradients and texts of the plain model. Run `make test-unsloth`."""

import copy
import re

import pytest
import torch
from hf_ranks import QUIZ, TEXTS, Gradients, arguments, assert_steps, logged, step_with_evaluation
from objective_formulas import PAIRS
from paths import ROOT
from peft import get_peft_model
from tiny import assert_same_gradients, dense_loss, gradients, random_examples, tiny_model
from tiny_tokenizers import CHATML, tiny_tokenizer
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer
from unsloth import FastLanguageModel

import steelyard as sy
from steelyard.hf import WeightedLossMixin
from steelyard.model.forward.fast_paths import fast_paths_for

PROMPTS = ["one two three the cat is", "one two three the football is good", "one two three", "no"]
LONG = {"prompt": " the cat is bad" * 20, "completion": " yes"}


@pytest.fixture
def load(tmp_path):
    """Gives Unsloth's model with an adapter that has learnt something, its tokenizer, and the same without Unsloth."""

    def load(family="llama", dtype=torch.float32, load_in_4bit=False, **lora):
        plain = tiny_model(family, torch.float32)
        folder = tmp_path / family
        plain.save_pretrained(folder)
        tiny_tokenizer("bos", CHATML).save_pretrained(folder)
        options = {"max_seq_length": 48, "dtype": dtype, "load_in_4bit": load_in_4bit}
        model, tokenizer = FastLanguageModel.from_pretrained(str(folder), **options)
        model = FastLanguageModel.get_peft_model(model, r=4, **lora)
        # Both matrices are drawn here, since Unsloth's own draw depends on the adapters that it made before.
        torch.manual_seed(0)
        for name, parameter in model.named_parameters():
            if "lora_A" in name:
                torch.nn.init.normal_(parameter, std=0.1)
            elif "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.05)
        plain = get_peft_model(plain, copy.deepcopy(model.peft_config["default"]))
        plain.load_state_dict({name: p for name, p in model.state_dict().items() if "lora" in name}, strict=False)
        return model, tokenizer, plain.eval()

    return load


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [("llama", torch.float32, 1e-4), ("qwen3", torch.float32, 1e-4), ("llama", torch.bfloat16, 0.1)],
    ids=str,
)
def test_loss_and_gradients_of_more_tokens_than_max_seq_length(family, dtype, tolerance, load, warned):
    model, _, plain = load(family, dtype)
    examples = random_examples(0)
    actual = sy.loss(model, examples)
    expected = dense_loss(plain.double(), examples)
    assert actual.item() == pytest.approx(expected.item(), rel=tolerance / 10)
    assert_same_gradients(gradients(model, actual), gradients(plain, expected), tolerance)
    paths = fast_paths_for(model)
    assert (paths.packing.layout, paths.head) == ("tree", "linear")
    assert warned == []


def test_loss_and_gradients_on_4_bit_weights(load, monkeypatch):
    monkeypatch.setenv("UNSLOTH_CPU_LOAD_IN_4BIT", "1")  # Otherwise it loads 16 bits, which are faster on a CPU.
    model, _, _ = load(load_in_4bit=True)
    examples = random_examples(0)
    assert any(type(module).__name__ == "Linear4bit" for module in model.modules())
    actual = gradients(model, sy.loss(model, examples))
    assert_same_gradients(actual, gradients(model, dense_loss(model, examples)), 1e-4)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({"precision": "fp32"}, 1e-4), ({"precision": "bf16"}, 0.05), ({"objective": "dpo"}, 1e-4)],
)
def test_train(settings, tolerance, load):
    model, tokenizer, plain = load()
    settings = {"batch_size": 2, "lr": 1e-3, "warmup": 0, "precision": "fp32", "evals": {"a": TEXTS[:3]}} | settings
    actual = sy.train(model, tokenizer, PAIRS, **settings).history
    expected = sy.train(plain, tokenizer, PAIRS, **settings | {"precision": "fp32"}).history
    for name in ("loss", "grad_norm", "a/loss"):
        actual_values = [line[name] for line in actual if name in line]
        expected_values = [line[name] for line in expected if name in line]
        assert actual_values
        assert actual_values == pytest.approx(expected_values, rel=tolerance)


def test_a_run_saves_an_adapter_that_exports_for_plain_transformers(load, command, tmp_path):
    model, tokenizer, _ = load()
    examples = random_examples(0)
    sy.train(model, tokenizer, examples, lr=1e-2, precision="fp32", out=tmp_path / "run")
    assert command("export", tmp_path / "run", "--out", tmp_path / "exported")[0] == 0
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert dense_loss(exported, examples).item() == pytest.approx(sy.loss(model, examples).item(), rel=1e-5)


def test_evaluate(load):
    model, tokenizer, plain = load()
    evals = {"text": TEXTS[:3], "quiz": QUIZ, "rows": random_examples(0)}
    actual = sy.evaluate(model, tokenizer, evals, progress=False)
    expected = sy.evaluate(plain, tokenizer, evals, progress=False)
    for name in ("text/loss", "rows/loss", "quiz/acc"):
        assert actual[name] == pytest.approx(expected[name], rel=1e-5)
    assert model.training


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize("for_inference", [False, True])
def test_generate(for_inference, num_beams, load, warned):
    model, tokenizer, plain = load()
    if for_inference:
        FastLanguageModel.for_inference(model)
    settings = {"max_new_tokens": 6, "num_beams": num_beams}
    # Steelyard also stops at the chat template's end marker.
    plain.generation_config.eos_token_id = [tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    for prompts in (PROMPTS, [f"{'the cat is good ' * 3}{prompt}" for prompt in PROMPTS]):
        expected = []
        for prompt in prompts:
            tokens = tokenizer(prompt, return_tensors="pt").input_ids
            output = plain.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **settings)
            expected.append(tokenizer.decode(output[0, tokens.shape[1] :], skip_special_tokens=True))
        assert sy.generate(model, tokenizer, prompts, **settings) == expected
    assert not warned


def test_max_seq_length_limits_the_rows(load):
    model, tokenizer, _ = load()
    assert list(sy.encode([LONG], tokenizer, model=model)) == list(sy.encode([LONG], tokenizer, max_length=48))


def test_the_trainer_and_its_callback(load, tmp_path):
    model, tokenizer, plain = load()
    examples = random_examples(0, count=4)
    step, evaluated_loss = step_with_evaluation(tmp_path, model, tokenizer, examples)
    assert_steps(step, plain, [examples])
    loss = sy.evaluate(plain, tokenizer, {"rows": examples}, progress=False)["rows/loss"]
    assert evaluated_loss == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize("packing", [False, True])
def test_the_mixin_on_unsloths_sft_trainer(packing, load, tmp_path, caplog):
    assert "unsloth" in SFTTrainer.__module__
    model, tokenizer, plain = load()
    seen = Gradients()
    rows = [{"body": "the cat is good " * 9, "weight": 3}, {"body": "one two"}]
    args = arguments(tmp_path, SFTConfig, learning_rate=0.0, max_grad_norm=0.0, packing=packing)
    keywords = {"tokenizer": tokenizer, "dataset_text_field": "body", "max_seq_length": 16, "callbacks": [seen]}

    class Mine(WeightedLossMixin, SFTTrainer):
        pass

    trainer = Mine(model, args, train_dataset=rows, **keywords)
    trainer.train()
    examples = sy.encode(rows, tokenizer, completion="{body}", max_length=16, long_rows="cut_end")
    assert_steps((list(logged(trainer).values()), seen.steps), plain, [examples])
    assert "will not be called" not in caplog.text


def test_the_manuals_code_teaches_a_real_model():
    page = (ROOT / "docs/reference/unsloth.md").read_text(encoding="utf-8")
    variables = {}
    exec("".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)), variables)
    assert variables["answers"] == [" It leaves at dawn."]
