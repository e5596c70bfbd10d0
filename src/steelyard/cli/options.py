"""The settings of each command."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from steelyard.settings.base import Count, Number, PathText, Settings, named, split_commas
from steelyard.settings.evaluation import EvaluateSettings, GenerateCall, SampleCall, ScoreCall
from steelyard.settings.model import WeightsSettings
from steelyard.settings.run_choice import RunChoice
from steelyard.settings.training import InspectSettings, TrainSettings


def given_except(command: Settings, *excluded: str) -> dict[str, Any]:
    """Returns the settings that the user gave to a command, except the excluded ones."""
    return {name: getattr(command, name) for name in command.model_fields_set - set(excluded)}


def _one_or_named(data: Any) -> Any:
    """Leaves a single path as it is, and turns several, or `NAME=FILE`, into named sets."""
    if data is None:
        raise ValueError("Input should be a path or a hub name")
    if isinstance(data, str) and (Path(data[:255]).exists() or not re.match(r"[\w.-]+=", data)):
        return data
    return named(data)


def _without_unit(size: Any) -> Any:
    return re.sub(r"(?i)\s*g(i?b)?$", "", size) if isinstance(size, str) else size


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _values_by_name(tries: Any) -> Any:
    """Parses `NAME=A,B` strings into a list of values for each name. The value `none` leaves the setting unset."""
    items = [tries] if isinstance(tries, str) else tries
    if not isinstance(items, list):
        return items
    values = {}
    for item in items:
        name, equals, listed = str(item).partition("=")
        name = name.strip().lstrip("-").replace("-", "_")
        if not equals or name in values:
            raise ValueError("Input should name each setting once, with its values, as in lr=1e-4,3e-4")
        values[name] = [None if value.lower() in ("none", "null") else value for value in split_commas(listed)]
    return values


Data = Annotated[Any, BeforeValidator(_one_or_named)]
Sets = Annotated[dict[str, Any], BeforeValidator(named)]


class TrainCommand(TrainSettings, RunChoice):
    """The model and the data."""

    model: PathText
    """The model to start from: a hub name, or the folder of a model, an adapter or a run."""
    data: Data
    """The training data: a file, a folder, a glob or a hub name. For several sets, repeat the flag as NAME=FILE."""
    evals: Sets = Field(default_factory=dict)
    """A set to evaluate during training, written as NAME=FILE. You can give several."""

    def given_settings(self) -> dict[str, Any]:
        """Returns the settings that were given, as `sy.train` takes them."""
        names = self.model_fields_set & {*TrainSettings.model_fields, *RunChoice.model_fields}
        return {name: getattr(self, name) for name in sorted(names)}


class SweepCommand(TrainCommand):
    """The settings to try."""

    tries: Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_values_by_name)]
    """A setting and the values to try for it, written as NAME=A,B. You can give several, and each combination of values
    is trained as one trial. In YAML, this setting is named try."""


class InspectCommand(TrainCommand, InspectSettings):
    """The data, and the form of the output."""

    data: Annotated[Any, BeforeValidator(lambda data: data and _one_or_named(data))] = None
    """The data to show: a file, a folder, a glob or a hub name. For several sets, repeat the flag as NAME=FILE. You can
    leave it out if you give --eval."""
    as_json: bool = False
    """Print every example as a line of JSON, with its tokens, weights and metadata, instead of the usual view."""


class PlanCommand(TrainCommand):
    """The hardware to plan for."""

    gpu_memory: Annotated[Number, BeforeValidator(_without_unit), Field(gt=0, le=1e6)] | None = None
    """The memory of the GPU to plan for, in GB, such as 24. By default, the plan is for this machine's device."""
    gpus: Annotated[Count, Field(le=4096)] = 1
    """The number of GPUs to plan for, with one process on each."""
    gpus_per_machine: Count = 8
    """With --parallel hsdp, the number of GPUs in each machine. They share one copy of the model."""
    as_json: bool = False
    """Print the plan as JSON."""


class RunSettings(RunChoice):
    """A run to take the model, the settings and the sets from."""

    run: PathText | None = None
    """The folder of a run. You can also give it as the first argument, without this flag. For safety, the run's
    trust_remote_code and its functions are not inherited."""
    rank_timeout: Annotated[str, Field(pattern=r"^[1-9]\d{0,5}[smh]$")] = "30m"
    """With several processes, how long each waits for one that has stopped responding, such as 90s or 10m."""


class PredictCommand(RunSettings, WeightsSettings, EvaluateSettings):
    """The model and the data."""

    model: PathText
    """A hub name, or the folder of a model, an adapter or a run."""
    data: PathText | None = None
    """The rows to predict for: rows with choices, rows to classify, or prompts. By default, the run's holdout."""
    out: PathText | None = None
    """The file to write the predictions to. It must not exist yet. By default, they are printed."""


class EvalCommand(RunSettings, WeightsSettings, EvaluateSettings):
    """The models and the data."""

    model: Annotated[list[PathText], BeforeValidator(_as_list), Field(min_length=1, max_length=2)]
    """A hub name, or the folder of a model, an adapter or a run. Give the flag twice to compare two models on the same
    rows."""
    evals: Sets = Field(default_factory=dict)
    """A set to evaluate, written as NAME=FILE. You can give several."""
    data: Data = None
    """Another way to give the sets to evaluate. It cannot be combined with --eval."""
    as_json: bool = False
    """Print the metrics as JSON."""


class ChatCommand(RunChoice, WeightsSettings, GenerateCall):
    """The model."""

    model: PathText
    """A hub name, or the folder of a run, a model or an adapter. You can also give it as the first argument."""
    system: str | None = None
    """The system message. If all of the run's chats had the same system message, that is the default."""


class SampleCommand(RunChoice, WeightsSettings, SampleCall):
    """The model and the prompts."""

    model: PathText
    """A hub name, or the folder of a run, a model or an adapter. You can also give it as the first argument."""
    data: PathText
    """The prompts: a file, a folder, a glob or a hub name."""


class ScoreCommand(RunChoice, WeightsSettings, ScoreCall):
    """The model and the data."""

    model: PathText
    """A hub name, or the folder of a run, a model or an adapter. You can also give it as the first argument."""
    data: PathText
    """The rows to score: a file, a folder, a glob or a hub name."""


class ExportCommand(RunChoice):
    """The model and where it goes."""

    model: PathText
    """The folder of a run, a model or an adapter. You can also give it as the first argument."""
    out: PathText
    """The folder to write the model to. It must be new or empty."""
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The dtype of the saved weights. An adapter is always merged in fp32. Saving in bf16 or fp16 can round away small
    updates."""
    trust_remote_code: bool = False
    """Allow Python code from the model's repository to run."""
