"""The settings of each command."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from steelyard.settings.base import Count, Number, PathText, named, split_commas
from steelyard.settings.evaluation import EvaluateSettings, GenerateCall, SampleCall, ScoreCall
from steelyard.settings.model import WeightsSettings
from steelyard.settings.run_choice import RunChoice
from steelyard.settings.training import InspectSettings, TrainSettings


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
    """Parses `NAME=A,B` strings into a list of values for each name. `none` stands for a setting that is not set."""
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
    """A hub name, or the folder of a model, an adapter or a run."""
    data: Data
    """A file, folder, glob or hub name. Repeat it, as NAME=FILE, for several sets."""
    evals: Sets = Field(default_factory=dict)
    """NAME=FILE, repeatable: a set to evaluate."""

    def given_settings(self) -> dict[str, Any]:
        """Returns the settings that were given, as `sy.train` takes them."""
        names = self.model_fields_set & {*TrainSettings.model_fields, *RunChoice.model_fields}
        return {name: getattr(self, name) for name in sorted(names)}


class SweepCommand(TrainCommand):
    """The settings to try."""

    tries: Annotated[dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_values_by_name)]
    """NAME=A,B, repeatable: a setting and its values. Each combination of them is a trial. In YAML, try."""


class InspectCommand(TrainCommand, InspectSettings):
    """The data, and the form of the output."""

    data: Annotated[Any, BeforeValidator(lambda data: data and _one_or_named(data))] = None
    """A file, folder, glob or hub name. Repeat it, as NAME=FILE, for several sets. It may be left out beside --eval."""
    as_json: bool = False
    """Instead write a line for every example, with its tokens, weights and meta."""


class PlanCommand(TrainCommand):
    """The hardware to plan for."""

    gpu_memory: Annotated[Number, BeforeValidator(_without_unit), Field(gt=0, le=1e6)] | None = None
    """A GPU's memory in GB, as in 24. By default, that of this machine's device."""
    gpus: Annotated[Count, Field(le=4096)] = 1
    """How many such GPUs, with one rank on each."""
    gpus_per_machine: Count = 8
    """For parallel hsdp: how many of them share a copy of the model."""
    as_json: bool = False
    """Write the plan as JSON."""


class RunSettings(RunChoice):
    """A run to take the model, the settings and the sets from."""

    run: PathText | None = None
    """A run's folder. It may also stand first, without the flag. Its trust_remote_code and functions never apply."""
    rank_timeout: Annotated[str, Field(pattern=r"^[1-9]\d{0,5}[smh]$")] = "30m"
    """How long a rank waits for a silent one before it exits: a time such as 90s or 10m."""


class PredictCommand(RunSettings, WeightsSettings, EvaluateSettings):
    """The model and the data."""

    model: PathText
    """A hub name, or the folder of a model, an adapter or a run."""
    data: PathText | None = None
    """Rows with choices, rows to classify, or prompts. By default, the run's holdout."""
    out: PathText | None = None
    """A new file for the rows, instead of stdout."""


class EvalCommand(RunSettings, WeightsSettings, EvaluateSettings):
    """The models and the data."""

    model: Annotated[list[PathText], BeforeValidator(_as_list), Field(min_length=1, max_length=2)]
    """A hub name, or the folder of a model, an adapter or a run. Give two for their paired difference."""
    evals: Sets = Field(default_factory=dict)
    """NAME=FILE, repeatable: a set to evaluate."""
    data: Data = None
    """The same, where no other set is given."""
    as_json: bool = False
    """Write the metrics as JSON."""


class ChatCommand(RunChoice, WeightsSettings, GenerateCall):
    """The model."""

    model: PathText
    """A hub name, or the folder of a run, a model or an adapter. It may also stand first, without the flag."""
    system: str | None = None
    """The system message. By default, the one that all of the run's chats had."""


class SampleCommand(RunChoice, WeightsSettings, SampleCall):
    """The model and the prompts."""

    model: PathText
    """A hub name, or the folder of a run, a model or an adapter. It may also stand first, without the flag."""
    data: PathText
    """The prompts: a file, folder, glob or hub name."""


class ScoreCommand(RunChoice, WeightsSettings, ScoreCall):
    """The model and the data."""

    model: PathText
    """A hub name, or the folder of a run, a model or an adapter. It may also stand first, without the flag."""
    data: PathText
    """The rows: a file, folder, glob or hub name."""


class ExportCommand(RunChoice):
    """The model and where it goes."""

    model: PathText
    """The folder of a run, a model or an adapter. It may also stand first, without the flag."""
    out: PathText
    """A new folder for the model."""
    dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The saved weights' dtype. The merge is in fp32; saving in half precision rounds small updates away."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code."""
