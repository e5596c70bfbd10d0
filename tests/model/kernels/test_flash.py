"""What a CPU can test of flash attention and compiled layers. A dense stand-in takes the kernel's place."""

import copy
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from stand_ins.flash import dense_flash_kernel
from tiny import assert_same_gradients, dense_loss, dense_weighted_logprobs, gradients, random_examples, tiny_model

import steelyard as sy
from steelyard.batching.blocks import branch_offsets, branch_paths
from steelyard.batching.micro_batches import Packing, micro_batches
from steelyard.batching.targets import shift
from steelyard.devices import HALF_DTYPES
from steelyard.model import memory, patches
from steelyard.model.forward import tree_attention
from steelyard.model.forward.fast_paths import fast_paths_for, faster_ops
from steelyard.model.kernels import flash
from steelyard.model.kernels.compiled import compiled_layers
from steelyard.settings.fast_paths import is_on


@pytest.fixture
def kernel(monkeypatch):
    """Makes the CPU pass for a GPU, with fp32 for its half precision. Yields the queries of each call."""
    monkeypatch.setattr(flash, "has_flash", lambda device: is_on("flash_attention"))
    monkeypatch.setattr(flash, "HALF_DTYPES", {"fp32": torch.float32})
    with dense_flash_kernel() as calls:
        yield calls


@pytest.fixture
def graphs(kernel, monkeypatch):
    """Traces as the compiler does, but makes no machine code. Returns the list of graphs."""
    made = []
    compile_ = torch.compile

    def backend(graph, inputs, options):
        made.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    # A GPU has none of the CPU's fast paths.
    for name in ("kernels.cpu_lora.faster_forward", "forward.probe.last_mlp"):
        monkeypatch.setattr(f"steelyard.model.{name}", lambda _: None)
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=backend, **options))
    return made


def assert_equals_dense(model, examples, plain=None):
    plain = plain or copy.deepcopy(model).double()
    actual = sy.loss(model, examples)
    expected = dense_loss(plain, examples)
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(gradients(model, actual), gradients(plain, expected), 1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_a_branchs_path_is_what_its_last_node_sees(seed):
    shifted = [shift(example, i) for i, example in enumerate(random_examples(seed, 12, weights=(0,) * 9 + (1,)))]
    for batch in micro_batches(shifted, Packing(), 30, use_kv_cache=True):
        tree = batch.tree
        for stop, path in zip(branch_offsets(tree)[1:], branch_paths(tree), strict=True):
            assert path.tolist() == np.flatnonzero(tree.subtree_end[:stop] >= stop).tolist()


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "granite"])
def test_loss_and_gradients_through_the_kernel(family, kernel, warned):
    model = tiny_model(family, torch.float32)
    examples = random_examples(1)
    sy.loss(model, examples)
    kernel.clear()
    assert_equals_dense(model, examples)
    assert len(kernel) == 2
    assert not warned


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_cached_prefixes_through_the_kernel(family, kernel, monkeypatch):
    model = tiny_model(family, torch.float32)
    examples = [sy.Example([*range(5, 35), i, i + 1, 7], [0] * 31 + [1, 1]) for i in range(40, 50)]
    monkeypatch.setattr(memory, "_CPU_TOKENS", 8)
    with torch.no_grad():
        for values, example in zip(sy.logprobs(model, examples), examples, strict=True):
            torch.testing.assert_close(values, dense_weighted_logprobs(model, example).float())
    assert kernel[-1] <= 8


def test_soft_caps_chunks_and_bushy_trees_go_in_blocks(kernel, monkeypatch):
    assert_equals_dense(tiny_model("gemma2", torch.float32), random_examples(1))
    assert not kernel
    chunks = {"attention_chunk_size": 12, "attn_temperature_tuning": False, "no_rope_layers": [1, 1]}
    chunked = tiny_model("llama4_text", torch.float32, head_dim=8, moe_layers=[], intermediate_size_mlp=48, **chunks)
    assert_equals_dense(chunked, random_examples(1))
    model = tiny_model(dtype=torch.float32)
    bushy = [sy.Example([*range(5, 65), i, 7], [0] * 61 + [1]) for i in range(100, 120)]
    sy.loss(model, bushy)
    kernel.clear()
    assert_equals_dense(model, bushy)
    assert not kernel


def answers_to_one_prompt(count):
    return [sy.Example([*range(5, 105), *range(i, i + 6)], [0] * 100 + [1] * 6) for i in range(110, 110 + count)]


@pytest.mark.parametrize(("key_heads", "takes_flash"), [(1, True), (4, False)])
def test_flash_attention_stays_while_blocks_would_copy_more_keys(key_heads, takes_flash, kernel, monkeypatch):
    monkeypatch.setattr(tree_attention, "_CPU_BLOCK", 102)  # as 1,024 is to a prompt of 1,000
    model = tiny_model(dtype=torch.float32, num_key_value_heads=key_heads)
    sy.loss(model, answers_to_one_prompt(1))
    kernel.clear()
    assert_equals_dense(model, answers_to_one_prompt(5))
    assert bool(kernel) == takes_flash


