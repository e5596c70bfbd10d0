"""Resumes a run that Steelyard 0.1 began on a model with towers, experts or Mamba layers.

0.1 loaded some families as their text-only class, and left the choice of an adapter's layers to PEFT.
"""

from dataclasses import replace
from typing import Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from steelyard.model import introspect
from steelyard.model.forward.tree_recurrence import mixers_of
from steelyard.model.loading.lora import apply_lora, has_adapter, untrained_adapter_settings
from steelyard.model.loading.lora_targets import towers_pattern
from steelyard.runs.checkpoint import Checkpoint
from steelyard.runs.fingerprint import model_fingerprint
from steelyard.runs.migrations import FIRST_RELEASE, release_of
from steelyard.settings.model import ModelSettings


def apply_lora_as_in_release(release: str | None, model: Any, new_tokens: list[int], settings: ModelSettings) -> Any:
    """Adds the adapter to the layers that `release` chose. For 0.1, an untrained one from `sy.load` is made again."""
    if release != FIRST_RELEASE:
        return apply_lora(model, new_tokens, settings)
    has_experts = any("expert" in path for path, _ in model.named_modules())
    may_differ = introspect.towers_of(model) or has_experts or introspect.fused_experts_of(model) or mixers_of(model)
    loaded_with = untrained_adapter_settings(model)
    if not may_differ or (has_adapter(model) and loaded_with is None):
        return apply_lora(model, new_tokens, settings)
    settings = loaded_with or settings
    targets = {
        "target_modules": _as_given(settings.lora_targets),
        "exclude_modules": towers_pattern(model) if _was_text_only(model) else None,
    }
    if loaded_with is None:
        return apply_lora(model, new_tokens, settings, targets)
    readapted = apply_lora(model.unload(), new_tokens, settings, targets)
    vars(model).update(vars(readapted))  # the user holds `model`, so it has to change in place
    return model


def with_current_names(checkpoint: Checkpoint, model: Any) -> Checkpoint:
    """Makes a checkpoint of this model's text-only class fit the model. Any other is returned as it is."""
    prefixes = introspect.text_only_prefixes(model)
    if not prefixes or release_of(checkpoint.state) != FIRST_RELEASE or not _was_text_only(model):
        return checkpoint
    old, new = prefixes
    weights = {name.replace(new, old, 1): weight for name, weight in introspect.text_parameters(model).items()}
    fingerprints = checkpoint.state["fingerprints"]
    if fingerprints["the model"] != model_fingerprint(weights):
        return checkpoint
    fingerprints = fingerprints | {"the model": model_fingerprint(dict(model.named_parameters()))}
    return replace(checkpoint, state=checkpoint.state | {"fingerprints": fingerprints}, text_only=True)


def _as_given(recorded: list[str] | None) -> list[str] | str:
    """Recovers the targets that the user gave. 0.1 recorded the last names of the adapted layers and their wrappers."""
    if not recorded or "linear" in recorded:  # each layer of Gemma 4's towers wraps a layer of that name
        return "all-linear"
    return [name for name in recorded if name != "experts"]


def _was_text_only(model: Any) -> bool:
    transformer = introspect.transformer_of(model)
    loaded_as = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(transformer.config.model_type)
    return loaded_as not in (None, type(transformer).__name__.removeprefix("FSDP"))
