"""Memory budgets and caches on CUDA and MPS, with stand-ins for both, and what the fast paths keep in memory."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import assert_matches_dense, assert_same_gradients, gradients, random_examples, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from trials import ROWS

import steelyard as sy
from steelyard import device_memory
from steelyard.device_memory import GB, available_memory, trim_cache, without_spilling
from steelyard.example import as_arrays
from steelyard.model import memory, patches
from steelyard.model.forward.fast_paths import faster_ops
from steelyard.model.kernels import block_attention
from steelyard.model.loading.skeleton import skeleton_of
from steelyard.model.memory_trace import MemoryCounter, like_a_gpu
from steelyard.settings.training import TrainSettings
from steelyard.training.memory_estimate import Hardware, MemoryEstimate

CUDA = torch.device("cuda", 0)
MPS = torch.device("mps")


@pytest.fixture
def card(monkeypatch):
    """A GPU of 24 GB, of which this process's allocator holds 2 GB."""
    card = SimpleNamespace(free=21.5 * GB, fraction=1.0)
    stand_ins = {
        "mem_get_info": lambda _: (card.free, 24 * GB),
        "memory_reserved": lambda _: 2 * GB,
        "get_per_process_memory_fraction": lambda _: card.fraction,
        "set_per_process_memory_fraction": lambda fraction, _: setattr(card, "fraction", fraction),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return card


@pytest.fixture
def mac(monkeypatch):
    mac = SimpleNamespace(allocated=0, times_emptied=0)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10 * GB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: mac.allocated)
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: setattr(mac, "times_emptied", mac.times_emptied + 1))
    return mac


def test_a_container_has_no_more_than_its_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(device_memory, "_CONTAINER_LIMITS", [tmp_path / "missing", tmp_path / "memory.max"])
    (tmp_path / "memory.max").write_text("max\n")
    assert available_memory(torch.device("cpu")) == psutil.virtual_memory().total
    (tmp_path / "memory.max").write_text("123456789\n")
    assert available_memory(torch.device("cpu")) == 123456789


def test_a_budget_leaves_out_what_other_processes_hold_and_what_the_user_has_forbidden(card):
    assert available_memory(CUDA) == 24 * GB
    card.free -= 10 * GB
    assert available_memory(CUDA) == pytest.approx(14 * GB, rel=0.01)
    card.fraction = 0.25
    assert device_memory.usable_memory(available_memory(CUDA)) < 6 * GB


@pytest.mark.parametrize(("platform", "fraction"), [("win32", 0.5), ("linux", 1)])
def test_on_windows_the_allocator_is_capped_for_the_length_of_the_work(platform, fraction, card, monkeypatch):
    card.free = 10 * GB
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        with without_spilling(CUDA):
            assert card.fraction == fraction
    assert card.fraction == 1


def test_the_cache_of_mps_is_emptied_near_the_budget_and_before_a_retry(mac):
    for allocated in (5 * GB, 9 * GB):
        mac.allocated = allocated
        trim_cache(MPS)
    assert mac.times_emptied == 1

    def work():
        if mac.times_emptied == 1:
            raise RuntimeError("MPS backend out of memory")
        return "done"

    assert memory.retry_out_of_memory(work, lambda: None, MPS) == "done"


def test_every_loop_looks_at_the_cache_of_mps(mac, model, tokenizer, monkeypatch):
    mac.allocated = 9 * GB
    for module in ("training.step", "model.forward.passes", "generation.batches"):
        monkeypatch.setattr(f"steelyard.{module}.trim_cache", lambda _: trim_cache(MPS))
    jobs = (
        lambda: sy.train(model, tokenizer, ROWS, max_steps=1, micro_batch_tokens=10),
        lambda: sy.evaluate(model, tokenizer, {"a": ROWS}, micro_batch_tokens=10),
        lambda: sy.generate(model, tokenizer, ["one"], min_new_tokens=4, max_new_tokens=4),
    )
    for job in jobs:
        job()  # The first run verifies the fast paths, which adds micro-batches of its own.
        mac.times_emptied = 0
        job()
        assert mac.times_emptied >= 4


