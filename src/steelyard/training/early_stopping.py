"""Tracks the best value of an evaluation metric, for `keep_best` and `patience`."""

import math
from collections.abc import Mapping
from typing import Any

from steelyard.errors import SteelyardError, did_you_mean
from steelyard.evals import direction
from steelyard.logging import warn, warn_once
from steelyard.losses.selection import objective_class
from steelyard.progress import show
from steelyard.settings.training import TrainSettings


class EarlyStopping:
    """Tracks the best step so far, and whether patience has run out."""

    def __init__(self, settings: TrainSettings, *, has_eval_sets: bool) -> None:
        self.settings = settings
        self.keeps_best = settings.keep_best or settings.best_metric is not None
        self.enabled = self.keeps_best or settings.patience is not None
        if self.enabled and not has_eval_sets:
            raise SteelyardError("keep_best, best_metric and patience need an evaluation set. Add one, or holdout.")
        self.metric = settings.best_metric
        self.best_step: int | None = None
        self._best: float | None = None  # negated where higher is better
        self._evals_since_best = 0

    @property
    def should_stop(self) -> bool:
        return self.had_stopped(self.state_dict())

    def had_stopped(self, state: Mapping[str, Any]) -> bool:
        """Whether patience had run out when `state_dict` returned `state`."""
        return state["waited"] >= (self.settings.patience or math.inf)

    def is_best(self, step: int) -> bool:
        """Whether this step's model is the one to keep as `best/`."""
        return self.keeps_best and self.best_step == step

    def update(self, metrics: Mapping[str, Any], step: int) -> None:
        """Updates the best step from the metrics of the sets that were evaluated after `step`."""
        if step == 0 and not any(value for name, value in metrics.items() if name.endswith("/partial")):
            self._choose_metric([name for name, value in metrics.items() if isinstance(value, float)])
        self.metric = self.metric or self._default_metric(list(metrics))
        metric = self.metric
        if metric is None:
            return
        # A partial result covers other rows than the other results do, so it cannot be compared with them.
        set_name = metric.split("/")[0]
        if metrics.get(f"{set_name}/partial"):
            warn_once(f"{metric} is partial, so it is not used to pick the best model. Raise time_budget.")
        elif metric in metrics:
            value = metrics[metric] if self.lower_is_better(metric) else -metrics[metric]
            self._evals_since_best += 1
            best = math.inf if self._best is None else self._best
            if value < best:
                self._best = value
                self.best_step = step
                self._evals_since_best = 0

    def state_dict(self) -> dict[str, Any]:
        """Returns the state under the keys of checkpoint format 1."""
        return {
            "metric": self.metric,
            "best_step": self.best_step,
            "best_badness": self._best,
            "waited": self._evals_since_best,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.metric = state["metric"]
        self.best_step = state["best_step"]
        self._best = state["best_badness"]
        self._evals_since_best = state["waited"]

    def lower_is_better(self, metric: str) -> bool:
        return direction.lower_is_better(metric, self.settings.best_is)

    def _choose_metric(self, known: list[str]) -> None:
        """Checks or chooses the metric, and says whether lower or higher is better.

        For a user's own metric the direction is a guess, so the message is then a warning.
        """
        metric = self.metric or self._default_metric(known)
        if metric is None or metric not in known:
            hint = did_you_mean(self.metric or "", known) or f" Set it to one of: {', '.join(known)}."
            if self.metric is None:
                raise SteelyardError(f"best_metric is needed, since these sets have no default metric.{hint}")
            raise SteelyardError(f"best_metric is {self.metric!r}, which no evaluation gives.{hint}")
        self.metric = metric
        is_lowest = self.lower_is_better(metric)
        message = direction.describe_best(metric, is_lowest=is_lowest)
        if self.settings.best_is == "auto" and not direction.is_built_in(metric):
            opposite = "highest" if is_lowest else "lowest"
            warn(f"{message} If it should be the {opposite}, set best_is.")
        elif self.settings.progress:
            show(message)

    def _default_metric(self, known: list[str]) -> str | None:
        return direction.default_metric(known, objective_class(self.settings).unit)
