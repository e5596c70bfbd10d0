"""Tokens that are added to a tokenizer, and room for them in the model."""

import copy
from typing import Any

from steelyard.errors import SteelyardError


def add_tokens(tokenizer: Any, tokens: list[str] | None) -> list[int]:
    """Makes each text one token, and returns their ids."""
    if tokens and not all(tokens):
        raise SteelyardError("add_tokens holds an empty text. Remove it.")
    tokenizer.add_tokens(tokens or [])
    return [tokenizer.convert_tokens_to_ids(token) for token in tokens or ()]


def with_room_for(config: Any, new_tokens: list[int]) -> Any:
    """The config that the model will have once it is `adapted`."""
    config = copy.deepcopy(config)
    if new_tokens and max(new_tokens) >= config.get_text_config(decoder=True).vocab_size:
        config.get_text_config(decoder=True).vocab_size = config.vocab_size = max(new_tokens) + 1
    return config


def resize_embeddings(model: Any, size: int, *, mean_resizing: bool) -> None:
    """FLAN-T5's config claims a tie that its weights do not have, and resizing would make it true."""
    config, head = model.config, model.get_output_embeddings()
    claimed = getattr(config, "tie_word_embeddings", False)
    config.tie_word_embeddings = claimed and head is not None and head.weight is model.get_input_embeddings().weight
    model.resize_token_embeddings(size, mean_resizing=mean_resizing)
    config.tie_word_embeddings = claimed
