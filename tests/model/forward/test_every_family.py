"""Every causal family in transformers that can be shrunk by the usual names: its fast paths, loss and gradients."""

import pytest
import torch
from tiny import VOCABULARY, assert_same_gradients, dense_loss, dense_weighted_logprobs, gradients, random_examples
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import steelyard as sy
from steelyard.model.forward.fast_paths import fast_paths_for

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
# The layout and the LM head of each family as it is shrunk here, which leaves LFM2 without its convolutions.
FAMILIES_BY_PATH = {
    ("tree", "linear"): """
        afmoe apertus apertus1p5_text arcee aria_text axk1 beam bert bert-generation biogpt bitnet codegen cohere
        cohere2 cohere2_moe ctrl cwm deepseek_v3 diffllama electra ernie ernie4_5 ernie4_5_moe exaone exaone4
        exaone_moe falcon falcon_h1 flex_olmo flint gemma gemma2 gemma3_text glm glm4 glm4_moe glm4_moe_lite gpt-sw3
        gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoehybrid
        granitemoeshared helium hrm_text hy_v3 hyperclovax internlm3 iquestcoder jais2 jetmoe kimi_linear kolibri1
        laguna lara_mini lfm2 lfm3 llama longcat_flash mellum minicpm3 minicpm5_moe minimax_m2 minimax_m3_vl_text
        ministral3 mistral mixtral modernbert-decoder moshi nanochat nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt
        param2moe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
        roc_bert sarvam_mla sarvam_moe seed_oss smollm3 solar_open stablelm starcoder2 vaultgemma whisper youtu
    """,
    ("padded", "linear"): """
        axk2 bailing_hybrid bamba bart big_bird bigbird_pegasus blenderbot blenderbot-small bloom camembert
        data2vec-text doge falcon_mamba gpt_neox_japanese hy_v4 inkling2_loop_text inkling2_text inkling_text jamba
        llama4_text mamba marian mbart megatron-bert minimax mpt mvp openai-gpt pegasus plbart qwen4_moe_text
        qwen4_text recurrent_gemma rembert roberta roberta-prelayernorm roformer rwkv trocr xglm xlm-roberta
        xlm-roberta-xl xlstm
    """,
    ("single", "linear"): """
        cpmant xlm xlnet
    """,
    ("tree", "module"): """
        dory ergo
    """,
}
PATHS = {family: path for path, families in FAMILIES_BY_PATH.items() for family in families.split()}


def shrunk(family):
    default = AutoConfig.for_model(family)
    settings = {name: value for name, value in SMALL.items() if getattr(default, name, None) is not None}
    if hasattr(default, "qk_rope_head_dim") or isinstance(getattr(type(default), "head_dim", None), property):
        settings.pop("head_dim", None)
    if hasattr(default, "is_decoder"):
        settings["is_decoder"] = True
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
def test_fast_paths_logprobs_loss_and_gradients(family):
    examples = random_examples(1, count=5, longest=90)
    try:
        model = shrunk(family)
        expected_loss = dense_loss(model, examples)
        assert expected_loss.isfinite()
    except Exception:
        if family in PATHS:
            raise
        pytest.skip("transformers cannot run it when it is shrunk by the usual names")
    expected_gradients = gradients(model, expected_loss)

    paths = fast_paths_for(model)
    if family in PATHS:  # a family that a later transformers adds may take any path
        assert (paths.packing.layout, paths.head) == PATHS[family]
    with torch.no_grad():
        expected = torch.cat([dense_weighted_logprobs(model, example) for example in examples])
        torch.testing.assert_close(torch.cat(sy.logprobs(model, examples)).double(), expected, atol=2e-4, rtol=0)
    loss = sy.loss(model, examples)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-4)
    assert_same_gradients(gradients(model, loss), expected_gradients, 5e-4)  # both sides round in fp32


@pytest.mark.parametrize("family", [family for family, (layout, _) in PATHS.items() if layout == "tree"])
def test_generation_after_a_shared_prefix(family, tokenizer):
    model = shrunk(family)
    prompts = [f"{'the football is good, one two three. ' * 4}{end}" for end in ("no", "Answer: yes", "the cat is")]
    settings = {"max_new_tokens": 6, "do_sample": False, "progress": False}
    expected = sy.generate(model, tokenizer, prompts, fast_paths="kv_cache=off", **settings)
    assert sy.generate(model, tokenizer, prompts, **settings) == expected
