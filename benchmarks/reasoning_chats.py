"""An airline agent's chats with reasoning on every turn, as branches under Qwen3's template.

The rows have thousands of tokens, so the model is a small Llama with random weights. Its vocabulary is small too,
which leaves the LM head about the share of the work that it has in SmolLM2-135M on these rows.
"""

import tempfile
from functools import cache
from itertools import cycle
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import steelyard as sy
from benchmarks.chat_templates import byte_tokenizer, trl_templates
from benchmarks.harness import MODEL, json_lines

BRANCHES_PER_STEP, MAX_LENGTH, _VOCABULARY = 32, 6144, 4096
_SHAPE = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3, "num_key_value_heads": 1}


@cache
def _saved() -> tempfile.TemporaryDirectory[str]:
    folder, sizes = tempfile.TemporaryDirectory(), {"vocab_size": _VOCABULARY, "max_position_embeddings": MAX_LENGTH}
    config = AutoConfig.for_model("llama", num_hidden_layers=4, **_SHAPE, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder.name)
    byte_tokenizer().save_pretrained(folder.name)
    return folder


def small_model() -> str:
    """Returns the model's folder, which lasts as long as this process."""
    return _saved().name


def steps_of_branches(data: Path, steps: int) -> list[list[sy.Example]]:
    """Each task's first rollout, if it is within `MAX_LENGTH`. GSM8K's worked answers stand in for reasoning."""
    thoughts = cycle(row["answer"].partition("\n####")[0] for row in json_lines(data / "gsm8k" / "train.jsonl"))
    chats = [row["messages"] for row in json_lines(data / "tau_airline" / "rollouts.jsonl") if row["trial"] == 0]
    for message in (message for chat in chats for message in chat if message["role"] == "assistant"):
        message["reasoning_content"] = next(thoughts)
    tokenizer = AutoTokenizer.from_pretrained(f"{MODEL}-Instruct")
    settings = {"chat_template": trl_templates()["qwen3"], "max_length": MAX_LENGTH, "long_rows": "drop"}
    encoded = sy.encode(chats, tokenizer, **settings)
    branches = [sy.Example([token % _VOCABULARY for token in each.tokens], each.weights) for each in encoded]
    # A Trainer's steps have one number of rows, so a chat may lie across two.
    return [branches[step * BRANCHES_PER_STEP :][:BRANCHES_PER_STEP] for step in range(steps)]
