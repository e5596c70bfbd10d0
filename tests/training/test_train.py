"""The loop, against a plain PyTorch loop on the dense loss."""

import copy
import json

import pytest
import torch
import yaml
from accelerate.state import AcceleratorState
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from tiny import dense_loss, gradients, random_examples, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import steelyard as sy

ROWS = [{"prompt": f"{n} Answer:", "completion": " yes" if n % 2 else " no"} for n in range(8)]
QUIET = {"progress": False, "precision": "fp32"}


def losses(result):
    return [line["loss"] for line in result.history]


@pytest.mark.parametrize(
    "variant", [{}, {"micro_batch_tokens": 1}, {"micro_batch_tokens": 50}, {"activation_checkpointing": True}], ids=str
)
def test_the_loop_equals_a_plain_one(variant, tokenizer):
    model = tiny_model()
    examples = random_examples(0, count=7)
    plain_model = copy.deepcopy(model)
    settings = {"lr": 1e-3, "warmup": 2, "weight_decay": 0.1, "max_grad_norm": 0.5, "shuffle": False}
    history = sy.train(model, tokenizer, examples, batch_size=4, epochs=2, **settings, **variant, **QUIET).history

    groups = [[p for p in plain_model.parameters() if (p.ndim > 1) == matrix] for matrix in (True, False)]
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], weight_decay=0.1)
    for line, lr, step in zip(history, [5e-4, 1e-3, 1e-3, 5e-4], [examples[:4], examples[4:]] * 2, strict=True):
        optimizer.zero_grad()
        loss = dense_loss(plain_model, step)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain_model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        assert (line["loss"], line["grad_norm"], line["lr"]) == pytest.approx((loss.item(), norm.item(), lr), rel=1e-5)
        assert line["tokens"] == sum(len(example.tokens) for example in step)
    torch.testing.assert_close(model.state_dict(), plain_model.state_dict(), atol=1e-5, rtol=0)


def test_a_short_last_step_has_the_same_loss(model, tokenizer):
    first, second, third = losses(sy.train(model, tokenizer, ROWS[:1] * 5, batch_size=2, lr=0, **QUIET))
    assert first == second == pytest.approx(third)


def test_dividing_by_tokens_keeps_a_rows_weight(model, tokenizer, caplog):
    rows = [ROWS[0], {**ROWS[0], "weight": 3}]
    settings = {"batch_size": 1, "lr": 0, "shuffle": False, **QUIET}
    plain, heavy = losses(sy.train(model, tokenizer, rows, divide_by="tokens", **settings))
    assert heavy == pytest.approx(3 * plain)
    assert "cancels" not in caplog.text
    assert losses(sy.train(model, tokenizer, rows, **settings)) == pytest.approx([plain, plain])
    assert "cancels" in caplog.text


@pytest.mark.parametrize(
    ("schedule", "rates"), [("linear", [1, 1, 2 / 3, 1 / 3]), ("cosine", [1, 1, 0.75, 0.25]), ("constant", [1] * 4)]
)
def test_schedules(schedule, rates, model, tokenizer):
    history = sy.train(model, tokenizer, ROWS, max_steps=4, lr=1e-3, schedule=schedule, **QUIET).history
    assert [line["lr"] * 1e3 for line in history] == pytest.approx(rates)


def test_the_seed_decides_the_run_and_the_callers_state_is_kept(tokenizer):
    def run(seed):
        model = tiny_model("gpt2", torch.float32)
        state = torch.get_rng_state()
        result = sy.train(model, tokenizer, ROWS, batch_size=2, seed=seed, activation_checkpointing=True, **QUIET)
        assert torch.equal(torch.get_rng_state(), state)
        assert not any(m.training or getattr(m, "gradient_checkpointing", False) for m in model.modules())
        assert not AcceleratorState._shared_state
        return losses(result)

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_fp32_masters_and_follows_fp32(precision, tokenizer):
    model = tiny_model(dtype=torch.bfloat16)
    settings = {"max_steps": 12, "lr": 1e-3, "progress": False}
    exact = losses(sy.train(copy.deepcopy(model), tokenizer, ROWS, precision="fp32", **settings))
    history = sy.train(model, tokenizer, ROWS, precision=precision, **settings).history
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert history[0]["loss"] != exact[0] == pytest.approx(history[0]["loss"], rel=0.01)
    assert history[-1]["loss"] < 0.8 * history[0]["loss"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_non_finite_update_is_never_applied_or_saved(precision, model, tokenizer, tmp_path):
    model.model.norm.weight.register_hook(lambda gradient: gradient * torch.inf)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(sy.SteelyardError, match=r"Step \d+ .* not applied.*row 0"):
        sy.train(model, tokenizer, ROWS, precision=precision, out=tmp_path / "run", progress=False)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert not (tmp_path / "run" / "model").exists()


def test_a_micro_batch_never_waits_for_the_device(model):
    class Waits(TorchDispatchMode):
        seen = ()

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal", "masked_select"):
                self.seen += (operation,)
            return operation(*args, **(kwargs or {}))

    sy.loss(model, random_examples(0))  # the self-check does wait
    with Waits() as waits:
        assert gradients(model, sy.loss(model, random_examples(0)))
    assert waits.seen == ()


def test_the_runs_folder(model, tokenizer, tmp_path):
    result = sy.train(model, tokenizer, ROWS, out=tmp_path / "a", batch_size=4, lr=1e-3, progress=False)
    config = yaml.safe_load((tmp_path / "a" / "config.yaml").read_text())
    assert (config["format_version"], config["run_name"], config["max_length"]) == (1, "a", 512)
    assert config["precision"] != "auto"
    assert config["versions"]["torch"] == torch.__version__
    lines = [json.loads(line) for line in (tmp_path / "a" / "metrics.jsonl").read_text().splitlines()]
    assert lines == result.history
    assert [list(line) for line in lines] == [["step", "loss", "grad_norm", "lr", "tokens", "elapsed"]] * 2
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "a" / "model")
    torch.testing.assert_close(saved.state_dict(), model.cpu().state_dict(), atol=0, rtol=0)


