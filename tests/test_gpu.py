"""Tests that need a GPU, in order of importance: a default run, its memory, equivalences, and optional fast paths."""

import copy
import json
import shutil
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from stand_ins.flash import real_flash_kernel
from tiny import (
    assert_matches_dense,
    assert_same_gradients,
    dense_loss,
    dense_weighted_logprobs,
    gradients,
    random_examples,
    random_pairs,
    tiny_model,
)
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from trials import ROWS

import steelyard as sy
from benchmarks.harness import isolated
from benchmarks.memory_estimate import CASES, HIGHEST, LOWEST, Size, compare
from steelyard.devices import has_native_bf16
from steelyard.model import memory, patches
from steelyard.model.head import lm_head
from steelyard.model.head.lm_head import LogitTransform, linear_head
from steelyard.model.kernels import flash, hub_kernels
from steelyard.model.kernels.compiled import compiled_layers
from steelyard.settings.fast_paths import switched

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
needs_flash = pytest.mark.skipif(
    not (torch.cuda.is_available() and flash.has_flash(torch.device("cuda"))), reason="there is no flash attention"
)
NO_DROPOUT = {"resid_pdrop": 0.0, "attn_pdrop": 0.0, "embd_pdrop": 0.0}
LOSS_SCALE = 256  # keeps fp16's gradients in range


@pytest.fixture
def flash_calls():
    with real_flash_kernel() as calls:
        yield calls


@pytest.fixture
def with_triton():
    with switched({"triton_softmax": True}):
        yield


@pytest.fixture
def loaded(tmp_path):
    """Saves a tiny model and loads it as a user would, so that it has the hub kernels that transformers picks."""

    def load(family="llama", dtype=torch.float32, *, kernels=True, **config):
        model = tiny_model(family, dtype, **config)
        model.save_pretrained(tmp_path / family)
        options = {"dtype": dtype, "device_map": "cuda"}
        if not kernels:
            return type(model).from_pretrained(tmp_path / family, use_kernels=False, **options)
        return hub_kernels.from_pretrained(type(model), tmp_path / family, **options)

    return load


def fallbacks(warned):
    """Returns the warnings of failed fast paths, except that hub kernels cannot be loaded, which is normal offline."""
    return [message for message in warned if "slower" in message and "cannot be loaded" not in message]


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def with_lora(model, **settings):
    return get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, **settings))


def mixed_gradients(model, loss_of, examples, dtype):
    model.zero_grad()  # after the forward pass, FSDP has put other parameters in their place
    with torch.autocast("cuda", dtype):
        loss = loss_of(model, examples)
    unscaled = {}
    for name, gradient in gradients(model, LOSS_SCALE * loss).items():
        if hasattr(gradient, "full_tensor"):  # FSDP has sharded it
            gradient = gradient.full_tensor()
        unscaled[name] = gradient / LOSS_SCALE
    return loss.item(), unscaled


def assert_rounds_like_the_model(model, plain, examples, dtype):
    """Checks that no gradient's error against float64 is over twice the worst error of `plain` in this precision."""
    exact = copy.deepcopy(plain).double()
    expected_loss = dense_loss(exact, examples)
    expected = gradients(exact, expected_loss)
    floor = 1e-3 * max(gradient.norm() for gradient in expected.values())
    _, rounded = mixed_gradients(plain, dense_loss, examples, dtype)
    worst = max((rounded[name] - gradient).norm() / max(gradient.norm(), floor) for name, gradient in expected.items())
    loss, actual = mixed_gradients(model, sy.loss, examples, dtype)
    assert loss == pytest.approx(expected_loss.item(), rel=torch.finfo(dtype).eps)
    unwrapped = {name.removeprefix("module."): gradient for name, gradient in actual.items()}
    assert_same_gradients(unwrapped, expected, 2 * worst)


@pytest.mark.parametrize("settings", [{}, {"lora": 4}, {"lora": 4, "quantize": "4bit"}], ids=str)
def test_a_default_run_moves_every_trained_weight_and_says_what_ran(settings, model_folder, tmp_path, warned):
    model, tokenizer = sy.load(model_folder, **settings)
    before = {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}
    run = {"evals": {"val": ROWS}, "eval_every": 1, "max_steps": 4, "lr": 1e-3, "out": tmp_path / "run"}
    result = sy.train(model, tokenizer, ROWS, **run)
    assert [name for name, weight in before.items() if torch.equal(weight, model.get_parameter(name))] == []
    runtime = json.loads((tmp_path / "run" / "overview.json").read_text())["runtime"]
    assert runtime["device"] == torch.cuda.get_device_name()
    assert {"prefix_tree", "chunked_head", "fused_adamw"} <= set(runtime["fast_paths"])
    assert result.history[-1]["val/loss"] < result.history[0]["val/loss"]
    assert not fallbacks(warned)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3), ("auto", 1e-2)])
