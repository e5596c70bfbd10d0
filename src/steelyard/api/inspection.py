"""The public function `inspect`."""

import copy
import os
from collections.abc import Mapping
from typing import Any

from steelyard.api.arguments import prompting_of, saved_model
from steelyard.data.tokens.limits import config_of
from steelyard.errors import SteelyardError
from steelyard.logging import run_scope
from steelyard.model.loading.lora import add_tokens, config_with_tokens
from steelyard.planning.inspection import Inspection, in_notebook, view
from steelyard.report import terminal
from steelyard.runs.saved_models import SavedModel
from steelyard.settings.base import parse
from steelyard.settings.training import InspectSettings


@run_scope()
def inspect(
    data: Any, tokenizer: Any, *, model: Any = None, evals: Mapping[str, Any] | None = None, **settings: Any
) -> Inspection:
    """Shows what `train` would learn from `data`, and what it would evaluate.

    In a terminal, it prints the view. In a notebook, make the call the last line of a cell.

    Args:
        data: Data as `train` takes it, rows with choices, or prompts. It may be None if `evals` is given.
        tokenizer: A tokenizer, or the name of a model.
        model: The model, its config or its name, which supplies the length limits. For an encoder-decoder, each
            prompt becomes the source.
        evals: Sets to evaluate, as `train` takes them.
        **settings: The settings of `train`, and `show`, which is the number of examples to show from each set.

    Returns:
        The view. A notebook shows it in colour, and `str` gives it as plain text.
    """
    name = None
    if isinstance(model, str | os.PathLike):
        name = model
    elif isinstance(tokenizer, str | os.PathLike):
        name = tokenizer
    saved = saved_model(name, settings) if name else None
    if saved:
        settings = prompting_of(saved.origin, data, settings) | settings
    parsed = parse(InspectSettings, settings)
    if isinstance(tokenizer, str | os.PathLike):
        owner = saved if saved and tokenizer is name else SavedModel(tokenizer)
        tokenizer = owner.config_and_tokenizer(parsed)[1]
    if not hasattr(tokenizer, "eos_token_id"):
        raise SteelyardError(f"Expected the data and then a tokenizer, not {type(tokenizer).__name__}.")
    if saved and (model is None or model is name):
        model = saved.config_and_tokenizer(parsed, tokenizer)[0]
    if parsed.add_tokens:
        tokenizer = copy.deepcopy(tokenizer)
    new_tokens = add_tokens(tokenizer, parsed.add_tokens)
    config = config_of(model)
    if config:
        config = config_with_tokens(config, new_tokens)
    parts = list(view(data, evals, tokenizer, config, parsed))
    if parsed.progress and not in_notebook():
        terminal.make_console().print(*parts, sep="\n")
    return Inspection(parts)
