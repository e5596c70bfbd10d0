"""DoRA, against plain PEFT."""

import json
import shutil
import sys

import pytest
import torch
from checkpoints import tiny_checkpoint
from peft import LoraConfig, PeftModel, get_peft_model
from processes import on_ranks
from tiny import ENCODER_DECODERS, assert_matches_dense, dense_loss, random_examples, random_pairs, tiny_model
from tiny_tokenizers import tiny_tokenizer
from transformers import AutoModelForCausalLM, TrainingArguments
from trials import ROWS, lines_of, weights_of

import steelyard as sy
from steelyard.hf import WeightedTrainer

DORA = {"lora": 2, "dora": True, "precision": "fp32"}
FLAGS = ["--lora", 2, "--dora", "--precision", "fp32", "--lr", 0.01, "--max-steps", 2, "--batch-size", 4]
SHORT = {"lr": 0.01, "max_steps": 2, "batch_size": 4}
GOOD = [row for row in ROWS if not row["negative"]]
slow = pytest.mark.slow


def saved(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer("bos").save_pretrained(folder)
    return folder


def moved(model):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("llama", "all-linear,lm_head"),
        *(pytest.param(family, None, marks=slow) for family in ("gpt2", "t5", "led", "Qwen3.5")),
    ],
)
def test_a_steps_gradients_are_those_of_plain_peft(family, targets, tmp_path):
    rates = dict.fromkeys(("dropout", "dropout_rate", "attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    base = tiny_checkpoint(family) if family == "Qwen3.5" else tiny_model(family, torch.float32, **rates)
    model, tokenizer = sy.load(saved(base, tmp_path / "base"), lora_targets=targets, **DORA)
    assert model.active_peft_config.use_dora
    examples = random_pairs(0) if family in ENCODER_DECODERS else random_examples(0)
    assert_matches_dense(moved(model), examples, 1e-4)
    # A run takes more fast paths than `sy.loss` does.
    model.zero_grad()
    dense_loss(model, examples).backward()
    expected = torch.stack([weight.grad.norm() for weight in model.parameters() if weight.requires_grad]).norm()
    model.zero_grad()
    result = sy.train(model, tokenizer, examples, max_steps=1, precision="fp32", progress=False)
    assert result.metrics["grad_norm"] == pytest.approx(expected.item(), rel=1e-4)


@slow
def test_it_is_planned_resumed_and_exported(model_folder, command, jsonl, tmp_path):
    given = ["--model", model_folder, "--data", jsonl(ROWS), *FLAGS]
    run = tmp_path / "run"
    assert command("train", *given, "--save-every", 1, "--lora-dropout", 0.1, "--out", run)[0] == 0
    weights = {name: tensor.clone() for name, tensor in weights_of(run / "model").items()}
    lines = lines_of(run)
    assert sum("magnitude" in name for name in weights) == 14
    plan = json.loads(command("plan", *given, "--as-json")[1])
    assert plan["trainable_parameters"] == sum(map(torch.numel, weights.values()))
    assert plan["activations_traced"]

    for name in ("model", "checkpoints/step-000002"):
        shutil.rmtree(run / name)
    assert command("train", run / "config.yaml", "--resume")[0] == 0
    assert lines_of(run) == lines
    torch.testing.assert_close(weights_of(run / "model"), weights, rtol=0, atol=0)

    assert command("export", run, "--out", tmp_path / "merged")[0] == 0
    tokens = torch.tensor([[1, 50, 51, 52]])
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model_folder), run / "model")
    torch.testing.assert_close(merged(tokens).logits, adapted(tokens).logits, rtol=0, atol=1e-4)


def test_what_cannot_work_is_refused_with_a_remedy_that_does(model, model_folder, tokenizer):
    with pytest.raises(sy.SteelyardError, match="dora has no effect without lora"):
        sy.load(model_folder, dora=True)
    with pytest.raises(sy.SteelyardError, match="dora is True, but the model already has an adapter"):
        sy.train(*sy.load(model_folder, lora=2), ROWS, **DORA)
    model.model.layers[1].mlp.up_proj.weight.data[3] = 0
    with pytest.raises(sy.SteelyardError, match=r"layers\.1\.mlp\.up_proj has a row of zeros"):
        sy.train(model, tokenizer, ROWS, **DORA)
    experts = tiny_model("mixtral", torch.float32)
    with pytest.raises(sy.SteelyardError, match="no DoRA for routed experts") as refusal:
        sy.train(experts, tokenizer, ROWS, **DORA)
    targets = str(refusal.value).rpartition(" ")[2].rstrip(".")
    for each in (model, experts):
        assert sy.train(each, tokenizer, ROWS, lora_targets=targets, **DORA).metrics["grad_norm"] > 0


