"""Every causal family in transformers that can be shrunk by the usual names, whichever path it takes."""

import contextlib

import pytest
import torch
from tiny import VOCABULARY, dense_weighted_logprobs, random_examples
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import steelyard as sy
from steelyard.model.fast_paths import fast_paths_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "word_embed_proj_dim", "embedding_size"], 64),
    **dict.fromkeys(
        ["intermediate_size", "moe_intermediate_size", "ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"], 32
    ),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "num_layers", "decoder_layers"], 4),
    **dict.fromkeys(["num_attention_heads", "n_head", "decoder_attention_heads", "num_key_value_heads"], 4),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts"], 8),
    **dict.fromkeys(["sliding_window", "attention_chunk_size"], 16),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    **dict.fromkeys(["n_group", "topk_group", "bos_token_id", "pad_token_id"], 1),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "mamba_d_state", "ssm_state_size", "state_size"], 8),
    **dict.fromkeys(["mamba_d_head", "mamba_head_dim", "mamba_chunk_size", "chunk_size"], 16),
    **{
        "linear_head_dim": 8,
        "linear_num_heads": 4,
        "mamba_d_ssm": 128,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "n_groups": 1,
    },
    **{"num_experts_per_tok": 2, "eos_token_id": 2, "head_dim": 16, "rotary_dim": 8},
}


def shrunk(family):
    default = AutoConfig.for_model(family)
    settings = {name: value for name, value in SMALL.items() if getattr(default, name, None) is not None}
    if hasattr(default, "qk_rope_head_dim") or isinstance(getattr(type(default), "head_dim", None), property):
        settings.pop("head_dim", None)
    settings |= {"is_decoder": True} if hasattr(default, "is_decoder") else {}
    config = AutoConfig.for_model(family, **settings)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > 2e7:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings), dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()


@pytest.mark.parametrize("family", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_logprobs_equal_the_models_own(family, record_property):
    examples, expected = random_examples(1, count=5, longest=90), None
    with contextlib.suppress(Exception), torch.no_grad():  # then it is transformers that cannot run it
        model = shrunk(family)
        expected = torch.cat([dense_weighted_logprobs(model, example) for example in examples])
    if expected is None or not expected.isfinite().all():
        pytest.skip("it does not run when shrunk by the usual names")
    paths = fast_paths_for(model)
    record_property("path", f"{paths.packing.layout} {paths.head}")
    with torch.no_grad():
        torch.testing.assert_close(torch.cat(sy.logprobs(model, examples)).double(), expected, atol=2e-4, rtol=0)
    weights = torch.tensor([weight for example in examples for weight in example.weights if weight]).double()
    losses = torch.where(weights > 0, -expected, -(-expected.expm1()).log())
    loss = sy.loss(model, examples)
    assert loss.item() == pytest.approx((weights.abs() @ losses / weights.abs().sum()).item(), rel=1e-4)
