"""Random weights in Qwen3.5-0.8B's proportions, at half its width and depth, with SmolLM2's tokens."""

import tempfile
from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import MODEL

_SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 12,  # every fourth has attention, and the others Gated DeltaNet
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}


@cache
def _saved() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    tokenizer = AutoTokenizer.from_pretrained(f"{MODEL}-Instruct")
    config = AutoConfig.for_model(
        "qwen3_5_text", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **_SHAPE
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder.name)
    tokenizer.save_pretrained(folder.name)
    return folder


def hybrid_model() -> str:
    """Returns the model's folder, which lasts as long as this process."""
    return _saved().name
