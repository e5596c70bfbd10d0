"""Sorts a weighted trainer's arguments into Steelyard's and the trainer's, and loads a model that is given by name."""

import inspect
import os
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments, set_seed

from steelyard.api.arguments import prompting_of
from steelyard.errors import SteelyardError
from steelyard.hf.feeding import DRAWS_NO_SAMPLES
from steelyard.losses.selection import with_imported_objective
from steelyard.model.loading.lora import has_adapter
from steelyard.runs.inherited import TEMPLATES
from steelyard.runs.origin import origin_of
from steelyard.runs.saved_models import SavedModel
from steelyard.settings.aliases import ALIASES, BY_NAME
from steelyard.settings.base import Count, parse
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import ChoiceSettings, SampleSettings
from steelyard.settings.fast_paths import FastPathSettings
from steelyard.settings.model import ModelSettings
from steelyard.settings.training import ObjectiveSettings

_POSITIONS = ("model", "args", "data_collator", "train_dataset", "eval_dataset", "processing_class")


class TrainerSettings(ObjectiveSettings, ChoiceSettings, DataSettings, FastPathSettings):
    """All that a weighted trainer takes besides the Trainer's own arguments."""

    micro_batch_tokens: Count | None = None


class Arguments:
    """Reads and changes the arguments for the base class's `__init__` by name, even those given by position.

    An `__init__` that takes `*args` is assumed to pass them on to the Trainer in order.
    """

    def __init__(self, init: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = list(args)
        self.kwargs = kwargs
        self._parameters = inspect.signature(init).parameters
        self._positions = [name for name, each in self._parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        self._positions += [name for name in _POSITIONS if name not in self._positions]

    def __getitem__(self, name: str) -> Any:
        positional = dict(zip(self._positions, self.args, strict=False))
        return (positional | self.kwargs).get(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._positions[: len(self.args)]:
            self.args[self._positions.index(name)] = value
        else:
            self.kwargs[name] = value

    def declares(self, name: str) -> bool:
        return name in self._parameters

    def accepts(self, name: str) -> bool:
        return self.declares(name) or any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())

    def take(self, name: str) -> Any:
        """Returns an argument, which the trainer then does not get."""
        value = self[name]
        if name in self._positions[: len(self.args)]:
            self[name] = None
        self.kwargs.pop(name, None)
        return value

    def take_settings(self, *, has_formatting: bool) -> TrainerSettings:
        """Removes Steelyard's settings from the arguments, and returns them.

        They override those of the run that made the model. An argument that the trainer does not accept and that is
        not a setting either is an error.
        """
        known = TrainerSettings.model_fields
        undeclared = [name for name in self.kwargs if not self.declares(name)]
        ours = [name for name in undeclared if name in known or not self.accepts(name)]
        for name in ours:
            if name in known:
                continue
            if remedy := _remedy_in_a_trainer(name, self["args"]):
                raise SteelyardError(f"{name!r} is not an argument of a trainer. {remedy}")
        if any(inspect.isfunction(callback) for callback in self["callbacks"] or ()):
            raise SteelyardError("callbacks: a Trainer takes a TrainerCallback. A function (event) is for sy.train.")
        given = {name: self.kwargs.pop(name) for name in ours}
        if isinstance(self["model"], PreTrainedModel) or has_adapter(self["model"]):
            unset = dict.fromkeys(TEMPLATES) if has_formatting else {}
            given = prompting_of(origin_of(self["model"]), self["train_dataset"], unset | given) | given
        return with_imported_objective(parse(TrainerSettings, given))


def load_model(arguments: Arguments, peft_config: Any) -> None:
    """Replaces a model's name by the model, in fp32 as TRL loads it, and adds the adapter of `peft_config`."""
    model = arguments["model"]
    if isinstance(model, str | os.PathLike):
        saved = SavedModel(model)
        settings = ModelSettings(precision="fp32")
        if arguments["processing_class"] is None:
            arguments["processing_class"] = saved.config_and_tokenizer(settings)[1]
        model = saved.weights(settings, device=torch.device("cpu"))  # the Trainer places it
    if peft_config is not None:
        from peft import PeftConfig, get_peft_model

        if model is None or not isinstance(peft_config, PeftConfig):
            raise SteelyardError("peft_config needs a model, and must be one of PEFT's, such as LoraConfig(r=16).")
        if has_adapter(model):
            raise SteelyardError("peft_config: the model has an adapter already. Leave it out to go on training that.")
        set_seed(getattr(arguments["args"], "seed", TrainingArguments.seed))
        model = get_peft_model(model, peft_config)
    if model is not None:
        arguments["model"] = model


def _remedy_in_a_trainer(name: str, args: Any) -> str | None:
    """Says where to pass an argument that exists in a Trainer script, but not on the trainer itself."""
    ours = name
    if name in BY_NAME and name != "batch_size":
        ours = BY_NAME[name].ours
    if name == "tokenizer":
        return "Pass it as processing_class."
    if ours.startswith(("lora", "dora", "quantize", "add_tokens")):
        return "Pass peft_config=LoraConfig(...), or a model from sy.load, which takes lora, quantize and add_tokens."
    if ours in ("metrics", "metrics=rouge", "evals", "eval_train", "eval_sample"):
        return "Evaluation sets and their settings go to EvalCallback."
    if ours in (*SampleSettings.model_fields, "rounds"):
        return f"{DRAWS_NO_SAMPLES} To grade answers in an evaluation, use EvalCallback."
    theirs = [name]
    for alias in ALIASES["Trainer"]:
        if ours and alias.ours == ours:
            theirs += alias.theirs.split()
    args_name = type(args).__name__ if args else "TrainingArguments"
    for candidate in theirs:
        if candidate in {field.name for field in fields(args or TrainingArguments)}:
            return f"Set {candidate} in the {args_name}."
        if candidate in inspect.signature(Trainer.train).parameters:
            return f"Pass {candidate} to trainer.train."
    return None
