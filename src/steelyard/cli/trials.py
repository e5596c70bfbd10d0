"""Lists the trials of a sweep, and checks all of them before the first is trained."""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steelyard.cli.options import SweepCommand, TrainCommand, given_except
from steelyard.errors import SteelyardError
from steelyard.runs.folder import RunFolder
from steelyard.runs.report_file import check_report_path
from steelyard.settings.base import parse
from steelyard.settings.hints import not_a_setting

MAX_TRIALS = 64
_SAME_IN_ALL = ("out", "run_name", "resume", "overwrite", "evals", "best_metric", "best_is", "push_to_hub")
_PLAIN_VALUE = re.compile(r"[a-z0-9_.+-]{0,23}[a-z0-9]")  # safe in a folder's name on any file system


@dataclass(frozen=True)
class Trial:
    name: str  # also the name of its folder
    values: dict[str, Any]  # the settings that the sweep varies
    command: TrainCommand


def trials_of(sweep: SweepCommand) -> list[Trial]:
    _check(sweep)
    shared = given_except(sweep, "tries")
    trials: dict[str, Trial] = {}
    for combination in itertools.product(*sweep.tries.values()):
        given = dict(zip(sweep.tries, combination, strict=True))
        described = ", ".join(f"{name}={value}" for name, value in given.items())
        place = f"The trial with {described}"
        try:
            command = parse(TrainCommand, shared | given)
        except SteelyardError as error:
            raise SteelyardError(f"{place}: {error}") from None
        # The name is made from the parsed values, so that 1e-3 and 0.001 resume the same trial.
        values = command.model_dump(mode="json", include=set(given))
        name = _folder_name(values)
        if name in trials:
            raise SteelyardError(f"{place} is given twice. List each value once.")
        changes = {"out": str(Path(str(sweep.out), name))}
        if sweep.run_name:
            changes["run_name"] = f"{sweep.run_name} {name}"
        trials[name] = Trial(name, values, command.model_copy(update=changes))
    return list(trials.values())


def _check(sweep: SweepCommand) -> None:
    if sweep.out is None:
        raise SteelyardError("out is missing. Name the sweep's folder, as in --out runs/sweep.")
    if RunFolder.at(sweep.out):
        raise SteelyardError(f"out: {sweep.out} holds a run, and a sweep needs a folder of its own. Choose another.")
    check_report_path(Path(sweep.out).expanduser() / "report.html")
    if not sweep.tries:
        raise SteelyardError("There is nothing to try. Add a setting and its values, as in --try lr=1e-4,3e-4.")
    for name in sweep.tries:
        if name not in TrainCommand.model_fields:
            raise SteelyardError(f"try: {not_a_setting(name, TrainCommand.model_fields)}")
        if name in _SAME_IN_ALL:
            raise SteelyardError(f"try: {name} cannot differ between the trials. Give it as a setting of its own.")
    count = math.prod(map(len, sweep.tries.values()))
    if count > MAX_TRIALS:
        raise SteelyardError(f"try: that makes {count:,} trials, and the limit is {MAX_TRIALS}. List fewer values.")
    if sweep.push_to_hub:
        raise SteelyardError("push_to_hub: each trial would replace the last one's upload. Upload the best afterwards.")
    if not (sweep.evals or sweep.holdout or sweep.eval_train):
        raise SteelyardError("A sweep compares its trials by an evaluation. Add --holdout 0.1, or --eval val=FILE.")


def _folder_name(values: Mapping[str, Any]) -> str:
    return "_".join(f"{name}-{_as_name(value)}" for name, value in sorted(values.items()))


def _as_name(value: Any) -> str:
    """Formats a value for a folder's name. A long or unsafe value becomes its last characters and a hash."""
    text = value if isinstance(value, str) else str(value).lower().removesuffix(".0")
    if _PLAIN_VALUE.fullmatch(text):
        return text
    ending = re.sub(r"[^a-z0-9]+", "-", text.lower())[-24:].strip("-")
    return f"{ending}-{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:6]}"
