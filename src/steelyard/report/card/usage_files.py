"""Writes the files that another tool needs to use a saved model in the same way as Steelyard.

They hold its generation config, its chat template with the run's variables, a `response_template`, and its card.
"""

import copy
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from steelyard.data.chat.output.parsing import has_foreign_response_template
from steelyard.data.chat.output.serving import response_template, with_defaults
from steelyard.data.store.table import Examples
from steelyard.errors import SteelyardError
from steelyard.generation.options import GenerationOptions
from steelyard.logging import warning_on_failure, without_warnings
from steelyard.model.loading.preparation import as_token_list
from steelyard.model.loading.pretrained_files import read_json
from steelyard.model.loading.saving import PROCESSOR_TEMPLATE
from steelyard.report.card.markdown import model_card
from steelyard.report.card.snippet import Snippet
from steelyard.report.card.usage import (
    USAGE_FILE,
    Usage,
    chat_template_of,
    read_usage,
    sample_chat,
    template_of_run,
    usage_of_run,
)
from steelyard.report.runs import RunFiles, read_run
from steelyard.runs.inherited import generation_of_run
from steelyard.settings.base import parse
from steelyard.settings.evaluation import EvalSetSettings, GenerateSettings

_GENERATION_FILE = "generation_config.json"
# Each key turns on a kind of search. transformers complains about the listed settings if that search is off.
_DEPENDENT = {
    "do_sample": ("temperature", "top_k", "top_p", "min_p", "typical_p"),
    "num_beams": ("length_penalty", "early_stopping"),
}
_RESPONSE = "response_template"


def write_usage(
    model: Any, tokenizer: Any, folder: Path, run: RunFiles, *, step: int | None = None, sets: Iterable[Examples] = ()
) -> None:
    """Completes a folder that `saving.save` has written. Neither the model nor the tokenizer is changed.

    Args:
        step: The step at which the model was saved. The card shows no later results.
        sets: The examples that were trained on, which show whether they are chats. Without them, the card covers both
            chats and plain text.
    """
    served = None
    files: dict[str, str] = {}
    # Any warnings would only repeat those of the run.
    with warning_on_failure("write the model's generation settings and card"), without_warnings():
        with_template = copy.copy(tokenizer)
        own_template = template_of_run(run.config)
        with_template.chat_template = own_template or tokenizer.chat_template
        usage = usage_of_run(run.config, with_template, sets, step)
        files[USAGE_FILE] = usage.as_json()
        if usage.may_be_chat or own_template:
            served = _for_serving(with_template, usage, is_new=own_template not in (None, tokenizer.chat_template))

        given, has_generated = generation_of_run(run.config)
        options = GenerationOptions(model, served or tokenizer, parse(EvalSetSettings, given))
        config = _generation_config(_saved_generation(folder), options, given, with_cap=has_generated)
        files[_GENERATION_FILE] = json.dumps(config, indent=2, sort_keys=True) + "\n"
        snippet = Snippet(model, served or tokenizer, usage, options, config, folder)
        files["README.md"] = model_card(run.name, _up_to(run, step), snippet)
    if served is not None:
        served.save_pretrained(folder)
    _write(files, folder)


def write_export_usage(model: Any, tokenizer: Any, folder: Path, *, original: Path, name: str) -> None:
    """Completes the export of the model that is saved in `original`. `name` is used if it is not a run's model."""
    usage = read_usage(original)
    run = None
    if original.name in ("model", "best"):
        with suppress(SteelyardError):
            run = read_run(original.parent)
    if run and "format_version" not in run.config:  # another tool's folder
        run = None
    if run and usage is None:  # an earlier release saved it
        if original.name == "best":
            run = replace(run, lines=[])  # the best model's step was not recorded, so show no results
        write_usage(model, tokenizer, folder, run)
        return
    # The saved files have the run's settings already, and the user may have edited them since.
    files = {USAGE_FILE: usage.as_json()} if usage else {}
    usage = usage or Usage()
    with warning_on_failure("write the model card"), without_warnings():
        options = GenerationOptions(model, tokenizer, EvalSetSettings())
        snippet = Snippet(model, tokenizer, usage, options, _saved_generation(folder), folder)
        if run:
            name = run.name
            run = _up_to(run, usage.step)
        files["README.md"] = model_card(name, run, snippet)
    _write(files, folder)


def _for_serving(tokenizer: Any, usage: Usage, *, is_new: bool) -> Any:
    """Returns a copy of the tokenizer that renders and parses chats as the run did, or None if it has no template."""
    if not tokenizer.chat_template:
        return None
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = with_defaults(tokenizer.chat_template, usage.parsed.chat_template_kwargs)
    if is_new or not has_foreign_response_template(tokenizer):
        tokenizer.response_template = None
        # `save_pretrained` starts from `init_kwargs`, so the old response template must be removed there too.
        tokenizer.init_kwargs = {name: value for name, value in tokenizer.init_kwargs.items() if name != _RESPONSE}
        with suppress(SteelyardError):  # the template may require something that the sample chat lacks
            parser = chat_template_of(tokenizer, usage.parsed).parser(sample_chat())
            tokenizer.response_template = response_template(parser, tokenizer) if usage.may_be_chat else None
    return tokenizer


def _generation_config(
    saved: dict[str, Any], options: GenerationOptions, given: dict[str, Any], *, with_cap: bool
) -> dict[str, Any]:
    """Returns the saved config updated with the run's settings, without the settings that no longer apply."""
    config = saved | {name: options[name] for name in GenerateSettings.model_fields if name in given}
    for search, dependent in _DEPENDENT.items():
        is_on = options["do_sample"] if search == "do_sample" else options["num_beams"] > 1
        if is_on or saved.get(search):
            config[search] = options[search]
        if is_on:
            continue
        for name in dependent:
            if name in given or config.get(search) != saved.get(search):
                config.pop(name, None)
    # vLLM treats `max_new_tokens` as a limit on every request, so our default is written only if the run used it.
    if with_cap or "max_new_tokens" in given:
        config["max_new_tokens"] = options.max_new_tokens(1)
        config.pop("max_length", None)
    if set(options.eos_tokens) != set(as_token_list(saved.get("eos_token_id"))):
        config["eos_token_id"] = options.eos_tokens
    if config != saved:
        config.pop("_from_model_config", None)  # this flag lets transformers rebuild the config from the model's
    return config


def _saved_generation(folder: Path) -> dict[str, Any]:
    return read_json(folder / _GENERATION_FILE) if (folder / _GENERATION_FILE).is_file() else {}


def _up_to(run: RunFiles, step: int | None) -> RunFiles:
    if step is None:
        return run
    return replace(run, lines=[line for line in run.lines if line["step"] <= step])


def _write(files: dict[str, str], folder: Path) -> None:
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    usage = read_usage(folder)
    if usage and usage.has_own_template:
        # This file is the base model's template, which a processor would prefer to ours.
        (folder / PROCESSOR_TEMPLATE).unlink(missing_ok=True)