def test_a_run_says_how_many_batches_fell_to_blocks(kernel, model, tokenizer, warned):
    examples = answers_to_one_prompt(20) + random_examples(0, count=20)
    sy.train(model, tokenizer, examples, batch_size=20, shuffle=False, precision="fp32", progress=False)
    assert [message[:43] for message in warned if "flash" in message] == ["1 of 2 micro-batches had too many branches "]


def test_a_model_with_fp32_weights_is_verified_through_the_kernel_of_its_autocast(kernel, model, monkeypatch):
    monkeypatch.setattr(flash, "HALF_DTYPES", HALF_DTYPES)
    attend = flash.attend

    def on_the_first_branch_only(query, key, value, branches, scale):
        if len(query[0, 0]) < 100:  # the kernel's own check passes
            value = value * (torch.arange(value.shape[2]) < 8)[:, None]
        return attend(query, key, value, branches, scale)

    monkeypatch.setattr(flash, "attend", on_the_first_branch_only)
    assert [fast_paths_for(model, precision).packing.layout for precision in ("fp32", "bf16")] == ["tree", "padded"]


def test_the_kernel_runs_without_cudnn_attention(kernel, model, monkeypatch):
    entered = []
    seen = []
    varlen_attn = flash.varlen_attn

    @contextmanager
    def without_cudnn_attention(_):
        entered.append(True)
        yield
        entered.pop()

    monkeypatch.setattr(flash, "without_cudnn_attention", without_cudnn_attention)
    monkeypatch.setattr(flash, "varlen_attn", lambda *a, **k: seen.append(bool(entered)) or varlen_attn(*a, **k))
    sy.logprobs(model, random_examples(0))
    assert set(seen) == {True}


@pytest.mark.parametrize("is_built", [True, False])
def test_a_build_of_torch_may_lack_the_kernel(is_built, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: is_built)
    assert flash.has_flash(torch.device("cuda")) == is_built


def test_a_wrong_kernel_falls_back_with_one_warning(kernel, model, monkeypatch, warned):
    right = flash.varlen_attn
    monkeypatch.setattr(
        flash, "varlen_attn", lambda *args, **options: right(*args, **options | {"window_size": (-1, 1)})
    )
    for seed in range(2):
        assert_equals_dense(model, random_examples(seed))
    assert ["flash attention" in message for message in warned] == [True]


def test_verification_may_fall_inside_a_checkpointed_layer(kernel, model):
    plain = copy.deepcopy(model).double()
    with patches.activation_checkpointing(model.train(), True):
        sy.loss(model, random_examples(0))
        flash._verify.cache_clear()
        assert_equals_dense(model, random_examples(1), plain)


@pytest.mark.parametrize(
    ("family", "lora", "checkpointing"), [("mistral", False, False), ("llama", True, True), ("gpt2", False, True)]
)
@pytest.mark.slow
def test_one_graph_serves_every_layer_and_length(family, lora, checkpointing, graphs, warned):
    model = tiny_model(family, torch.float32, resid_pdrop=0, attn_pdrop=0, embd_pdrop=0).train()
    if lora:
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    plain = copy.deepcopy(model).double()
    names = list(model.state_dict())
    # The first has as many tokens as the model is wide, and the second has one branch.
    batches = [[sy.Example(list(range(n)), [0] + [1] * (n - 1))] for n in (33, 3)] + [random_examples(0)]
    with patches.activation_checkpointing(model, checkpointing), compiled_layers(model, "bf16", True):
        for examples in batches:
            with faster_ops(model, "fp32"):
                assert_equals_dense(model, examples, plain)
    assert len(graphs) == 1
    assert not warned
    assert list(model.state_dict()) == names
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_wrong_graph_falls_back_with_one_warning(kernel, model, monkeypatch, warned):
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *args: 2 * function(*args))
    plain = copy.deepcopy(model).double()
    with compiled_layers(model.train(), "bf16", True):
        for seed in range(2):
            assert_equals_dense(model, random_examples(seed), plain)
    assert ["compiled layers" in message for message in warned] == [True]


@pytest.mark.parametrize(
    ("family", "precision"), [("llama", "fp32"), ("gemma2", "bf16"), ("lfm2", "bf16"), ("mamba", "bf16")]
)
def test_what_flash_attention_cannot_serve_is_not_compiled(family, precision, warned, monkeypatch):
    monkeypatch.setattr(flash, "has_flash", lambda device: True)
    model = tiny_model(family)
    with compiled_layers(model, precision, True):
        assert not any("forward" in vars(module) for module in model.modules())
    assert ["uncompiled" in message for message in warned] == [True]


def test_asking_to_compile_on_a_cpu_warns(model, warned):
    with compiled_layers(model.train(), "bf16", True):
        assert_equals_dense(model, random_examples(0))
    assert ["uncompiled" in message for message in warned] == [True]
