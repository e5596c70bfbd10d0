"""A command's settings from its YAML file and its flags, which are made from the same fields."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from steelyard.errors import SteelyardError, did_you_mean
from steelyard.settings import AnySettings, Settings, parse
from steelyard.training.config_file import read_config


def read_settings(
    kind: type[AnySettings], arguments: Sequence[str], command: str, summary: str
) -> AnySettings:
    """Flags override the file."""
    parser = argparse.ArgumentParser(
        prog=f"steelyard {command}",
        usage="%(prog)s [FILE.yaml] [--SETTING VALUE]...",
        description=summary,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument(
        "file", nargs="?", default=None, help="settings in YAML, named as the flags with _ for -"
    )
    _add_flags(parser, kind)
    parsed, unknown = parser.parse_known_args([_dashed(argument) for argument in arguments])
    if unknown:
        flag = unknown[0].partition("=")[0]
        hint = did_you_mean(flag, map(_flag, kind.model_fields)) or f" See steelyard {command} --help."
        raise SteelyardError(f"{flag} is not a setting.{hint}")
    flags = vars(parsed)
    file = flags.pop("file")
    values, places = read_config(Path(file)) if file else ({}, {})
    for name in ("model", "data"):
        if name in values:
            values[name] = _beside(values[name], Path(file).parent)
    return parse(kind, values | flags, {name: place for name, place in places.items() if name not in flags})


def _add_flags(parser: argparse.ArgumentParser, kind: type[Settings]) -> None:
    """One group of flags for each group of settings."""
    remaining = dict(kind.model_fields)
    for owner in kind.__mro__:
        if own := [name for name in vars(owner).get("__annotations__", {}) if name in remaining]:
            group = parser.add_argument_group((owner.__doc__ or "").rstrip("."))
            for name in own:
                group.add_argument(_flag(name), dest=name, **_options(remaining.pop(name)))


def _options(field: FieldInfo) -> dict[str, Any]:
    text = (field.description or "").replace("%", "%%")
    if field.annotation is bool:
        return {"action": argparse.BooleanOptionalAction, "help": text}
    if not field.is_required() and field.default not in (None, [], {}):
        text += f" [{field.default}]"
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return {"help": text, "metavar": "|".join(choices) or "X"}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _dashed(argument: str) -> str:
    """`--batch_size` is `--batch-size`."""
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if flag.startswith("--") and " " not in flag else argument


def _beside(value: Any, folder: Path) -> Any:
    """A path in a file of settings may be relative to that file, if the working folder does not have it."""
    if isinstance(value, str) and not Path(value).exists() and (folder / value).exists():
        return str(folder / value)
    return value
