"""The public function `train`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from steelyard.api.arguments import has_sampling, prompting_of, refuse_run_choice, saved_model, with_prompt_rows
from steelyard.api.run_sets import recorded_sets
from steelyard.errors import SteelyardError
from steelyard.logging import run_scope
from steelyard.model import introspect
from steelyard.runs.folder import is_in_folder
from steelyard.runs.origin import origin_of
from steelyard.runs.records import own_config
from steelyard.settings.base import parse
from steelyard.settings.model import OTHER_MODELS
from steelyard.settings.training import TrainSettings
from steelyard.training.output.messages import announce_result
from steelyard.training.output.result import TrainResult
from steelyard.training.run import Run, RunInputs


@run_scope()
def train(
    model: Any, tokenizer: Any, data: Any, *, evals: Mapping[str, Any] | None = None, **settings: Any
) -> TrainResult:
    """Fine-tunes `model` in place.

    With `lora`, the adapter's layers are added to `model` itself. A later call continues to train them, and
    `model.save_pretrained` saves the adapter.

    Args:
        model: A model, or its name. A named model is loaded after the data has been checked, and under FSDP each rank
            loads only its own shard. A run's folder supplies its model and its templates, as in `load`.
        tokenizer: The model's tokenizer. It may be None if the model is given by name.
        data: Data as `encode` takes it, examples, or a dict of several such sets by name. With `samples`, `reward` or
            `avoid`, pass prompts as `sample` takes them. The model then trains on its own graded answers.
        evals: Sets to evaluate while training, as `evaluate` takes them.
        **settings: The settings in docs/reference/settings.md, such as `out`, `epochs`, `batch_size` and `lr`.
            Without `out`, nothing is written.

    Returns:
        A `TrainResult`, with the trained model and the metrics of every step and evaluation.
    """
    if has_sampling(settings, data, evals):
        data = with_prompt_rows(data)
        evals = with_prompt_rows(evals)
    if isinstance(model, str | os.PathLike):
        run, load = run_by_name(RunInputs(os.fspath(model), data, evals), tokenizer, settings)
        return announce_result(run.train(load()), run.settings)
    refuse_run_choice(settings)
    config = introspect.data_config(model)
    parsed = parse(TrainSettings, prompting_of(origin_of(model), data, settings) | settings)
    run = Run(RunInputs(config.name_or_path, data, evals), config, tokenizer, parsed)
    return announce_result(run.train(model), parsed)


def run_by_name(inputs: RunInputs, tokenizer: Any, settings: Mapping[str, Any]) -> tuple[Run, Callable[[], Any]]:
    """Checks a run's folder and data. Returns the run, and a function that loads the model for it."""
    given = dict(settings)
    saved = saved_model(inputs.model, given)
    inputs = replace(inputs, model=saved.name, base=saved.base)
    if saved.run and given.get("resume") and is_in_folder(saved.name, given.get("out")):
        if saved.is_checkpoint or Path(saved.name).name not in ("model", "base"):
            raise SteelyardError(
                "resume continues from a run's last step. To train an earlier model further, choose another out."
            )
        full_config = own_config(saved.run.path)
        recorded = saved.run.config | {name: full_config.get(name) for name in OTHER_MODELS}
        given = {name: value for name, value in recorded.items() if name in TrainSettings.model_fields} | given
        if inputs.data is None:
            inputs = replace(inputs, data=recorded.get("data"))
        if not inputs.evals:
            inputs = replace(inputs, evals=recorded_sets(recorded))
    parsed = parse(TrainSettings, prompting_of(saved.origin, inputs.data, given) | given)
    config, tokenizer = saved.config_and_tokenizer(parsed, tokenizer)
    run = Run(inputs, config, tokenizer, parsed)
    return run, partial(saved.weights, parsed, mesh=run.mesh)
