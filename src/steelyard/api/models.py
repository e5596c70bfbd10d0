"""The public function `load`."""

import os
from typing import Any

from steelyard.logging import run_scope
from steelyard.model.loading.lora import add_tokens, apply_lora
from steelyard.model.loading.weights import load_config_and_tokenizer, load_weights
from steelyard.settings.base import parse
from steelyard.settings.model import ModelSettings


@run_scope()
def load(name: str | os.PathLike[str], **settings: Any) -> tuple[Any, Any]:
    """Loads a model and its tokenizer as plain transformers or PEFT objects, on the best device, in eval mode.

    Args:
        name: A hub name, or the folder of a model or an adapter.
        **settings: `lora`, `lora_alpha`, `lora_dropout`, `lora_targets`, `quantize`, `add_tokens`, `precision`,
            `trust_remote_code`. Weights are fp32, except that a frozen base is held in `precision`.

    Returns:
        `(model, tokenizer)`. The model is a `PeftModel` if `lora` is set or `name` is an adapter.
    """
    checked, name = parse(ModelSettings, settings), os.fspath(name)
    _, tokenizer = load_config_and_tokenizer(name, checked)
    new_tokens = add_tokens(tokenizer, checked.add_tokens)
    return apply_lora(load_weights(name, checked), new_tokens, checked).eval(), tokenizer
