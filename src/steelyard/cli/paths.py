"""Finds a mistyped path before torch is imported, which takes seconds."""

import glob
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from steelyard.errors import SteelyardError, did_you_mean
from steelyard.settings.functions import is_function_name, load_function
from steelyard.settings.model import OTHER_MODELS
from steelyard.settings.training import TrainSettings


def check_paths(command: Any) -> None:
    """Checks the command's models, data files and chat template. A name that may be on the hub is accepted."""
    from steelyard.data.chat.rendering import template_text  # `data` imports NumPy, which would slow down `--help`

    models = command.model if isinstance(command.model, list) else [command.model]
    for model in models:
        _check_model(model, "model")
    for setting in OTHER_MODELS:
        name = getattr(command, setting, None)
        if isinstance(name, str) and not getattr(command, "resume", False):
            _check_model(name, setting)
    # Each key is the start of the error message for that set.
    sets = {"": getattr(command, "data", None), "shots_data: ": getattr(command, "shots_data", None)}
    sets |= {f"Evaluation set {name}: ": given for name, given in getattr(command, "evals", {}).items()}
    for prefix, given in sets.items():
        for name in _names_in(given):
            if problem := _problem_with(name):
                raise SteelyardError(prefix + problem)
    if template := getattr(command, "chat_template", None):
        template_text(template)


def check_sets_of_run(run_config: dict[str, Any]) -> None:
    for name in _names_in(run_config.get("evals")):
        if _problem_with(name):
            raise SteelyardError(f"The run's set {name} is gone. Name the rows with --eval NAME=FILE.")


def check_function_files(settings: TrainSettings) -> None:
    """Refuses a `file.py:name` whose file is missing. One that exists is not run yet, since it may import torch."""
    functions = {"objective": [settings.objective], "callbacks": settings.callbacks, "reward": [settings.reward]}
    for setting, values in functions.items():
        for value in filter(is_function_name, values):
            file = value.rpartition(":")[0]
            if file.endswith(".py") and not Path(file).is_file():
                load_function(value, setting)  # this raises the error about the missing file


def _problem_with(name: str) -> str | None:
    from steelyard.data.readers.opening import check_exists

    try:
        check_exists(name)
    except SteelyardError as error:
        return str(error)
    return None


def _names_in(given: Any) -> list[str]:
    """Lists the paths of one set or of several. Rows that are given directly in a list are skipped."""
    if isinstance(given, dict):
        values = [given["data"], given.get("shots_data")] if "data" in given else given.values()
        names = []
        for value in values:
            names += _names_in(value)
        return names
    items = given if isinstance(given, list) else [given]
    return [name for name in items if isinstance(name, str)]


def _check_model(name: str, setting: str) -> None:
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return
    siblings = glob.glob(str(Path(glob.escape(str(path))).parent / "*"))  # noqa: PTH207
    hint = did_you_mean(str(path), siblings)
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    may_be_local = hint or ("/" in name and os.path.isdir(path.parent))  # noqa: PTH112
    if not is_hub_name or (may_be_local and not _is_on_the_hub(name)):
        raise SteelyardError(
            f"{setting}: {name[:300]!r} is not a folder, and the hub did not supply it."
            + (hint or " Check the spelling; for a gated or private model, run `hf auth login`.")
        )


def _is_on_the_hub(name: str) -> bool:
    from huggingface_hub import hf_hub_download

    for file in ("config.json", "adapter_config.json"):
        with suppress(Exception):  # the hub and the network each have exception classes of their own
            return bool(hf_hub_download(name, file))
    return False
