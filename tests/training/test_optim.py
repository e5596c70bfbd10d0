"""Muon against a pair of torch's optimizers, and the `wsd` schedule against transformers' own."""

import copy
import re
import sys

import pytest
import rank_trials
import torch
from peft import LoraConfig, get_peft_model
from processes import on_ranks
from tiny import dense_loss, random_examples, tiny_model
from transformers import get_wsd_schedule
from trials import ROWS

import steelyard as sy
from steelyard.settings.training import LoopSettings
from steelyard.training.optim import build_optimizer, learning_rate, muon_matrices

MUON = {"optimizer": "muon", "progress": False, "precision": "fp32"}
# Muon works in bf16, so a gradient that is rounded differently moves its update by about a percent.
BF16_NOISE = 0.03


def torchs_pair(model, pattern, **options):
    """Muon for the parameters whose names match, and AdamW for the others."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matrices = [p for name, p in named.items() if re.search(pattern, name)]
    others = [p for name, p in named.items() if not re.search(pattern, name)]
    groups = [{"params": [p for p in others if p.ndim > 1]}]
    groups.append({"params": [p for p in others if p.ndim <= 1], "weight_decay": 0})
    return torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **options), torch.optim.AdamW(groups, **options)


def assert_moved_alike(start, actual, expected):
    for name, weight in expected.items():
        assert (actual[name] - weight).norm() <= BF16_NOISE * (weight - start[name]).norm(), name


def with_lora(model):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, trainable_token_indices=[5, 6])
    return get_peft_model(model, config)


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda: tiny_model("llama"), r"_proj\.weight"),
        (lambda: tiny_model("gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0), r"\.c_\w+\.weight"),  # it is tied
        (lambda: with_lora(tiny_model("llama")), "lora_[AB]"),
    ],
    ids=["llama", "gpt2", "lora"],
)
def test_muon_equals_a_pair_of_torchs_optimizers(make, pattern, tokenizer):
    model = make()
    plain_model = copy.deepcopy(model)
    start = copy.deepcopy(model.state_dict())
    examples = random_examples(0, count=6, longest=60)
    settings = {"lr": 1e-2, "warmup": 2, "weight_decay": 2.0, "max_grad_norm": 0.5, "shuffle": False}
    sy.train(model, tokenizer, examples, batch_size=2, **settings, **MUON)

    optimizers = torchs_pair(plain_model, pattern, weight_decay=2.0)
    for step, lr in enumerate([5e-3, 1e-2, 1e-2]):
        plain_model.zero_grad()
        dense_loss(plain_model, examples[2 * step : 2 * step + 2]).backward()
        torch.nn.utils.clip_grad_norm_(plain_model.parameters(), 0.5)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
    assert_moved_alike(start, model.state_dict(), plain_model.state_dict())


def test_each_expert_is_a_matrix_of_its_own():
    model = tiny_model("mixtral", torch.float32)
    stacked = model.model.layers[0].mlp.experts.down_proj
    start = stacked.detach().clone()
    experts = [expert.clone() for expert in start]
    ours = build_optimizer(model, LoopSettings(optimizer="muon"), fused=False)
    theirs = torch.optim.Muon(experts, lr=1e-3, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for group in ours.param_groups:
        group["lr"] = 1e-3
    for _ in range(2):
        stacked.grad = torch.randn_like(stacked) * torch.tensor([1, 0, 1e-3, 30]).view(4, 1, 1)
        for expert, gradient in zip(experts, stacked.grad, strict=True):
            expert.grad = gradient
        ours.step()
        theirs.step()
    assert_moved_alike(start, stacked.detach(), dict(enumerate(experts)))


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (lambda: tiny_model("mamba"), "in_proj x_proj dt_proj out_proj"),  # neither A_log nor the convolution
        (lambda: tiny_model("flan-t5"), "q k v o wi_0 wi_1 wo"),  # nor the table of relative positions
        (lambda: tiny_model("mixtral"), "q_proj k_proj v_proj o_proj gate_up_proj down_proj"),
    ],
    ids=["mamba", "t5", "mixtral"],
)
def test_muon_takes_linear_layers_and_experts_alone(make, names):
    model = make()
    matrices = set(muon_matrices(model))
    taken = {name.removesuffix(".weight").split(".")[-1] for name, p in model.named_parameters() if p in matrices}
    assert taken == set(names.split())


def test_muon_is_refused_where_it_would_train_nothing(model_folder, jsonl, command, tmp_path):
    given = ["--model", model_folder, "--data", jsonl(ROWS), "--optimizer", "muon", "--lora", 2]
    given += ["--lora-targets", "lm_head,embed_tokens"]
    for arguments in (["plan"], ["train", "--out", tmp_path / "run"]):
        status, _, error = command(*arguments, *given)
        assert (status, "trains none. Use adamw" in error) == (2, True)
    assert not (tmp_path / "run" / "config.yaml").exists()


def test_muon_learns_in_fp16_as_in_fp32(tokenizer, warned):
    def losses(precision):
        settings = MUON | {"precision": precision, "lora": 4, "lr": 2e-2, "max_steps": 4, "adam_beta1": 0.8}
        history = sy.train(tiny_model(dtype=torch.float32), tokenizer, ROWS[2:4], **settings).history
        return [line["loss"] for line in history]

    full = losses("fp32")
    assert full[-1] < 0.95 * full[0]
    assert losses("fp16") == pytest.approx(full, rel=5e-3)
    assert any("adam_beta1 has no effect" in warning for warning in warned)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's loopback")
@pytest.mark.parametrize(
    ("parallel", "ranks"),
    [
        ("fsdp", 2),
        pytest.param("fsdp", 3, marks=pytest.mark.slow),  # the rows and the experts do not divide among the ranks
        pytest.param("hsdp", 4, marks=pytest.mark.slow),
        pytest.param("ddp", 2, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_muon_on_several_ranks_makes_the_updates_of_one_and_resumes(parallel, ranks, tmp_path):
    trained, replayed, resumed = on_ranks(ranks, rank_trials.with_muon, parallel, tmp_path)[-1]
    torch.testing.assert_close(trained, replayed, rtol=0, atol=1e-6)  # of updates of about 1e-2
    torch.testing.assert_close(resumed, trained, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("total", "warmup", "decay"), [(100, 3, 20), (15, 0, 3), (11, 2, 3), (10, 9, 1), (4, 4, 0), (1, 0, 1)]
)
def test_wsd_is_transformers_schedule_without_its_rates_of_zero(total, warmup, decay):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    (factor,) = get_wsd_schedule(optimizer, warmup, decay, total, decay_type="linear", min_lr_ratio=0).lr_lambdas
    # transformers counts steps from 0, and its warm-up begins at a rate of 0.
    expected = [step / warmup for step in range(1, warmup + 1)] + [factor(step) for step in range(warmup, total)]
    settings = LoopSettings(lr=1, warmup=warmup, schedule="wsd")
    rates = [learning_rate(step, total, settings) for step in range(1, total + 1)]
    assert rates == pytest.approx(expected)
    assert min(rates) > 0
