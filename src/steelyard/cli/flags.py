"""A command's settings from its YAML file and its flags, which are made from the same fields."""

import argparse
import re
from collections.abc import Sequence
from glob import glob
from inspect import get_annotations
from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from steelyard.cli.options import TrainCommand
from steelyard.errors import SteelyardError, did_you_mean
from steelyard.logging import warn
from steelyard.settings.base import AnySettings, Settings, choices_of, parse
from steelyard.training.config_file import read_config

_REPEATABLE = ("data", "evals", "shares", "weight_rules", "stop_strings")
_ALIASES = {"as_json": "--json", "evals": "--eval", "shares": "--share", "weight_rules": "--weight-rule"}
_ESCAPED = ("prompt", "completion", "separator", "stop_strings")


def read_settings(kind: type[AnySettings], arguments: Sequence[str], command: str, summary: str) -> AnySettings:
    """Flags override the file."""
    parser = argparse.ArgumentParser(
        prog=f"steelyard {command}",
        usage="%(prog)s [FILE.yaml] [--SETTING VALUE]...",
        description=summary,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("file", nargs="?", default=None, help="settings in YAML, named as the flags with _ for -")
    _add_flags(parser, kind)
    parsed, unknown = parser.parse_known_args([_dashed(argument) for argument in arguments])
    if unknown:
        flag = unknown[0].partition("=")[0]
        hint = did_you_mean(flag, map(_flag, kind.model_fields)) or f" See steelyard {command} --help."
        raise SteelyardError(f"{flag} is not a setting.{hint}")
    flags = vars(parsed)
    file = flags.pop("file")
    values, places = read_config(Path(file).expanduser()) if file else ({}, {})
    flags = {name: _from_flag(name, value) for name, value in flags.items()}
    for name in ("model", "data", "evals", "chat_template", "shots_data"):
        if name in values:
            values[name] = _beside(values[name], Path(file).parent)
    if (
        flags.get("resume")
        and Path(file or "").name == "config.yaml"
        and Path(file).with_name("metrics.jsonl").exists()
    ):
        values["out"] = str(Path(file).parent)  # a run's own config, wherever its folder has gone
    if "trust_remote_code" not in flags and _is_true(values.get("trust_remote_code", False)):
        warn(
            f"{places['trust_remote_code']} sets trust_remote_code, so the model's repository may run its own code. "
            "To forbid that, add --no-trust-remote-code."
        )
    if command in ("eval", "predict"):
        values = _for_scoring(values, kind, Path(file or ""))
    if command == "eval" and "data" in flags:
        values.pop("evals", None)
    return parse(kind, values | flags, {name: place for name, place in places.items() if name not in flags})


def _is_true(value: Any) -> bool:
    """Whether the settings will read `value` as true."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        return False


def _for_scoring(values: dict[str, Any], kind: type[Settings], file: Path) -> dict[str, Any]:
    """A training config also serves to evaluate: without what describes its training, and with the model it made."""
    of_training = TrainCommand.model_fields.keys() - kind.model_fields.keys()
    if not values.keys() & (of_training - {"evals"}):
        return values
    made = Path(file.parent if (file.parent / "metrics.jsonl").exists() else str(values.get("out")), "model")
    dropped = of_training | {"data", "split", "out", "model"}
    return {k: v for k, v in values.items() if k not in dropped} | ({"model": str(made)} if made.is_dir() else {})


def _add_flags(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    """One group of flags for each group of settings."""
    remaining = dict(kind.model_fields)
    for owner in kind.__mro__:
        if own := [name for name in get_annotations(owner) if name in remaining]:
            group = parser.add_argument_group((owner.__doc__ or "").rstrip("."))
            for name in own:
                flags = [_ALIASES[name], _flag(name)] if name in _ALIASES else [_flag(name)]
                several = name in _REPEATABLE or (name == "model" and remaining[name].annotation is not str)
                repeat: dict[str, Any] = {"action": "append"} if several else {}
                group.add_argument(*flags, dest=name, **_options(field := remaining.pop(name)), **repeat)
                if bool in get_args(field.annotation):
                    group.add_argument(_flag(f"no_{name}"), dest=name, action="store_false", help=argparse.SUPPRESS)


def _options(field: FieldInfo) -> dict[str, Any]:
    text = (field.description or "").replace("%", "%%")
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": text}
    if bool in get_args(field.annotation):  # it may stand alone, or have a value
        return {"nargs": "?", "const": True, "help": text, "metavar": "true|false"}
    if not field.is_required() and field.default_factory is None and field.default is not None:
        text += f" [{field.default}]"
    return {"help": text, "metavar": "|".join(choices_of(field)) or "X"}


def _from_flag(name: str, value: Any) -> Any:
    if name in _ESCAPED and isinstance(value, list):
        return [_from_flag(name, item) for item in value]
    if name in _ESCAPED:  # a line break is hard to type in a shell
        return re.sub(r"\\[nt\\]", lambda match: {"n": "\n", "t": "\t"}.get(match.group()[1], "\\"), value)
    return value[0] if name in _REPEATABLE and len(value) == 1 else value


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _dashed(argument: str) -> str:
    """`--batch_size` is `--batch-size`."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") and " " not in flag else argument


def _beside(value: Any, folder: Path) -> Any:
    """A path in a file of settings may be relative to that file, if the working folder does not have it."""
    if isinstance(value, dict):
        keys = ("data", "shots_data", "chat_template") if "data" in value else value
        return {key: _beside(item, folder) if key in keys else item for key, item in value.items()}
    if isinstance(value, list):
        return [_beside(item, folder) for item in value]
    if isinstance(value, str) and len(value) < 256 and not glob(value) and glob(str(folder / value)):  # noqa: PTH207
        return str(folder / value)
    return value
