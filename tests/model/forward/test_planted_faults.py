"""Each verifier rejects a planted fault in half precision, where rounding could hide it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from tiny import random_examples, tiny_model

import steelyard as sy
from steelyard.devices import HALF_DTYPES
from steelyard.generation.decoders import UncachedDecoder, decoder_for
from steelyard.model.forward import tree_attention
from steelyard.model.forward.fast_paths import fast_paths_for
from steelyard.model.kernels import block_attention
from steelyard.settings.fast_paths import switched

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def attend_to_padding(stack):
    def without_mask(module, args, kwargs):
        mask = kwargs.get("attention_mask")
        return args, kwargs | {"attention_mask": None if mask is None else torch.ones_like(mask)}

    stack.register_forward_pre_hook(without_mask, with_kwargs=True)


def leak_between_sequences(module):
    module.register_forward_hook(lambda _, __, output: output + 0.02 * (output.roll(1, dims=0) - output))


@halves
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bart"])
@pytest.mark.partly_slow(quick=4)
def test_a_decoder_that_attends_to_padding_gets_none(family, dtype):
    model = tiny_model(family, dtype)
    assert decoder_for(copy.deepcopy(model)).can_pad
    attend_to_padding(model.get_encoder() if model.config.is_encoder_decoder else model.base_model)
    with switched({"cpu_packed_t5": False}):  # which has no padding
        assert not decoder_for(model).can_pad


@halves
@pytest.mark.parametrize("family", ["t5", "bart"])
def test_an_encoder_that_attends_to_padding_scores_examples_one_by_one(family, dtype):
    model = tiny_model(family, dtype)
    attend_to_padding(model.get_encoder())
    with switched({"cpu_packed_t5": False}):  # which has no padding
        assert fast_paths_for(model).packing.layout == "single"


@halves
def test_a_faint_leak_between_padded_examples_is_found(dtype):
    model = tiny_model("bloom", dtype)
    leak_between_sequences(model.transformer.h[0].input_layernorm)
    assert fast_paths_for(model).packing.layout == "single"
    assert decoder_for(model).decoder is UncachedDecoder


@halves
def test_a_faint_leak_between_packed_examples_is_found(dtype, monkeypatch):
    bias = tree_attention.TreeMask.bias
    monkeypatch.setattr(tree_attention.TreeMask, "bias", lambda *args: bias(*args).clamp_min(-5))
    assert fast_paths_for(tiny_model(dtype=dtype)).packing.layout == "padded"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_leak_that_only_autocast_reaches_is_found_for_that_precision(precision, model, monkeypatch):
    bias = tree_attention.TreeMask.bias

    def leaking_in_half_precision(*args):
        return bias(*args).clamp_min(-5) if seen_dtypes[-1] != torch.float32 else bias(*args)

    seen_dtypes = []
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda *call: seen_dtypes.append(call[2].dtype))
    monkeypatch.setattr(tree_attention.TreeMask, "bias", leaking_in_half_precision)
    assert fast_paths_for(model).packing.layout == "tree"
    assert fast_paths_for(model, precision).packing.layout == "padded"
    with torch.autocast("cpu", HALF_DTYPES[precision]):
        assert fast_paths_for(model).packing.layout == "padded"
    assert fast_paths_for(model).packing.layout == "tree"


def test_a_fault_that_bf16_would_hide_is_still_found_in_fp32_weights(model, monkeypatch):
    attend = block_attention.attend
    monkeypatch.setattr(block_attention, "attend", lambda *args, **options: 1.002 * attend(*args, **options))
    assert fast_paths_for(copy.deepcopy(model).bfloat16()).packing.layout == "tree"
    assert fast_paths_for(model, "bf16").packing.layout == "padded"


def test_an_outcome_in_fp32_does_not_stand_for_tf32(model, monkeypatch):
    attend = block_attention.attend
    # An error of TF32's size, which only the tolerance of TF32 allows.
    monkeypatch.setattr(block_attention, "attend", lambda *args, **options: 1.002 * attend(*args, **options))
    assert fast_paths_for(model).packing.layout == "padded"
    original = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "tf32"
    try:
        assert fast_paths_for(model).packing.layout == "tree"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = original


def test_attention_dropout_does_not_reach_a_kernel_for_inference(monkeypatch):
    """The MPS kernel for inference raises an error if it is given dropout."""
    attention = F.scaled_dot_product_attention

    def as_on_mps(query, key, value, attn_mask=None, dropout_p=0.0, **options):
        if dropout_p and not torch.is_grad_enabled():
            raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout")
        return attention(query, key, value, attn_mask, dropout_p, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", as_on_mps)
    assert fast_paths_for(tiny_model("gpt2", torch.float32)).packing.layout == "tree"


@halves
def test_another_kernel_without_a_backward_pass_is_named(dtype, caplog):
    model = tiny_model(dtype=dtype)
    model.model.layers[1].mlp.act_fn.forward = lambda x: F.silu(x.detach())
    sy.loss(model, random_examples(0))
    assert "No gradient passes through model.layers.1.mlp.act_fn" in caplog.text
