"""Gives a saved model all that another tool needs to use it as Steelyard does.

That is its generation config, its chat template with the run's variables, a `response_template`, and its card.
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
# Each setting that picks a kind of search, with the settings that transformers objects to without it.
_DEPENDENT = {
    "do_sample": ("temperature", "top_k", "top_p", "min_p", "typical_p"),
    "num_beams": ("length_penalty", "early_stopping"),
}
_RESPONSE = "response_template"
_FAILING = "write the model's generation settings and card"


def write_usage(
    model: Any, tokenizer: Any, folder: Path, run: RunFiles, *, step: int | None = None, sets: Iterable[Examples] = ()
) -> None:
    """Completes a folder that `saving.save` has written. Neither the model nor the tokenizer is changed.

    Args:
        step: The step of the run that the model is of. The card has no later results.
        sets: The examples that were trained on, which show whether they are chats. Without them the card covers both.
    """
    served = None
    files: dict[str, str] = {}
    with warning_on_failure(_FAILING), without_warnings():  # which would repeat those of the run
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


def write_export_usage(model: Any, tokenizer: Any, folder: Path, *, source: Path, name: str) -> None:
    """Completes the export of the saved model in `source`, which may be a run's. `name` names any other."""
    usage = read_usage(source)
    run = None
    if source.name in ("model", "best"):
        with suppress(SteelyardError):
            run = read_run(source.parent)
    if run and "format_version" not in run.config:  # another tool's folder
        run = None
    if run and usage is None:  # an earlier release saved it, and did not say which step the best model is of
        write_usage(model, tokenizer, folder, run if source.name == "model" else replace(run, lines=[]))
        return
    # The saved files have the run's settings already, and the user may have edited them since.
    files = {USAGE_FILE: usage.as_json()} if usage else {}
    usage = usage or Usage()
    with warning_on_failure("write the model card"), without_warnings():
        options = GenerationOptions(model, tokenizer, EvalSetSettings())
        snippet = Snippet(model, tokenizer, usage, options, _saved_generation(folder), folder)
        files["README.md"] = model_card(run.name if run else name, run and _up_to(run, usage.step), snippet)
    _write(files, folder)


def _for_serving(tokenizer: Any, usage: Usage, *, is_new: bool) -> Any:
    """Returns a copy of the tokenizer that renders and parses chats as the run did; None if it has no template."""
    if not tokenizer.chat_template:
        return None
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = with_defaults(tokenizer.chat_template, usage.parsed.chat_template_kwargs)
    if is_new or not has_foreign_response_template(tokenizer):
        tokenizer.response_template = None
        # Saving starts from these arguments, so the old one would come back.
        tokenizer.init_kwargs = {name: value for name, value in tokenizer.init_kwargs.items() if name != _RESPONSE}
        with suppress(SteelyardError):  # a template may insist on something that the user's chats have
            parser = chat_template_of(tokenizer, usage.parsed).parser(sample_chat())
            tokenizer.response_template = response_template(parser, tokenizer) if usage.may_be_chat else None
    return tokenizer


def _generation_config(
    saved: dict[str, Any], options: GenerationOptions, given: dict[str, Any], *, with_cap: bool
) -> dict[str, Any]:
    """Returns the saved config with the run's settings, and without those of its own that they have overridden."""
    config = saved | {name: options[name] for name in GenerateSettings.model_fields if name in given}
    for search, dependent in _DEPENDENT.items():
        is_on = options["do_sample"] if search == "do_sample" else options["num_beams"] > 1
        if is_on or saved.get(search):
            config[search] = options[search]
        for name in () if is_on else dependent:
            if name in given or config.get(search) != saved.get(search):
                config.pop(name, None)
    # vLLM takes the cap for a limit on every request, so our default is written only if it was used.
    if with_cap or "max_new_tokens" in given:
        config["max_new_tokens"] = options.max_new_tokens(1)
        config.pop("max_length", None)
    if set(options.eos_tokens) != set(as_token_list(saved.get("eos_token_id"))):
        config["eos_token_id"] = options.eos_tokens
    if config != saved:
        config.pop("_from_model_config", None)  # with it, transformers may make the config again from the model's
    return config


def _saved_generation(folder: Path) -> dict[str, Any]:
    return read_json(folder / _GENERATION_FILE) if (folder / _GENERATION_FILE).is_file() else {}


def _up_to(run: RunFiles, step: int | None) -> RunFiles:
    return run if step is None else replace(run, lines=[line for line in run.lines if line["step"] <= step])


def _write(files: dict[str, str], folder: Path) -> None:
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    if (usage := read_usage(folder)) and usage.has_own_template:
        (folder / PROCESSOR_TEMPLATE).unlink(missing_ok=True)  # the base's, which a processor would prefer
