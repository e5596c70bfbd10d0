"""Gives a model a LoRA adapter and new tokens, and merges an adapter.

PEFT is slow to import, so the functions that need it import it themselves.
"""

import copy
import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from steelyard import compat
from steelyard.device_memory import is_out_of_memory
from steelyard.devices import fork_rng, input_device
from steelyard.errors import SteelyardError, counted, first_line
from steelyard.logging import warn_once, without_warnings
from steelyard.model import introspect
from steelyard.model.loading import bases, first_weights
from steelyard.model.loading.bare_copy import bare_copy
from steelyard.model.loading.lora_targets import (
    adapted_targets,
    check_dora_targets,
    choose_targets,
    peft_targets,
    short_names,
)
from steelyard.model.loading.quantisation import quantisation_of
from steelyard.settings.base import part_of
from steelyard.settings.model import DORA_ON_8_BITS, ModelSettings
from steelyard.settings.training import TrainSettings

EMBEDDING = re.compile(
    r"(embed_tokens|wte|word_embeddings|embed_in|shared|lm_head)(\.token_adapter)?(\.base_layer)?\.weight$"
)
# These attributes are set on the user's model, so that `deepcopy` keeps them.
_ADDED_TOKENS = "steelyard_added_tokens"
_PEFT_MODEL = "steelyard_peft_model"
_TRAINED = "steelyard_trained"
_LORA_SETTINGS = "steelyard_lora_settings"


def has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def lora_settings(model: Any) -> dict[str, Any]:
    """Returns the settings that would give the model's LoRA adapter; empty if it has none."""
    config = next(iter(getattr(model, "peft_config", {}).values()), None)
    if not hasattr(config, "lora_alpha"):
        return {}
    assert config is not None
    return {
        "lora": config.r,
        "lora_alpha": float(config.lora_alpha),
        "lora_dropout": float(config.lora_dropout),
        "lora_targets": short_names(model, adapted_targets(model)),
        "dora": bool(getattr(config, "use_dora", False)),
    }


def link_to_adapter(model: Any, peft_model: Any) -> None:
    """Makes the model inside a PEFT model save the adapter, and lets `apply_lora` find the wrapper.

    PEFT puts its layers into the model that it wraps, whose `save_pretrained` would write names that nothing loads.
    """
    vars(model)[_PEFT_MODEL] = peft_model
    vars(model)["save_pretrained"] = partial(save_pretrained, model)


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    """Calls the model's `save_pretrained`. A transformers model that holds PEFT's layers saves them as an adapter."""
    is_unwrapped = isinstance(model, PreTrainedModel) and has_adapter(model)
    with compat.saving_as_adapter(model) if is_unwrapped else nullcontext():
        type(model).save_pretrained(model, *args, **kwargs)


def apply_lora(
    model: Any, new_tokens: list[int], settings: ModelSettings, targets: dict[str, Any] | None = None
) -> Any:
    """Returns the model with embeddings for the new tokens, inside a PEFT model if `lora` is set or was before.

    The seed decides the new weights. Those that an earlier call drew are drawn again from this seed, unless they
    have been changed since, or `sy.load` was given a seed for them.

    `targets` are arguments of PEFT's `LoraConfig` that take the place of `lora_targets`.
    """
    attributes = vars(introspect.transformer_of(model))
    wrapper = vars(model).get(_PEFT_MODEL)
    if wrapper is not None and has_adapter(model) and wrapper.peft_config is model.peft_config:
        model = wrapper
    known = attributes.get(_ADDED_TOKENS, [])
    if has_adapter(model) and not set(new_tokens) <= set(trainable_tokens(model)):
        raise SteelyardError(
            "add_tokens: the model's adapter cannot train new tokens. Give add_tokens together with lora."
        )
    tokens = list(dict.fromkeys([*known, *new_tokens]))
    add_adapter = None
    if settings.lora and has_adapter(model):
        _check_same_adapter(model, settings)
        warn_once("The model already has this adapter, so training goes on from it. To start afresh, load it again.")
    elif settings.lora:
        adapter_settings = part_of(settings, ModelSettings)
        attributes[_LORA_SETTINGS] = adapter_settings
        chosen = []
        if targets is None:
            chosen = choose_targets(model, settings.lora_targets, settings.lora_dropout)
        if settings.dora:
            check_dora_targets(model, chosen)
            if quantisation_of(model) == "8bit":
                raise SteelyardError(DORA_ON_8_BITS)
        targets = targets or peft_targets(model, chosen)
        add_adapter = partial(_add_lora, new_tokens=tokens, settings=adapter_settings, targets=targets)

    needed_vocab_size = max(new_tokens, default=-1) + 1
    model = _draw_weights(model, needed_vocab_size, add_adapter, settings)
    if tokens:  # so that an adapter that is added later trains them
        attributes[_ADDED_TOKENS] = tokens
    if add_adapter:
        missed = sorted(set(chosen) - set(adapted_targets(model)))
        if missed:  # PEFT rewrites the targets of some families
            warn_once(f"PEFT has left {counted(len(missed), 'layer')} out of the adapter, such as {missed[0]}.")
        bases.note_base(model, is_new_adapter=True, is_trained=bool(attributes.get(_TRAINED)))
        _warn_of_unsaved_base(model, settings)
    elif has_adapter(model):
        bases.note_base(model)
    return model


