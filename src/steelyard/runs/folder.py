"""Reads a run's folder, for both the command and Python. The folder may be a download, so no code in it is run."""

import copy
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from steelyard.errors import SteelyardError, did_you_mean
from steelyard.fileio import finish_replacing
from steelyard.progress import note
from steelyard.runs.config_file import read_config
from steelyard.runs.records import own_config, read_metrics, read_overview
from steelyard.settings.hints import spelled

_SAVED_MODELS = ("model", "best", "base")
START = ".start"  # until a model is saved, it holds the tokenizer and the adapter that checkpoints are loaded into
EARLIER_MODELS = "earlier_models"  # the final models of a run before it was extended
_CHECKPOINT = re.compile(r"step-(\d+)")
_MAX_PATH_LENGTH = 1000  # a longer name is cut, since the file system might refuse to look it up


class RunFolder:
    """A run's models, settings and records. The run may be unfinished, or from an earlier release."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.path = Path(name).expanduser()

    @classmethod
    def at(cls, name: str) -> "RunFolder | None":
        """Opens the run that `name` is the folder of. Returns None for a model, a hub name or anything else."""
        folder = os.path.expanduser(name)  # noqa: PTH111

        def has(*entries: str) -> bool:
            return any(os.path.exists(f"{folder}/{entry}") for entry in entries)  # noqa: PTH110

        is_model = has("config.json", "adapter_config.json")
        if name and not is_model and has("model", "metrics.jsonl", "overview.json"):
            return cls(name)
        return None

    @classmethod
    def containing(cls, name: str) -> "RunFolder | None":
        """Opens the run of which `name` is a saved model or a checkpoint."""
        path = Path(name[:_MAX_PATH_LENGTH]).expanduser()
        if is_checkpoint(name) or path.parent.name == EARLIER_MODELS:
            return cls(path.absolute().parent.parent)
        return cls.at(str(path.parent)) if path.name in _SAVED_MODELS else None

    @cached_property
    def config(self) -> dict[str, Any]:
        """The run's settings, without `trust_remote_code` and without any function that they name.

        `code` lists the metrics that were left out for being functions. `has_grader` says whether a `reward` was.
        """
        path = self.path / "config.yaml"
        if not path.is_file():
            hint = "" if self.path.exists() else did_you_mean(self.name, map(str, self.path.parent.glob("*")))
            remedy = hint or f" Give a model with {spelled(model='NAME')}."
            raise SteelyardError(f"{self.name} is not a run's folder: it has no config.yaml.{remedy}")
        return without_code(read_config(path)[0]) | {"has_only_chats": self.overview.get("has_only_chats")}

    @property
    def has_config(self) -> bool:
        """Whether the folder has a `config.yaml` that Steelyard wrote."""
        return bool(own_config(self.path))

    @property
    def overview(self) -> dict[str, Any]:
        return read_overview(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return read_metrics(self.path)

    def saved_model(self, name: str) -> Path | None:
        """Returns the folder `model` or `best`, if the run has it."""
        finish_replacing(self.path / name)
        return self.path / name if (self.path / name).is_dir() else None

    def checkpoint_steps(self) -> list[int]:
        return self._steps_in("checkpoints")

    def _steps_in(self, subfolder: str) -> list[int]:
        names = (_CHECKPOINT.fullmatch(path.name) for path in self.path.glob(f"{subfolder}/step-*"))
        return sorted(int(match[1]) for match in names if match)

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def model_path(self, *, best: bool = False, step: int | None = None) -> str:
        """Returns the folder of the last model, of the best one, or of the one after a step."""
        if best and step is not None:
            raise SteelyardError("best and step each choose one of the run's models. Leave one of them out.")
        if step is not None:
            return str(self._model_after(step))
        folder = self.saved_model("best" if best else "model")
        if folder is None:
            problem = "has no best model, for which it needs keep_best" if best else "has saved no final model"
            raise SteelyardError(f"The run in {self.name} {problem}. {self._remedy()}")
        if not best:
            self._explain_last_model()
        return str(folder)

    def _model_after(self, step: int) -> Path:
        for name, saved_step in self._saved_steps().items():
            if saved_step == step:
                return self.path / name
        earlier = self.path / EARLIER_MODELS / f"step-{step:06d}"
        if earlier.is_dir():
            return earlier
        if step in self.checkpoint_steps():
            return self.checkpoint_path(step)
        kept = sorted({*self.checkpoint_steps(), *self._steps_in(EARLIER_MODELS), *self._saved_steps().values()})
        remedy = f"It has those of steps {', '.join(map(str, kept))}. " if kept else ""
        raise SteelyardError(
            f"step: the run in {self.name} has no model of step {step}. {remedy}"
            "To keep more, train with save_every and keep_checkpoints."
        )

    def _saved_steps(self) -> dict[str, int]:
        """Returns the steps of `model` and `best`. They are certain only once the run has finished."""
        overview = self.overview
        lines = self.metrics
        if overview.get("ended") != "finished" or not lines:
            return {}
        steps = {"model": lines[-1]["step"], "best": overview.get("best_step")}
        return {name: step for name, step in steps.items() if step is not None and self.saved_model(name)}

    def _explain_last_model(self) -> None:
        overview = self.overview
        steps = self._saved_steps()
        if overview and overview.get("ended") != "finished":
            note(f"The run in {self.name} has gone on since it saved this model, and has not finished.")
        elif self.saved_model("best") and steps.get("best", -1) != steps.get("model"):
            note(f"This is the model of the run's last step. For its best model, add {spelled(best=True)}.")

    def _remedy(self) -> str:
        if self.saved_model("model"):
            return "Leave best out, for the model of its last step."
        choices = [spelled(best=True)] if self.saved_model("best") else []
        choices += [spelled(step=step) for step in self.checkpoint_steps()[-1:]]
        if choices:
            return f"Add {' or '.join(choices)}, or finish the run with resume."
        return "Finish it with resume, and leave save_model on."


def is_checkpoint(name: str) -> bool:
    path = Path(name[:_MAX_PATH_LENGTH]).expanduser().absolute()
    has_checkpoint_name = path.parent.name == "checkpoints" and _CHECKPOINT.fullmatch(path.name) is not None
    return has_checkpoint_name and RunFolder.at(str(path.parent.parent)) is not None


def is_in_folder(model: str, out: Any) -> bool:
    """Whether `model` is one of the models or checkpoints of the run in `out`."""
    run = RunFolder.containing(model)
    return bool(run and out and run.path.resolve() == Path(out).expanduser().resolve())


def model_path(name: str, *, best: bool = False, step: int | None = None) -> str:
    """Returns the chosen model's folder if `name` is a run's, and otherwise `name`."""
    if run := RunFolder.at(name):
        return run.model_path(best=best, step=step)
    if best or step is not None:
        setting = "best" if best else "step"
        raise SteelyardError(f"{setting}: {name} is not a run's folder. Name one, or leave {setting} out.")
    if RunFolder.containing(name):
        finish_replacing(Path(name).expanduser())
    return name


def sets_with_settings(config: dict[str, Any], setting: str) -> list[dict[str, Any]]:
    """Lists those of a run's training or evaluation sets that have settings of their own."""
    sets = config.get(setting)
    if not isinstance(sets, dict):
        return []
    return [given for given in sets.values() if isinstance(given, dict)]


