"""An airline agent's chats with reasoning on every turn, as branches under Qwen3's template.

The model is the first layers of SmolLM2-135M-Instruct, since the rows have thousands of tokens.
"""

import tempfile
from functools import cache
from itertools import cycle
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import steelyard as sy
from benchmarks.chat_templates import trl_templates
from benchmarks.harness import MODEL, json_lines

LAYERS, BRANCHES_PER_STEP, MAX_LENGTH = 4, 32, 6144


@cache
def _saved() -> tempfile.TemporaryDirectory[str]:
    folder, name = tempfile.TemporaryDirectory(), f"{MODEL}-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=LAYERS)
    model.save_pretrained(folder.name)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder.name)
    return folder


def shallow_model() -> str:
    """Returns the model's folder, which lasts as long as this process."""
    return _saved().name


def steps_of_branches(data: Path, steps: int) -> list[list[sy.Example]]:
    """The first rollout of each task, if it is within `MAX_LENGTH`. GSM8K's worked answers stand in for the reasoning."""
    thoughts = cycle(row["answer"].partition("\n####")[0] for row in json_lines(data / "gsm8k" / "train.jsonl"))
    chats = [row["messages"] for row in json_lines(data / "tau_airline" / "rollouts.jsonl") if row["trial"] == 0]
    for message in (message for chat in chats for message in chat if message["role"] == "assistant"):
        message["reasoning_content"] = next(thoughts)
    tokenizer = AutoTokenizer.from_pretrained(shallow_model())
    settings = {"chat_template": trl_templates()["qwen3"], "max_length": MAX_LENGTH, "long_rows": "drop"}
    branches = list(sy.encode(chats, tokenizer, **settings))
    # A Trainer's steps have one number of rows, so a chat may lie across two.
    return [branches[step * BRANCHES_PER_STEP :][:BRANCHES_PER_STEP] for step in range(steps)]