def _draw_weights(
    model: Any, vocab_size: int, add_adapter: Callable[[Any], Any] | None, settings: ModelSettings
) -> Any:
    """Grows the embeddings to `vocab_size` and then adds the adapter, from one stream of random numbers."""
    size = introspect.text_config(model).vocab_size
    draw = first_weights.Draw(settings.seed, size, add_adapter)
    earlier = first_weights.untouched_draw(model)
    has_new_weights = vocab_size > size or add_adapter is not None
    if not has_new_weights and (earlier is None or earlier.seed == settings.seed):
        return model
    with first_weights.seeded(settings.seed, input_device(model)):
        if earlier:
            _draw_again(model, earlier)
            draw = first_weights.Draw(settings.seed, earlier.first_new_row, add_adapter or earlier.add_adapter)
        if vocab_size > size:
            resize_embeddings(model, vocab_size, mean_resizing=True)
        if add_adapter:
            model = add_adapter(model)
    is_seed_from_load = "seed" in settings.model_fields_set and not isinstance(settings, TrainSettings)
    if is_seed_from_load:  # the user chose these weights, so a later run must not draw them again
        first_weights.forget(model)
    else:
        first_weights.remember(model, draw)
    return model


def _draw_again(model: Any, draw: first_weights.Draw) -> None:
    """Repeats a draw on a copy and takes its values, so that the model keeps its own modules and parameters."""
    twin = bare_copy(model)
    size = introspect.text_config(model).vocab_size
    if draw.first_new_row < size:
        with fork_rng(input_device(model)):  # the first draw did not shrink, so this must use up no random numbers
            resize_embeddings(twin, draw.first_new_row, mean_resizing=False)
        resize_embeddings(twin, size, mean_resizing=True)
    if draw.add_adapter:
        with without_warnings():
            twin = draw.add_adapter(twin)
    pairs = zip(first_weights.drawn_tensors(model, draw), first_weights.drawn_tensors(twin, draw), strict=True)
    with torch.no_grad():
        for old, new in pairs:
            old.copy_(new)


def _warn_of_unsaved_base(model: Any, settings: ModelSettings) -> None:
    """Warns if the base differs from its files and will not be saved. Only a run with `out` saves it."""
    name = introspect.transformer_of(model).name_or_path
    has_folder = isinstance(settings, TrainSettings) and settings.out
    if name and not has_folder and input_device(model).type != "meta" and bases.lacks_saved_base(model):
        warn_once(
            f"The model has changed since it was loaded, but the new adapter will name {name} as its base, which "
            "lacks that training. Set out, and the run saves the base too; or save the merged model."
        )


def untrained_adapter_settings(model: Any) -> ModelSettings | None:
    """Returns the settings from which `apply_lora` made the model's adapter, if that has not been trained since."""
    attributes = vars(introspect.transformer_of(model))
    return attributes.get(_LORA_SETTINGS) if has_adapter(model) and not attributes.get(_TRAINED) else None


def mark_as_trained(model: Any) -> None:
    """Notes that the model differs from its files, or will once its adapter is merged."""
    vars(introspect.transformer_of(model))[_TRAINED] = True
    first_weights.forget(model)


def _check_same_adapter(model: Any, settings: ModelSettings) -> None:
    present = lora_settings(model)
    for name in ("lora", "lora_alpha", "lora_dropout", "lora_targets", "dora"):
        given = getattr(settings, name)
        if name == "lora_targets" and given:
            is_same = choose_targets(model, given, present.get("lora_dropout", 0)) == adapted_targets(model)
        else:
            is_same = not given or given == present.get(name)
        if not is_same:
            raise SteelyardError(
                f"{name} is {given}, but the model already has an adapter with {present.get(name)}. Leave the lora "
                "settings out to keep training that adapter, or load the model again."
            )


def added_tokens(model: Any) -> list[int]:
    """Returns the tokens that `add_tokens` has given the model since it was loaded."""
    tokens: list[int] = vars(introspect.transformer_of(model)).get(_ADDED_TOKENS, [])
    return tokens


def trainable_tokens(model: Any) -> list[int]:
    """Returns the tokens whose embeddings the model's adapter trains."""
    config = next(iter(model.peft_config.values()))
    tokens = getattr(config, "trainable_token_indices", None) or []
    if isinstance(tokens, dict):  # a list for each layer
        return next(iter(tokens.values()))
    return tokens