def without_code(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a run's settings that cannot make Steelyard run a user's code."""
    values = copy.deepcopy(config)
    for setting in ("trust_remote_code", "callbacks", "reference_model", "teacher"):
        values.pop(setting, None)
    if ":" in str(values.get("objective")):  # a function, which changes nothing that is evaluated
        del values["objective"]
    code = []
    has_grader = False
    for given in (values, *sets_with_settings(values, "data"), *sets_with_settings(values, "evals")):
        if given.pop("reward", None):
            has_grader = True
            given["samples"] = given.get("samples") or values.get("samples") or 1
        code += _remove_metric_functions(given)
    return values | {"code": code, "has_grader": has_grader}


def _remove_metric_functions(settings: dict[str, Any]) -> list[str]:
    """Removes the metrics that are functions from the settings, and returns them. It also replaces `kl` by `loss`."""
    metrics = settings.get("metrics") or []
    if not isinstance(metrics, list):
        metrics = str(metrics).split(",")
    metrics = [str(metric).strip() for metric in metrics]
    if "kl" in metrics:  # it needs the reference model
        metrics = [metric for metric in metrics if metric not in ("kl", "loss")] + ["loss"]
        settings["metrics"] = metrics
    functions = [metric for metric in metrics if not metric.isidentifier()]
    if functions:
        settings["metrics"] = [metric for metric in metrics if metric not in functions]
        if settings.get("eval_kind", "auto") == "auto":
            settings["eval_kind"] = "generate"
    return functions