def test_a_model_on_the_host_is_moved_trained_and_evaluated(precision, tolerance, model, tokenizer):
    examples = random_examples(0)
    expected = dense_loss(copy.deepcopy(model), examples).item()
    settings = {"precision": precision, "max_steps": 5, "lr": 1e-3, "micro_batch_tokens": 40, "progress": False}
    before, first, *_, last = sy.train(model, tokenizer, examples, evals={"val": examples}, **settings).history
    assert model.device.type == "cuda"
    assert [before["val/loss"], first["loss"]] == pytest.approx([expected] * 2, rel=tolerance)
    assert last["val/loss"] < before["val/loss"]
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_near_the_allocators_peak(case):
    precision = "bf16" if has_native_bf16(torch.device("cuda")) else "fp16"
    estimate, peak = isolated(compare, case, Size(), precision)
    assert LOWEST <= estimate / peak <= HIGHEST


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma2", "bloom"])
def test_loss_and_gradients_equal_the_dense_reference(family, loaded):
    assert_matches_dense(loaded(family), random_examples(2, count=12, longest=400), 1e-4, loaded(family, kernels=False))


@needs_flash
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gemma2", "phi"])
def test_half_precision(family, dtype, loaded, flash_calls, warned):
    model = loaded(family, **NO_DROPOUT)
    plain = loaded(family, kernels=False, **NO_DROPOUT).train()
    hub_kernels.set_mode(model, training=True)  # The kernels for eval mode may have no backward pass.
    assert_rounds_like_the_model(model, plain, random_examples(2, count=6, longest=300), dtype)
    assert bool(flash_calls) == (family != "gemma2")
    assert not fallbacks(warned)


@needs_flash
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_scoring_caches_a_prefix_through_flash_attention(family, loaded, flash_calls, monkeypatch, warned):
    model = loaded(family, torch.float16)
    exact = loaded(family, torch.float16, kernels=False).double()
    examples = [sy.Example([*range(5, 205), *range(i, 2 * i)], [0] * 201 + [1] * (i - 1)) for i in range(2, 12)]
    monkeypatch.setattr(memory, "MAX_GPU_TOKENS", 8)
    with torch.inference_mode():
        for values, example in zip(sy.logprobs(model, examples), examples, strict=True):
            torch.testing.assert_close(values.double(), dense_weighted_logprobs(exact, example), rtol=0, atol=5e-3)
    assert flash_calls
    assert not fallbacks(warned)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_a_micro_batch_never_waits_for_the_gpu(family, dtype, loaded):
    model = loaded(family, dtype)
    examples = random_examples(0)
    expected = sy.loss(model, examples)  # The first call verifies the fast paths, which does wait for the GPU.
    with no_waiting():
        loss = sy.loss(model, examples)
        loss.backward()
    assert loss.item() == pytest.approx(expected.item())


@pytest.mark.parametrize("family", ["t5", "bart", "led"])
def test_an_encoder_decoders_loss_and_gradients(family, loaded):
    assert_matches_dense(loaded(family), random_pairs(0), 1e-4, loaded(family, kernels=False))


@pytest.mark.parametrize("family", ["llama", "t5", "led"])
@pytest.mark.parametrize("beams", [1, 2])
def test_generation_equals_the_cpus(family, beams, loaded, tokenizer):
    model = tiny_model(family, torch.float32)
    prompts = ["one", "the cat is good " * 9, "two three"]
    settings = {"max_new_tokens": 8, "num_beams": beams, "no_repeat_ngram_size": 2}
    expected = sy.generate(model, tokenizer, prompts, **settings)
    assert sy.generate(loaded(family), tokenizer, prompts, **settings) == expected


@pytest.mark.parametrize("settings", [{"precision": "fp32"}, {"negatives": "rows", "lora": 2}, {"precision": "fp16"}])
def test_a_resumed_run_agrees_with_an_unbroken_one(settings, loaded, tokenizer, tmp_path):
    def run():
        shared = {"max_steps": 4, "save_every": 2, "lr": 1e-3, "resume": True, "out": tmp_path / "a"}
        result = sy.train(loaded("gpt2"), tokenizer, random_examples(0), **shared, **settings)
        return [line["loss"] for line in result.history]

    whole = run()
    shutil.rmtree(tmp_path / "a" / "checkpoints" / "step-000004")
    assert run() == pytest.approx(whole, rel=1e-3)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(
    ("transform", "biased"), [(LogitTransform(128_256), False), (LogitTransform(50_257, 0.5, 2.0), True)], ids=str
)
@pytest.mark.usefixtures("with_triton")
def test_the_fused_head_equals_the_dense_one(transform, biased, dtype, tolerance, monkeypatch, warned):
    if dtype == torch.bfloat16 and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("there is no bf16")
    monkeypatch.setattr(lm_head, "_FUSED_CHUNK_BYTES", 2**23)
    torch.manual_seed(0)
    hidden = torch.randn(150, 32, device="cuda").to(dtype).requires_grad_()
    weight = (0.2 * torch.randn(128_256, 32, device="cuda")).requires_grad_()
    bias = torch.randn(128_256, device="cuda").requires_grad_(biased)
    inputs = [hidden, weight, bias] if biased else [hidden, weight]
    logits = transform(F.linear(*(tensor.double() for tensor in inputs)))
    targets = torch.randint(transform.vocab_size, (150,), device="cuda")
    weights = 1e-5 * torch.randn(150, device="cuda")  # signed, and as small as in a step of 100,000 tokens

    def target_loss(log_odds, unique):
        return -(weights[unique].abs() * F.logsigmoid(weights[unique].sign() * log_odds)).sum()

    output = linear_head(hidden, weight, bias if biased else None, targets, transform, target_loss)
    log_p = logits.log_softmax(1).gather(1, targets[:, None])[:, 0]
    expected = -(weights.abs() * torch.where(weights > 0, log_p, (-log_p.exp()).log1p())).sum()
    actual_gradients = torch.autograd.grad(2**16 * output.loss, inputs)
    expected_gradients = torch.autograd.grad(2**16 * expected, inputs)
    fused_results = (F.logsigmoid(output.log_odds), *actual_gradients)
    dense_results = (log_p, *expected_gradients)
    for fused, dense in zip(fused_results, dense_results, strict=True):
        assert (fused.double() - dense).norm() <= tolerance * dense.norm()
    assert not warned


