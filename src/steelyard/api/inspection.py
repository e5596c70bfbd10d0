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

    In a terminal it prints the view. In a notebook, let the call be a cell's last line.

    Args:
        data: What `train` takes, or rows with choices or to generate for. It may be None beside `evals`.
        tokenizer: A tokenizer, or the name of a model.
        model: The model, its config or its name, for its limits. An encoder-decoder takes each prompt as its source.
        evals: Sets to evaluate, as `train` takes them.
        **settings: Those of `train`, and `show`, the number of examples of each set.

    Returns:
        The view. A notebook shows it in colour, and `str` gives it as plain text.
    """
    name = next((each for each in (model, tokenizer) if isinstance(each, str | os.PathLike)), None)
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
        model = saved.config_and_tokenizer(parsed)[0]
    if parsed.add_tokens:
        tokenizer = copy.deepcopy(tokenizer)
    new_tokens, config = add_tokens(tokenizer, parsed.add_tokens), config_of(model)
    parts = list(view(data, evals, tokenizer, config and config_with_tokens(config, new_tokens), parsed))
    if parsed.progress and not in_notebook():
        terminal.make_console().print(*parts, sep="\n")
    return Inspection(parts)
