"""Chooses the commands to suggest when a run has ended."""

import math
import os
import shlex
import subprocess
from pathlib import Path

from steelyard.report.metrics import is_number
from steelyard.report.verdict import FEW_STEPS, Verdict
from steelyard.runs.records import read_overview, read_run_config

_ENOUGH_STEPS = 4 * FEW_STEPS


def next_commands(out: Path, verdict: Verdict, *, use_best: bool) -> list[str]:
    """Suggests commands that fix a run that went wrong, or else that use its model. Placeholders are in capitals."""
    config = read_run_config(out)
    # Data and functions that were Python objects are not recorded, so no command can train on them again.
    can_repeat = _is_recorded([config.get("model"), config.get("data"), config.get("evals", {})])
    objective = str(config.get("objective"))
    if ":" in objective and ".py:" not in objective:  # a function that is not given by its file
        can_repeat = False
    config_file = _quoted(out / "config.yaml")

    if verdict.divergence:
        lr = config.get("lr")
        if not can_repeat or not lr or not is_number(lr):
            return []
        if verdict.changes:  # a sweep needs a set to rank its trials by
            rates = ",".join(f"{lr / 10**power:g}" for power in (3, 2, 1))
            return [f"steelyard sweep {config_file} --try lr={rates} --out DIR"]
        return [f"steelyard train {config_file} --lr {lr / 10:g} --out DIR"]

    epochs = config.get("epochs")
    if verdict.too_few_steps and can_repeat and epochs and is_number(epochs):
        longer = f"--epochs {math.ceil(epochs * _ENOUGH_STEPS / verdict.steps)}"
        if config.get("max_steps"):
            longer = f"--max-steps {_ENOUGH_STEPS}"
        if any(out.glob("checkpoints/step-*")):
            # The config stores the folder as it was given, which may be relative to another working directory.
            return [f"steelyard train {config_file} --resume {longer} --out {_quoted(out)}"]
        return [f"steelyard train {config_file} {longer} --out DIR"]

    if not use_best and not (out / "model").is_dir():
        return []
    run = _quoted(out)
    if use_best:
        run += " --best"
    on_chats = config.get("chat") or any("chats" in facts for facts in read_overview(out).get("data", {}).values())
    use = f"steelyard chat {run}" if on_chats else f"steelyard predict {run} --data FILE"
    return [use, f"steelyard export {run} --out DIR"]


def _is_recorded(given: object) -> bool:
    if isinstance(given, dict):
        given = [given["data"]] if "data" in given else list(given.values())
    if isinstance(given, list):
        return all(map(_is_recorded, given))
    return given is not None


def _quoted(path: Path) -> str:
    text = str(path)
    if text.startswith("-"):  # it would be mistaken for a flag
        text = f".{os.sep}{text}"
    return subprocess.list2cmdline([text]) if os.name == "nt" else shlex.quote(text)