@pytest.mark.usefixtures("with_triton")
def test_the_fused_head_is_exact_where_the_model_is_sure():
    logits = torch.tensor([[90.0, 0, 1, -torch.inf], [-90, 0, 1, -torch.inf]], device="cuda")
    hidden = torch.eye(2, device="cuda")
    targets = torch.zeros(2, dtype=torch.long, device="cuda")
    bias = logits[0].where(logits[0].isinf(), 0)
    output = linear_head(hidden, logits.nan_to_num(neginf=0).T, bias, targets, LogitTransform(4), None)
    torch.testing.assert_close(output.log_odds, logits[:, 0] - logits[:, 1:].logsumexp(1))
    assert output.is_argmax.tolist() == [True, False]


@pytest.mark.usefixtures("with_triton")
def test_a_broken_softmax_falls_back_with_one_warning(model, monkeypatch, warned):
    def broken(*_):
        raise ModuleNotFoundError("No module named 'triton'")

    monkeypatch.setattr(lm_head, "_fused_softmax_in_place", broken)
    verify_with_empty_cache = lm_head.cache_with_warnings(lm_head._verify_fused_softmax.__wrapped__)
    monkeypatch.setattr(lm_head, "_verify_fused_softmax", verify_with_empty_cache)
    assert_matches_dense(model.cuda(), random_examples(0), 1e-4)
    assert ["fused softmax" in message for message in warned] == [True]


@needs_flash
@pytest.mark.parametrize(
    ("family", "lora", "checkpointing", "dtype"),
    [
        ("llama", False, False, torch.bfloat16),
        ("mistral", True, True, torch.float16),
        ("gpt2", False, True, torch.float16),
    ],
    ids=str,
)
def test_compiled_layers_need_one_graph_and_no_waiting(family, lora, checkpointing, dtype, loaded, warned):
    model = loaded(family, kernels=False, **NO_DROPOUT).train()
    if lora:
        model = with_lora(model)
    plain = copy.deepcopy(model)
    graphs_before = counters["stats"]["unique_graphs"]
    with patches.activation_checkpointing(model, checkpointing), compiled_layers(model, "bf16", True):
        for seed in range(2):
            assert_rounds_like_the_model(model, plain, random_examples(seed, longest=100), dtype)
        # The first backward pass over this many tokens reads its gradient, to see whether the loss is scaled.
        mixed_gradients(model, sy.loss, random_examples(2, count=10, longest=200), dtype)
        with no_waiting(), torch.autocast("cuda", dtype):
            losses = [sy.loss(model, random_examples(3, count, 500)) for count in (1, 100)]
        with no_waiting():
            (LOSS_SCALE * sum(losses)).backward()
    assert counters["stats"]["unique_graphs"] - graphs_before == 1
    assert not warned


@needs_flash
def test_compiling_changes_no_draw_of_dropout(loaded, tokenizer, warned):
    settings = {"max_steps": 4, "lr": 1e-3, "precision": "fp16", "progress": False, "activation_checkpointing": True}
    runs = []
    for compiled in (False, True):
        model = with_lora(loaded(kernels=False), lora_dropout=0.3)
        history = sy.train(model, tokenizer, random_examples(0), compile=compiled, **settings).history
        runs.append([line[name] for line in history for name in ("loss", "grad_norm")])
    assert runs[1] == pytest.approx(runs[0], rel=5e-3)
    assert not [message for message in warned if "compile" in message or "Going without" in message]


@needs_flash
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_compiled_layers_inside_a_wrapper(wrapper, loaded, warned):
    model = loaded(kernels=False).train()
    plain = loaded(kernels=False).train()
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        if wrapper == "fsdp2":
            for module in (*model.model.layers, model):
                fully_shard(module)
            wrapped = model
        else:
            wrapped = DistributedDataParallel(model)
        with compiled_layers(model, "bf16", True):
            for seed in range(2):
                assert_rounds_like_the_model(wrapped, plain, random_examples(seed), torch.bfloat16)
    finally:
        dist.destroy_process_group()
    assert not warned