def test_a_run_is_replaced_only_on_request_and_other_files_stay(model, tokenizer, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    sy.train(model, tokenizer, ROWS, out=tmp_path, **QUIET)
    with pytest.raises(sy.SteelyardError, match="already holds a run"):
        sy.train(model, tokenizer, ROWS, out=tmp_path, **QUIET)
    with pytest.raises(sy.SteelyardError, match="cannot be used"):
        sy.train(model, tokenizer, [{"txt": "a"}], out=tmp_path, overwrite=True, **QUIET)
    with pytest.raises(sy.SteelyardError, match="would delete"):
        sy.train(*sy.load(tmp_path / "model"), ROWS, out=tmp_path, overwrite=True, **QUIET)
    assert (tmp_path / "model").is_dir()
    sy.train(model, tokenizer, ROWS, out=tmp_path, overwrite=True, save_model=False, **QUIET)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        ".files.jsonl",
        ".lock",
        "config.yaml",
        "metrics.jsonl",
        "notes.txt",
        "overview.json",
        "report.html",
    ]


def test_lora_trains_an_adapter_that_peft_and_load_open(model_folder, tmp_path):
    model, tokenizer = sy.load(model_folder, lora=4, precision="fp32")
    before = copy.deepcopy(model.state_dict())
    sy.train(model, tokenizer, ROWS, out=tmp_path, max_steps=3, lr=1e-2, activation_checkpointing=True, **QUIET)
    moved = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert moved == {name for name in before if "lora_" in name} != set()
    tokens = torch.tensor([[1, 20, 30]])
    saved = tmp_path / "model"
    for again in (AutoPeftModelForCausalLM.from_pretrained(saved), sy.load(saved, precision="fp32")[0]):
        torch.testing.assert_close(again.cpu()(tokens).logits, model.cpu()(tokens).logits)


def test_rows_without_weight_are_counted_and_left_out(model, tokenizer, caplog):
    weightless = {"text": "one two", "weight": 0}
    assert len(sy.train(model, tokenizer, [ROWS[0], weightless, weightless], batch_size=1, **QUIET).history) == 1
    assert "2 rows with no weight" in caplog.text
    with pytest.raises(sy.SteelyardError, match="nothing to train"):
        sy.train(model, tokenizer, [weightless], **QUIET)


def test_a_warning_where_no_eos_is_trained(model, tokenizer, caplog):
    sy.train(model, tokenizer, ROWS, **QUIET)
    assert "No EOS" not in caplog.text
    sy.train(model, tokenizer, [{"pieces": [["one", 1], [" two", 0]]}], **QUIET)
    assert "No EOS is trained" in caplog.text


def test_a_heavier_span_is_learned_better(tokenizer):
    def loss_of_the_end(weight):
        model = tiny_model(dtype=torch.float32)
        rows = [{"pieces": [[f"{n}: ", 0], [f"{n * 7919}", 1], [" is good", weight]]} for n in range(40)]
        sy.train(model, tokenizer, rows[:32], batch_size=8, epochs=2, lr=3e-3, **QUIET)
        held_out = [{"prompt": f"{n}: {n * 7919}", "completion": " is good"} for n in range(32, 40)]
        return sy.loss(model, sy.encode(held_out, tokenizer)).item()

    assert loss_of_the_end(4) < loss_of_the_end(1)


def test_fp16_does_a_step_again_instead_of_skipping_it(model, tokenizer):
    overflows = [torch.inf] * 3
    model.model.norm.weight.register_hook(lambda gradient: gradient * (overflows.pop() if overflows else 1))
    plain_model = copy.deepcopy(model)
    expected = gradients(plain_model, dense_loss(plain_model, sy.encode(ROWS, tokenizer)))
    line = sy.train(model, tokenizer, ROWS, precision="fp16", progress=False).metrics
    assert not overflows
    assert line["grad_norm"] == pytest.approx(torch.nn.utils.get_total_norm(expected.values()).item(), rel=0.01)


def test_a_partly_frozen_half_precision_model_trains_and_still_runs(tokenizer):
    model = tiny_model(dtype=torch.bfloat16)
    model.lm_head.requires_grad_(False)
    first, *_, last = losses(sy.train(model, tokenizer, ROWS, max_steps=4, lr=1e-2, precision="bf16", progress=False))
    assert sy.loss(model, sy.encode(ROWS, tokenizer)) < last < first


def test_generation_settings_that_transformers_would_not_save(model, tokenizer, tmp_path):
    model.generation_config.temperature = 0.6
    model.generation_config.do_sample = False
    sy.train(model, tokenizer, ROWS, out=tmp_path, **QUIET)
    assert sy.load(tmp_path / "model")[0].generation_config.temperature == 0.6


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_with_added_tokens_opens_again_and_its_config_names_it(model_folder, tmp_path):
    model, tokenizer = sy.load(model_folder)
    tokenizer.add_tokens([f"<new{n}>" for n in range(30)])
    model.resize_token_embeddings(len(tokenizer))
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM"))
    rows = [{"text": "one <new29>"}]
    sy.train(model, tokenizer, rows, out=tmp_path, **QUIET)
    again, tokenizer = sy.load(tmp_path / "model", precision="fp32")
    examples = sy.encode(rows, tokenizer, model=again)
    assert sy.loss(again, examples).item() == pytest.approx(sy.loss(model, examples).item())
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (config["lora"], config["lora_targets"]) == (2, ["q_proj"])
