"""An airline agent's chats: its rollouts as they are, and with reasoning on every turn.

The rows have thousands of tokens, so each model is a small Llama with random weights. Its vocabulary is small too,
which leaves the LM head about the share of the work that it has in SmolLM2-135M on these rows.
"""

import tempfile
from functools import cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import steelyard as sy
from benchmarks.chat_templates import byte_tokenizer, trl_templates
from benchmarks.harness import MODEL, json_lines

ROLLOUTS_PER_STEP = 8
BRANCHES_PER_STEP = 32
MAX_LENGTH = 6144
_VOCABULARY = 4096
_HEAD_SIZE = 64
_QUERY_HEADS_PER_KV_HEAD = 3
Steps = list[list[sy.Example]]


@cache
def _saved(width: int, layers: int) -> tempfile.TemporaryDirectory[str]:
    heads = width // _HEAD_SIZE
    shape = {
        "hidden_size": width,
        "intermediate_size": width * 8 // 3,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // _QUERY_HEADS_PER_KV_HEAD,
    }
    config = AutoConfig.for_model("llama", vocab_size=_VOCABULARY, max_position_embeddings=MAX_LENGTH, **shape)
    folder = tempfile.TemporaryDirectory()
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder.name)
    byte_tokenizer().save_pretrained(folder.name)
    return folder


def small_model(width: int, layers: int) -> str:
    """Returns the folder of a model in SmolLM2's proportions, which lasts as long as this process."""
    return _saved(width, layers).name


def steps_of_rollouts(data: Path, steps: int) -> Steps:
    """Returns steps of the rollouts, in the file's order. Under Qwen2.5's template each is one example."""
    chats = [row["messages"] for row in json_lines(data / "tau_airline" / "rollouts.jsonl")]
    return _steps(chats, "qwen2_5", ROLLOUTS_PER_STEP, steps)


def steps_of_branches(data: Path, steps: int) -> Steps:
    """Returns steps of each task's first two rollouts, under Qwen3's template.

    GSM8K's worked answers stand in for the reasoning.
    """
    answers = [row["answer"] for row in json_lines(data / "gsm8k" / "train.jsonl")]
    thoughts = cycle(answer.partition("\n####")[0] for answer in answers)
    rows = json_lines(data / "tau_airline" / "rollouts.jsonl")
    chats = []
    for trial in (0, 1):
        chats += [row["messages"] for row in rows if row["trial"] == trial]
    for chat in chats:
        for message in chat:
            if message["role"] == "assistant":
                message["reasoning_content"] = next(thoughts)
    return _steps(chats, "qwen3", BRANCHES_PER_STEP, steps)


def _steps(chats: list[Any], template: str, size: int, steps: int) -> Steps:
    """Leaves out what is longer than `MAX_LENGTH`, and starts again when the chats run out."""
    settings = {"chat_template": trl_templates()[template], "max_length": MAX_LENGTH, "long_rows": "drop"}
    encoded = sy.encode(chats, AutoTokenizer.from_pretrained(f"{MODEL}-Instruct"), **settings)
    examples = cycle(sy.Example([token % _VOCABULARY for token in each.tokens], each.weights) for each in encoded)
    # Every step of a Trainer has the same number of examples, so a chat's branches may be split between two steps.
    return [list(islice(examples, size)) for _ in range(steps)]
