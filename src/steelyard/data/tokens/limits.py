"""Finds a model's limits on length and on token ids, from its config and its tokenizer."""

import copy
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from steelyard.errors import SteelyardError
from steelyard.logging import warn
from steelyard.settings.data import DataSettings

_NO_LIMIT = 10**8  # A tokenizer without a limit states a huge one.
_MAX_SEQ_LENGTH = "loaded_max_seq_length"  # an attribute of the configs that `config_of` makes


class Limits(NamedTuple):
    tokens: int | None  # of a causal model's example, or of an encoder-decoder's target
    source: int | None = None

    def __str__(self) -> str:
        if self.source is None:
            return f"{self.tokens:,} tokens"
        if self.tokens:
            return f"{self.source:,} source tokens or {self.tokens:,} target tokens"
        return f"{self.source:,} source tokens"


def is_seq2seq(config: Any) -> bool:
    return bool(getattr(config, "is_encoder_decoder", False))


def vocabulary_size(tokenizer: Any, config: Any) -> int:
    return config.get_text_config(decoder=True).vocab_size if config else len(tokenizer)


def max_seq_length(model: Any) -> int | None:
    """Returns the length at which a causal model cuts its input, as Unsloth's models do. It is not in the config."""
    if not hasattr(model, "children") or is_seq2seq(getattr(model, "config", None)):
        return None
    lengths = [vars(module).get("max_seq_length") for module in _nested_models(model)]
    return min((length for length in lengths if isinstance(length, int) and length > 0), default=None)


def _nested_models(module: Any, *, is_inside: bool = False) -> Iterator[Any]:
    """Yields a model and the models in it, such as its backbone, without walking their layers.

    Walking the layers would be slow, since this runs at every step. It would also be wrong: MPT's attention has a
    `max_seq_length` too, which is the length of its ALiBi table.
    """
    is_model = hasattr(module, "get_input_embeddings")
    if is_model:
        yield module
    if is_model or not is_inside:  # A wrapper such as DDP is not a model, but contains one.
        for child in module.children():
            yield from _nested_models(child, is_inside=is_model)


def config_of(model: Any) -> Any:
    """Returns the config by which data is encoded for a model: its own, or a copy that holds its `max_seq_length`."""
    if isinstance(model, str | os.PathLike):
        raise SteelyardError("model: give a model or a config, not a name. AutoConfig.from_pretrained loads one.")
    config = getattr(model, "config", model)
    if length := max_seq_length(model):
        config = copy.copy(config)
        setattr(config, _MAX_SEQ_LENGTH, length)
    return config


def limits_of(settings: DataSettings, tokenizer: Any, config: Any) -> Limits:
    """Returns the limits that are set, checked against the model. The defaults are the model's or the tokenizer's."""
    stated = getattr(tokenizer, "model_max_length", _NO_LIMIT)
    stated = stated if stated < _NO_LIMIT else None
    if is_seq2seq(config):
        target = _stack_limit(settings, config, "target")
        source = _stack_limit(settings, config, "source")
        return Limits(target, source or stated)
    for name in ("max_source_length", "max_target_length"):
        if getattr(settings, name):
            raise SteelyardError(f"{name} is for encoder-decoders. Pass one as the model, or set max_length.")
    if config is None:
        return Limits(settings.max_length or stated)
    return Limits(_causal_limit(settings.max_length, config))


def stack_positions(config: Any, side: str) -> int | None:
    """Counts an encoder-decoder's positions for its `source` or its `target`. Returns None for relative positions."""
    stack = "encoder" if side == "source" else "decoder"
    config = getattr(config, stack, config)  # A model that is made of two models has a config for each.
    return getattr(config, f"max_{stack}_position_embeddings", None) or getattr(config, "max_position_embeddings", None)


def _stack_limit(settings: DataSettings, config: Any, side: str) -> int | None:
    given = getattr(settings, f"max_{side}_length")
    positions = stack_positions(config, side)
    if given and positions and given > positions:
        raise SteelyardError(f"max_{side}_length is {given:,}, but the model has {positions:,} positions. Lower it.")
    return given or min(filter(None, (settings.max_length, positions)), default=None)


def causal_positions(config: Any) -> int | None:
    """Counts a causal model's positions, by its text config. None means that it states no limit."""
    positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return positions if positions and positions > 0 else None


def _causal_limit(max_length: int | None, config: Any) -> int | None:
    cut_at = getattr(config, _MAX_SEQ_LENGTH, None)
    config = config.get_text_config(decoder=True)
    if max_length and cut_at and max_length > cut_at:
        raise SteelyardError(
            f"max_length is {max_length:,}, but the model's max_seq_length is {cut_at:,}. Lower it, or load the "
            "model with a larger max_seq_length."
        )
    positions = causal_positions(config)
    if not positions:
        return max_length or cut_at
    if max_length and max_length > positions:
        message = f"max_length is {max_length:,}, but the model has {positions:,} positions."
        if not getattr(config, "rope_parameters", None):
            raise SteelyardError(f"{message} Lower it.")
        warn(f"{message} It will do badly beyond them unless its RoPE is scaled.")
    return max_length or min(positions, cut_at or positions)