def _add_lora(model: Any, new_tokens: list[int], settings: ModelSettings, targets: dict[str, Any]) -> Any:
    from peft import LoraConfig, get_peft_model

    assert settings.lora is not None
    if new_tokens and any(EMBEDDING.search(f"{target}.weight") for target in settings.lora_targets or ()):
        raise SteelyardError("add_tokens trains rows of the embeddings and the head. Take those out of lora_targets.")
    config = LoraConfig(
        task_type="SEQ_2_SEQ_LM" if introspect.has_encoder(model) else "CAUSAL_LM",
        r=settings.lora,
        lora_alpha=settings.lora_alpha or 2 * settings.lora,
        lora_dropout=settings.lora_dropout,
        use_dora=settings.dora,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        trainable_token_indices=_token_indices(model, new_tokens),
        **targets,
    )
    try:
        model = get_peft_model(model, config)
    except ValueError as error:
        raise SteelyardError(f"lora_targets: {first_line(error)[:300]}. Name linear layers.") from error
    if settings.dora:
        _check_magnitudes(model)
    warn_of_unadapted_stacks(model)
    return model


def _check_magnitudes(model: Any) -> None:
    """Refuses a DoRA on a weight with a row of zeros, and takes it out of the model again."""
    for name, magnitudes in introspect.transformer_of(model).named_parameters():
        layer, is_magnitude, _ = name.partition(".lora_magnitude_vector")
        if is_magnitude and not magnitudes.is_meta and not magnitudes.all():
            model.unload()
            raise SteelyardError(
                f"dora: {layer} has a row of zeros, whose length DoRA would divide by. Leave that layer out of "
                "lora_targets, or turn dora off."
            )


def _token_indices(model: Any, tokens: list[int]) -> Any:
    """Returns PEFT's `trainable_token_indices`. PEFT follows ties by itself, but an untied head has to be named."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if not tokens or head is None or head.weight is embedding.weight:
        return tokens or None
    return {name: tokens for name, module in model.named_modules() if module is embedding or module is head}


def warn_of_unadapted_stacks(model: Any) -> None:
    """Warns if the adapter misses the whole encoder or decoder, as `q_proj` misses LED's encoder."""
    if not has_adapter(model) or not introspect.has_encoder(model):
        return
    transformer = introspect.transformer_of(model)
    for name, stack in (("encoder", transformer.get_encoder()), ("decoder", transformer.get_decoder())):
        if not any(hasattr(module, "lora_A") for module in stack.modules()) and lora_settings(model):
            linear = [path for path, module in stack.named_modules() if hasattr(module, "in_features")]
            layers = {path.rpartition(".")[2] for path in linear}
            warn_once(
                f"The adapter misses the whole {name}, whose linear layers are {', '.join(sorted(layers))}. "
                "Add them to lora_targets, or leave lora_targets out to adapt every linear layer."
            )


def add_tokens(tokenizer: Any, tokens: list[str] | None) -> list[int]:
    """Makes each text one token, and returns their ids."""
    if not tokens:
        return []
    if not all(tokens):
        raise SteelyardError("add_tokens holds an empty text. Remove it.")
    known = tokenizer.get_added_vocab()
    tokenizer.add_tokens([token for token in tokens if token not in known])  # a special token stays special
    return [tokenizer.convert_tokens_to_ids(token) for token in tokens]


def config_with_tokens(config: Any, new_tokens: list[int]) -> Any:
    """Returns a copy of the config with the vocabulary size that `apply_lora` will give the model."""
    config = copy.deepcopy(config)
    if new_tokens and max(new_tokens) >= config.get_text_config(decoder=True).vocab_size:
        size = max(new_tokens) + 1
        config.get_text_config(decoder=True).vocab_size = size
        config.vocab_size = size
    return config


def resize_embeddings(model: Any, size: int, *, mean_resizing: bool) -> None:
    """Resizes the embeddings and the LM head, without tying weights that only the config calls tied, as in FLAN-T5."""
    config = model.config
    head = model.get_output_embeddings()
    claimed = getattr(config, "tie_word_embeddings", False)
    config.tie_word_embeddings = claimed and head is not None and head.weight is model.get_input_embeddings().weight
    model.resize_token_embeddings(size, mean_resizing=mean_resizing)
    config.tie_word_embeddings = claimed


def merge_adapter(model: Any) -> Any:
    """Returns the transformers model with its adapter merged into its weights."""
    if quantisation_of(model):
        raise SteelyardError("The adapter's base is stored quantised. Name its original in adapter_config.json.")
    if not hasattr(model, "merge_and_unload"):
        raise SteelyardError("This kind of adapter cannot be merged. Keep it beside its base.")
    _untie_adapted_embeddings(model)
    try:
        return model.merge_and_unload()
    except (RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        raise SteelyardError(
            f"This adapter cannot be merged ({first_line(error)}). Keep it beside its base."
        ) from error


def _untie_adapted_embeddings(model: Any) -> None:
    """Unties the embeddings if one of the tied layers has an adapter, which must not be merged into the others."""
    transformer = introspect.transformer_of(model)
    shared = transformer.get_input_embeddings().weight
    tied = [module for module in transformer.modules() if compat.direct_parameters(module).get("weight") is shared]
    adapted = [getattr(module, "base_layer", None) for module in transformer.modules() if hasattr(module, "lora_A")]
    if len(tied) > 1 and any(layer in tied for layer in adapted):
        for module in tied:
            module.weight = nn.Parameter(shared.detach().clone())
        introspect.text_config(model).tie_word_embeddings = False
        transformer.config.tie_word_embeddings = False