@slow
def test_on_a_quantised_base(command, tmp_path):
    base = saved(tiny_model(dtype=torch.float32, hidden_size=64, intermediate_size=128), tmp_path / "base")
    plain = sy.evaluate(*sy.load(base, quantize="4bit", precision="fp32"), {"v": GOOD}, precision="fp32")["v/loss"]
    settings = {"max_steps": 6, "lr": 0.01, "quantize": "4bit", "out": tmp_path / "run", **DORA}
    history = sy.train(base, None, GOOD, evals={"v": GOOD}, **settings).history
    assert history[0]["v/loss"] == pytest.approx(plain, rel=1e-4)
    assert history[-1]["v/loss"] < 0.8 * plain
    again = sy.evaluate(*sy.load(tmp_path / "run/model", precision="fp32"), {"v": GOOD}, precision="fp32")
    assert again["v/loss"] == pytest.approx(history[-1]["v/loss"], rel=1e-4)
    assert "trained on 4bit weights" in command("export", tmp_path / "run", "--out", tmp_path / "merged")[1]
    for attempt in (
        lambda: sy.load(base, quantize="8bit", **DORA),
        lambda: sy.load(tmp_path / "run/model", quantize="8bit"),
        lambda: sy.train(*sy.load(base, quantize="8bit"), GOOD, **DORA),
    ):
        with pytest.raises(sy.SteelyardError, match="does not work on 8-bit weights"):
            attempt()


@slow
def test_in_a_trainer(model_folder, tmp_path):
    model, tokenizer = sy.load(model_folder, **DORA)
    plain_peft = get_peft_model(
        AutoModelForCausalLM.from_pretrained(model_folder),
        LoraConfig(r=2, lora_alpha=4, use_dora=True, target_modules="all-linear"),
    )
    plain_peft.load_state_dict(moved(model).state_dict())
    dense_loss(plain_peft, sy.encode(GOOD, tokenizer)).backward()
    options = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "use_cpu": True}
    args = TrainingArguments(tmp_path, per_device_train_batch_size=len(GOOD), save_strategy="no", **options)
    WeightedTrainer(model=model, args=args, train_dataset=GOOD, processing_class=tokenizer).train()
    for name, weight in plain_peft.named_parameters():
        if weight.requires_grad:
            torch.testing.assert_close(model.get_parameter(name), weight - weight.grad, rtol=0, atol=1e-5)


def sharded_runs(model_folder, folder):
    settings = {"parallel": "fsdp", **DORA, **SHORT}
    sy.train(model_folder, None, ROWS, out=folder / "dora", **settings)
    sy.train(model_folder, None, ROWS, out=folder / "lora", **settings | {"dora": False})
    settings |= {"keep_best": True, "out": folder / "nameless"}
    sy.train(tiny_model(dtype=torch.float32), tiny_tokenizer(), ROWS, evals={"v": ROWS}, **settings)


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's loopback")
def test_under_fsdp(model_folder, tmp_path):
    sy.train(model_folder, None, ROWS, out=tmp_path / "one", **DORA, **SHORT)
    on_ranks(2, sharded_runs, model_folder, tmp_path)
    torch.testing.assert_close(*(weights_of(tmp_path / name / "model") for name in ("one", "dora")), rtol=0, atol=1e-4)
    # A plain adapter's base is loaded in shards, and is known for the same. One that has no files is gathered.
    assert not (tmp_path / "lora/base").exists()
    assert len({(tmp_path / name / "model/steelyard_base.json").read_text() for name in ("one", "lora")}) == 1
    torch.testing.assert_close(weights_of(tmp_path / "nameless/base"), weights_of(model_folder), rtol=0, atol=0)
