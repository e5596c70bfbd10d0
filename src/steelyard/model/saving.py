"""Writes a model as plain transformers or PEFT load it."""

import copy
from pathlib import Path
from typing import Any

from torch import nn
from transformers import GenerationConfig

from steelyard.errors import SteelyardError
from steelyard.model import introspect
from steelyard.model.lora import save_pretrained
from steelyard.model.quantisation import quantisation_of


def merged(model: Any) -> Any:
    """The transformers model with its adapter's effect in its own weights."""
    transformer = introspect.transformer_of(model)
    if quantisation_of(model):
        raise SteelyardError("The adapter's base is stored quantised. Name its original in adapter_config.json.")
    if not hasattr(model, "merge_and_unload"):
        raise SteelyardError("This kind of adapter cannot be merged. Keep it beside its base.")
    # An adapter on one of several tied matrices must not be merged into the others.
    shared = transformer.get_input_embeddings().weight
    tied = [module for module in transformer.modules() if vars(module)["_parameters"].get("weight") is shared]
    if len(tied) > 1 and any(
        getattr(module, "base_layer", None) in tied for module in transformer.modules() if hasattr(module, "lora_A")
    ):
        for module in tied:
            module.weight = nn.Parameter(shared.detach().clone())
        introspect.text_config(model).tie_word_embeddings = transformer.config.tie_word_embeddings = False
    return model.merge_and_unload()


def save(model: Any, tokenizer: Any, folder: Path, chat_template: str | None = None, weights: Any = None) -> None:
    """Writes a model or an adapter as plain transformers or PEFT load it. `weights` stand in for sharded ones."""
    transformer = introspect.transformer_of(model)
    generation = getattr(transformer, "generation_config", None)
    # transformers loads generation settings that it refuses to save, which must not cost the weights.
    transformer.generation_config, misplaced = GenerationConfig(), introspect.misplaced_generation_settings(model)
    for name in misplaced:
        delattr(transformer.config, name)
    try:
        save_pretrained(model, folder, state_dict=weights)
    finally:
        transformer.generation_config = generation
        vars(transformer.config).update(misplaced)
    if generation is not None:
        vars(generation := copy.copy(generation)).update(misplaced)
        generation.to_json_file(folder / "generation_config.json")
    if chat_template is not None:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
