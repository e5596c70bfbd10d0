"""Parses a command's settings from its YAML file and its flags. The flags are generated from the settings' fields."""

import argparse
import re
from collections.abc import Sequence
from glob import glob
from inspect import get_annotations
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from steelyard.cli.options import EvalCommand, RunSettings, TrainCommand
from steelyard.errors import SteelyardError
from steelyard.logging import warn
from steelyard.runs.config_file import read_config
from steelyard.runs.folder import RunFolder, is_checkpoint, model_path
from steelyard.runs.inherited import inherited_settings, warn_of_differences
from steelyard.settings.base import AnySettings, Settings, choices_of, parse, split_commas
from steelyard.settings.functions import is_function_name, with_absolute_path
from steelyard.settings.hints import flag, not_a_setting
from steelyard.settings.model import OTHER_MODELS
from steelyard.settings.run_choice import RunChoice

_REPEATABLE = (
    "data",
    "evals",
    "shares",
    "weight_rules",
    "stop_strings",
    "fast_paths",
    "chat_template_kwargs",
    "tries",
    "avoid",
)
_ALIASES = {
    "as_json": "--json",
    "evals": "--eval",
    "shares": "--share",
    "weight_rules": "--weight-rule",
    "tries": "--try",
}
_FUNCTION_SETTINGS = {"objective", "metrics", "callbacks", "reward"}
# For these commands, the first argument may be a folder instead of a YAML file. It is then the value of this setting.
_FOLDER_SETTINGS = {
    "eval": "run",
    "predict": "run",
    "export": "model",
    "chat": "model",
    "sample": "model",
    "score": "model",
}
# A line break is hard to type in a shell, so the flags of these settings accept backslash escapes.
_ESCAPED = ("prompt", "completion", "separator", "stop_strings")
_ESCAPES = {r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


def read_settings(kind: type[AnySettings], arguments: Sequence[str], command: str, summary: str) -> AnySettings:
    """Parses the arguments and the file that they name. Flags override the file."""
    return read_settings_and_file(kind, arguments, command, summary)[0]


def read_settings_and_file(
    kind: type[AnySettings], arguments: Sequence[str], command: str, summary: str
) -> tuple[AnySettings, str | None]:
    flags = _parse_flags(kind, arguments, command, summary)
    file = flags.pop("file")
    if file and command in _FOLDER_SETTINGS and _may_be_a_folder(Path(file[:1000]).expanduser()):
        flags[_FOLDER_SETTINGS[command]] = file
        file = None
    path = Path(file or "")
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    if file:
        values, places = _read_file(path, flags, kind)
    given = values | flags
    if issubclass(kind, RunSettings):
        has_data = given.keys() & {"data", "run"} or given.get("evals")
        if path.name == "config.yaml" and RunFolder.at(str(path.parent)) and not has_data:
            given["run"] = str(path.parent)  # so that the run's holdout is used
        given = _with_run(given, kind, predicts=command == "predict", has_file=bool(file))
    places_in_file = {name: place for name, place in places.items() if name not in flags}
    return parse(kind, given, places_in_file), file


def _parse_flags(kind: type[Settings], arguments: Sequence[str], command: str, summary: str) -> dict[str, Any]:
    """Returns the settings that are given as flags. The positional argument is returned under the key `file`."""
    positional = "RUN | FILE.yaml" if command in _FOLDER_SETTINGS else "FILE.yaml"
    parser = argparse.ArgumentParser(
        prog=f"steelyard {command}",
        usage=f"%(prog)s [{positional}] [--SETTING VALUE]...",
        description=summary,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "file", nargs="?", default=None, help="a YAML file of settings; write batch_size there for --batch-size"
    )
    _add_flags(parser, kind)
    parsed, unknown = parser.parse_known_args([_dashed(argument) for argument in arguments])
    if unknown:
        word = unknown[0].partition("=")[0]
        if word.startswith("--"):
            raise SteelyardError(not_a_setting(word[2:].replace("-", "_"), kind.model_fields))
        raise SteelyardError(f"{word} is not a setting. See steelyard {command} --help.")
    return {name: _from_flag(name, value) for name, value in vars(parsed).items()}


def _read_file(path: Path, flags: dict[str, Any], kind: type[Settings]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns a YAML file's settings with their paths resolved, and where each is set. Warns if they run code."""
    values, places = read_config(path.expanduser())
    if "try" in values and "tries" in kind.model_fields:  # `try` is a Python keyword, so no field can have that name
        values["tries"] = values.pop("try")
    for name in ("model", "data", "evals", "chat_template", "shots_data", *OTHER_MODELS):
        if name in values:
            values[name] = _resolve_paths(values[name], path.parent)
    for name in _FUNCTION_SETTINGS & values.keys():
        values[name] = _resolve_functions(values[name], path.parent)
    if flags.get("resume") and path.name == "config.yaml" and path.with_name("metrics.jsonl").exists():
        values["out"] = str(path.parent)  # the run's folder may have been moved
    if "trust_remote_code" not in flags and _is_true(values.get("trust_remote_code", False)):
        warn(
            f"{places['trust_remote_code']} sets trust_remote_code, so the model's repository may run its own code. "
            "To forbid that, add --no-trust-remote-code."
        )
    if issubclass(kind, RunSettings):
        values = _without_training(values, kind, path)
    if kind is EvalCommand and "data" in flags:
        values.pop("evals", None)
    if path.name == "config.yaml":  # a run may have been downloaded, so the user may not know what it names
        not_overridden = {name: value for name, value in values.items() if name not in flags}
        if functions := _function_names(not_overridden):
            warn(f"{path} names code, which will be run: {', '.join(functions)}.")
    return values, places


def _with_run(given: dict[str, Any], kind: type[Settings], *, predicts: bool, has_file: bool) -> dict[str, Any]:
    """Adds a run's settings as defaults for the given ones, and replaces each run's folder by its model's path."""
    run = given.get("run")
    models = given.get("model", [run] if run else [])
    if not isinstance(models, list):
        models = [models]
    if not models or not all(isinstance(name, str) for name in (*models, run or "")):
        return given  # `parse` will report what is wrong
    if run and is_checkpoint(run):
        run = _folder_of_run(run)
    runs = list(filter(None, map(_folder_of_run, models)))
    if not run and runs and not has_file:
        run = runs[0]
    if run:
        opened = RunFolder(run)
        new_rows = bool(given.get("data") or given.get("evals"))
        given = inherited_settings(opened.config, kind, given, new_rows=new_rows, predicts=predicts) | given
        given["run"] = run
        for other in (RunFolder(name) for name in runs if name != run):
            if other.has_config:
                warn_of_differences(opened, other, takes_holdout=not new_rows)
    paths = _model_paths(models, runs, given)
    return given | {"model": paths[0] if predicts else paths}


def _model_paths(models: list[str], runs: list[str], given: dict[str, Any]) -> list[str]:
    """Applies `best` and `step` to the models that are runs."""
    choice = parse(RunChoice, {name: given[name] for name in RunChoice.model_fields if name in given})
    if choice != RunChoice() and not runs and Path(models[0]).name == "model":  # it came from a run's config.yaml
        runs = [str(Path(models[0]).parent)]
        models = runs
    paths = []
    for name in models:
        if runs and name not in runs:
            paths.append(name)  # this is a plain model, which the run is compared with
        else:
            paths.append(model_path(name, best=choice.best, step=choice.step))
    return paths


def _folder_of_run(name: str) -> str | None:
    """Returns the run that `name` belongs to, if it is a run's folder or one of its checkpoints."""
    run = RunFolder.containing(name) if is_checkpoint(name) else RunFolder.at(name)
    return run.name if run else None


def _may_be_a_folder(path: Path) -> bool:
    return path.is_dir() or not (path.exists() or path.suffix in (".yaml", ".yml", ".json"))


def _is_true(value: Any) -> bool:
    """Tells whether pydantic will parse `value` as true."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return False


def _without_training(values: dict[str, Any], kind: type[Settings], file: Path) -> dict[str, Any]:
    """Adapts a training config for `eval` or `predict`: drops the training settings and takes the trained model."""
    training_only = TrainCommand.model_fields.keys() - kind.model_fields.keys()
    if not values.keys() & (training_only - {"evals"}):
        return values
    run_dir = Path(str(values.get("out")))
    if (file.parent / "metrics.jsonl").exists():  # the file is in the run's folder, which may have been moved
        run_dir = file.parent
    eval_tokens = values.get("eval_micro_batch_tokens")
    dropped = training_only | {"data", "split", "out", "model", "micro_batch_tokens"}
    values = {name: value for name, value in values.items() if name not in dropped}
    if kind is not EvalCommand and values.get("eval_kind") == "loss":
        del values["eval_kind"]
    if eval_tokens:
        values["micro_batch_tokens"] = eval_tokens
    if (run_dir / "model").is_dir():
        values["model"] = str(run_dir / "model")
    return values


def _add_flags(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    """Adds a group of flags for each class of settings that `kind` inherits from."""
    remaining = dict(kind.model_fields)
    for base in kind.__mro__:
        names = [name for name in get_annotations(base) if name in remaining]
        if not names:
            continue
        group = parser.add_argument_group((base.__doc__ or "").rstrip("."))
        for name in names:
            field = remaining.pop(name)
            flags = [_ALIASES[name], flag(name)] if name in _ALIASES else [flag(name)]
            options = _options(field)
            if name in _REPEATABLE or (name == "model" and field.annotation is not str):
                options["action"] = "append"
            group.add_argument(*flags, dest=name, **options)
            if bool in get_args(field.annotation):
                group.add_argument(flag(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS)


def _options(field: FieldInfo) -> dict[str, Any]:
    text = (field.description or "").replace("%", "%%")
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": text}
    if bool in get_args(field.annotation):  # the flag may be given with or without a value
        return {"nargs": "?", "const": True, "help": text, "metavar": "true|false"}
    if not field.is_required() and field.default_factory is None and field.default is not None:
        text += f" [{field.default}]"
    return {"help": text, "metavar": "|".join(choices_of(field)) or "X"}


def _from_flag(name: str, value: Any) -> Any:
    if name in _ESCAPED and isinstance(value, list):
        return [_from_flag(name, item) for item in value]
    if name in _ESCAPED:
        return re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match.group()], value)
    if name in _REPEATABLE and len(value) == 1:
        return value[0]
    return value


def _dashed(argument: str) -> str:
    """Turns `--batch_size` into `--batch-size`."""
    name, equals, value = argument.partition("=")
    if not name.startswith("--") or " " in name:
        return argument
    return name.replace("_", "-") + equals + value


def _resolve_paths(value: Any, folder: Path) -> Any:
    """Looks for paths in the YAML file's `folder` if they do not exist in the working directory."""
    if isinstance(value, dict):
        # A dict with `data` is one set with its settings. Any other dict maps names to sets.
        path_keys = ("data", "shots_data", "chat_template") if "data" in value else tuple(value)
        resolved = dict(value)
        for key in value:
            if key in path_keys:
                resolved[key] = _resolve_paths(resolved[key], folder)
            if key in _FUNCTION_SETTINGS:
                resolved[key] = _resolve_functions(resolved[key], folder)
        return resolved
    if isinstance(value, list):
        return [_resolve_paths(item, folder) for item in value]
    if isinstance(value, str) and len(value) < 256 and not glob(value) and glob(str(folder / value)):  # noqa: PTH207
        return str(folder / value)
    return value


def _resolve_functions(value: Any, folder: Path) -> Any:
    """Resolves the file of each `file.py:name` as `_resolve_paths` does."""
    if isinstance(value, list):
        return [_resolve_functions(item, folder) for item in value]
    if isinstance(value, str):
        return ",".join(with_absolute_path(item.strip(), folder) for item in value.split(","))
    return value


def _function_names(values: dict[str, Any]) -> list[str]:
    """Lists the functions that the settings refer to by name, including those in the settings of each set."""
    names = []
    for name, value in values.items():
        if isinstance(value, dict):
            names += _function_names(value)
        elif name in _FUNCTION_SETTINGS:
            items = split_commas(value)
            if isinstance(items, list):
                names += filter(is_function_name, items)
    return names
