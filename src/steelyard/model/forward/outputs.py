"""Checks a model's logits, which other libraries' patches may truncate or replace by hidden states."""

from typing import Any

from torch import Tensor, nn

from steelyard.errors import SteelyardError
from steelyard.model import introspect


def check_length(returned: int, length: int, *, is_tree: bool = False) -> None:
    """Refuses a forward pass that has `returned` fewer positions than the `length` of its input."""
    if returned < length:
        for_tree = " and turn the fast path prefix_tree off" if is_tree else ""
        raise SteelyardError(
            f"The model was given {length:,} tokens in one sequence and returned {returned:,} positions, so it cuts "
            "its input. Load it with a larger max_seq_length, or keep max_length (plus max_new_tokens, to generate) "
            f"within {returned:,}{for_tree}."
        )


def logits_of(model: nn.Module, output: Any) -> Tensor:
    """Returns the logits of a model's output, `[sequences, positions, vocabulary]`."""
    logits = getattr(output, "logits", None)
    name = type(introspect.transformer_of(model)).__name__
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        raise SteelyardError(f"{name} gives no logits. Load the model with sy.load or AutoModelForCausalLM.")
    head = introspect.lm_head_of(model)
    width = logits.shape[-1]
    if width == getattr(head, "in_features", None) and width != getattr(head, "out_features", None):
        raise SteelyardError(
            f"{name} gives hidden states in place of logits. Remove UNSLOTH_RETURN_HIDDEN_STATES from os.environ."
        )
    return logits
