"""The public function `load`."""

import os
from typing import Any

from steelyard.api.arguments import saved_model
from steelyard.logging import run_scope
from steelyard.model.loading.lora import add_tokens, apply_lora
from steelyard.settings.base import parse
from steelyard.settings.model import ModelSettings


@run_scope()
def load(name: str | os.PathLike[str], **settings: Any) -> tuple[Any, Any]:
    """Loads a model and its tokenizer as plain transformers or PEFT objects, on the best device, in eval mode.

    A model from a run's folder remembers the run's templates, chat settings and generation settings. The other
    functions use them as their defaults.

    Args:
        name: A hub name, or the folder of a model, an adapter, a run or a checkpoint.
        **settings: `lora`, `lora_alpha`, `lora_dropout`, `lora_targets`, `dora`, `seed`, `quantize`, `add_tokens`,
            `precision`, `trust_remote_code`. Weights are fp32, except that a frozen base model is held in `precision`.
            A run that was trained in fp32 is loaded in fp32 by default.
            For a run, `best=True` loads its best model and `step=200` loads a checkpoint, instead of its final model.

    Returns:
        `(model, tokenizer)`. The model is a `PeftModel` if `lora` is set or `name` is an adapter.
    """
    saved = saved_model(name, settings)
    if saved.origin.brings_settings and saved.origin.config.get("precision") == "fp32":
        settings.setdefault("precision", "fp32")  # otherwise `auto` might round the base of the run's adapter
    checked = parse(ModelSettings, settings)
    _, tokenizer = saved.config_and_tokenizer(checked)
    new_tokens = add_tokens(tokenizer, checked.add_tokens)
    model = apply_lora(saved.weights(checked), new_tokens, checked)
    return model.eval(), tokenizer
