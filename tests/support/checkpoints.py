"""Tiny versions of recent checkpoints, built with the same model classes as the published ones."""

import copy

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import VOCABULARY
from tiny_tokenizers import CHATML, tiny_tokenizer
from transformers import AutoConfig

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = {
    **_TEXT,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 16}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_4 = {**_TEXT, **_WINDOWS, "global_head_dim": 8, "vocab_size_per_layer_input": VOCABULARY}
_GEMMA_4 |= {"hidden_size_per_layer_input": 8}
_GEMMA_4_VISION = {**_VISION, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16, "patch_size": 2}
_GEMMA_4_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
_GEMMA_4_AUDIO |= {"subsampling_conv_channels": [8, 4]}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 16}

# name: (class, model type, config)
CHECKPOINTS = {
    "Qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        {"text_config": {**_DELTA, "rope_parameters": _MROPE}, "vision_config": _QWEN_VISION},
    ),
    "Qwen3.5 MoE": (
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        {
            "text_config": {**_DELTA, **_EXPERTS, **_SHARED_EXPERT, "rope_parameters": _MROPE},
            "vision_config": _QWEN_VISION,
        },
    ),
    "Qwen3-Next": ("Qwen3NextForCausalLM", "qwen3_next", {**_DELTA, **_EXPERTS, **_SHARED_EXPERT}),
    "Qwen3 MoE": ("Qwen3MoeForCausalLM", "qwen3_moe", {**_TEXT, **_EXPERTS}),
    "Qwen3-VL": (
        "Qwen3VLForConditionalGeneration",
        "qwen3_vl",
        {
            "text_config": {**_TEXT, "rope_parameters": _MROPE},
            "vision_config": {**_QWEN_VISION, "deepstack_visual_indexes": [0]},
        },
    ),
    "Gemma 3": (
        "Gemma3ForConditionalGeneration",
        "gemma3",
        {
            "text_config": {**_TEXT, **_WINDOWS},
            "vision_config": {**_VISION, "image_size": 8, "patch_size": 2},
            "mm_tokens_per_image": 4,
        },
    ),
    "Gemma 4": (
        "Gemma4ForConditionalGeneration",
        "gemma4",
        {"text_config": _GEMMA_4, "vision_config": _GEMMA_4_VISION, "audio_config": _GEMMA_4_AUDIO},
    ),
    "Gemma 4 MoE": (
        "Gemma4ForConditionalGeneration",
        "gemma4",
        {
            "text_config": {**_GEMMA_4, **_EXPERTS, "enable_moe_block": True, "top_k_experts": 2},
            "vision_config": _GEMMA_4_VISION,
        },
    ),
    "Mistral 3": (
        "Mistral3ForConditionalGeneration",
        "mistral3",
        {
            "text_config": {**_TEXT, "model_type": "mistral"},
            "vision_config": {**_VISION, "model_type": "pixtral", "head_dim": 8, "image_size": 8, "patch_size": 2},
        },
    ),
    "gpt-oss": (
        "GptOssForCausalLM",
        "gpt_oss",
        {**_TEXT, **_WINDOWS, "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "LFM2": ("Lfm2ForCausalLM", "lfm2", {**_TEXT, "layer_types": ["conv", "full_attention"]}),
    "Nemotron-H": (
        "NemotronHForCausalLM",
        "nemotron_h",
        {
            **{name: value for name, value in _TEXT.items() if name != "num_hidden_layers"},
            "hybrid_override_pattern": "M*-ME",
            "mamba_num_heads": 4,
            "mamba_head_dim": 8,
            "n_groups": 2,
            "ssm_state_size": 8,
            "chunk_size": 16,
            "n_routed_experts": 4,
            "moe_intermediate_size": 16,
            "moe_shared_expert_intermediate_size": 16,
        },
    ),
    "Granite 4": (
        "GraniteMoeHybridForCausalLM",
        "granitemoehybrid",
        {
            **_TEXT,
            "layer_types": ["mamba", "attention"],
            "position_embedding_type": "nope",
            "mamba_n_heads": 8,
            "mamba_d_head": 8,
            "mamba_d_state": 8,
            "mamba_chunk_size": 16,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "shared_intermediate_size": 16,
        },
    ),
}
HYBRIDS = ["Qwen3.5", "Qwen3.5 MoE", "Qwen3-Next", "LFM2", "Nemotron-H", "Granite 4"]


def published_class(name):
    class_name, _, _ = CHECKPOINTS[name]
    return getattr(transformers, class_name)


def tiny_checkpoint(name, dtype=torch.float32):
    """Returns a model in eval mode. Its recurrent states decay slowly, so that a wrong state changes the result."""
    _, model_type, settings = CHECKPOINTS[name]
    torch.manual_seed(0)
    model = published_class(name)(AutoConfig.for_model(model_type, **copy.deepcopy(settings)))
    with torch.no_grad():
        for path, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
            if path.endswith("A_log"):
                parameter.uniform_(-4, -1)
            elif path.endswith(("sinks", "dt_bias", "conv1d.weight")):
                parameter.normal_()
    return model.to(dtype).eval()


def save_checkpoint(name, folder, dtype=torch.float32):
    """Also saves a processor's config and multi-token-prediction tensors, if the real checkpoint has them."""
    _, _, settings = CHECKPOINTS[name]
    model = tiny_checkpoint(name, dtype)
    model.save_pretrained(folder)
    tiny_tokenizer("bos", CHATML).save_pretrained(folder)
    if "vision_config" in settings:
        (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
    if name.startswith(("Qwen3.5", "Qwen3-Next")):
        tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(32, 64).to(dtype)}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