@pytest.mark.parametrize(("family", "config"), [("llama", {"head_dim": 64}), ("gpt2", {}), ("t5", {"d_kv": 32})])
def test_the_budget_of_the_kv_cache_counts_its_real_size(family, config):
    model = tiny_model(family, torch.float32, **config)
    tokens = torch.tensor([[5]])
    inputs = {"decoder_input_ids": tokens} if family == "t5" else {}
    output = model(tokens, **inputs, use_cache=True)
    cache = output.get("cache", output.get("past_key_values"))
    layers = getattr(cache, "self_attention_cache", cache).layers
    bytes_of_a_token = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers)
    assert memory.kv_cache_tokens(model, 10**9) == memory._HOST_BYTES // bytes_of_a_token


def one_example(length):
    return [sy.Example([5 + i % 200 for i in range(length)], [0] + [1] * (length - 1))]


def test_the_estimate_for_mps_keeps_the_attention_scores():
    model = tiny_model(dtype=torch.float32)
    steps = [[as_arrays(one_example(501)[0])]]

    def activations(**hardware):
        gpu = Hardware("a GPU", 10 * GB, **hardware)
        settings = TrainSettings(precision="fp32")
        estimate = MemoryEstimate(skeleton_of(model, "fp32"), steps, settings, gpu)
        return estimate.plan(512, False).parts["activations"]

    layers = model.config.num_hidden_layers
    heads = model.config.num_attention_heads
    assert activations(keeps_scores=True) - activations() >= layers * heads * 500**2 * 4


def test_the_memory_of_a_soft_cap_grows_in_proportion_to_the_length():
    model = tiny_model("gemma2", torch.float32, layer_types=["full_attention"] * 2, max_position_embeddings=4096)
    sy.loss(model, one_example(9))

    def peak(length):
        with MemoryCounter() as counter:
            sy.loss(model, one_example(length)).backward()
        return counter.peak

    assert peak(2048) <= 2 * peak(1024)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_soft_cap_in_chunks_gives_the_dense_gradients(checkpointing, monkeypatch):
    monkeypatch.setattr(block_attention, "_CPU_SCORES", 4000)
    model = tiny_model("gemma2").train()
    with patches.activation_checkpointing(model, checkpointing):
        assert_matches_dense(model, random_examples(2, count=5, longest=150))


def test_a_soft_cap_draws_the_same_dropout_in_both_passes(monkeypatch):
    monkeypatch.setattr(block_attention, "_CPU_SCORES", 50)
    inputs = [torch.randn(1, 2, 9, 4, dtype=torch.float64, requires_grad=True) for _ in range(3)]

    def attend(*inputs):
        torch.manual_seed(0)
        return block_attention.attend_with_softcap(*inputs, None, 0.5, 0.3, 2.0)

    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


class Upcasts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_upcast = operator is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.float32
        if is_upcast and args[0].dtype == torch.bfloat16:
            self.count += 1
        return operator(*args, **kwargs or {})


def test_under_autocast_lora_does_not_cast_its_input_up_and_back():
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny_model(dtype=torch.bfloat16), config)
    examples = random_examples(0)

    def step(context):
        with like_a_gpu(), context(), torch.autocast("cpu", torch.bfloat16):
            sy.loss(model, examples)
            with Upcasts() as upcasts:
                loss = sy.loss(model, examples)
        return upcasts.count, gradients(model, loss)

    plain_casts, expected = step(nullcontext)
    casts, actual = step(lambda: faster_ops(model, "bf16"))
    assert plain_casts - casts == 2 * 7  # one for each adapted layer
    assert_same_gradients(actual, expected, 0)
    with like_a_gpu(), faster_ops(model, "bf16"):  # as in a part of a model that turns autocast off
        assert model(torch.tensor([[5, 6]])).logits.isfinite().all()
