"""Makes a Trainer pick its best model as `sy.train` does: by the same default metric, and in the same direction."""

from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from steelyard.evals import direction
from steelyard.logging import warn
from steelyard.losses.selection import objective_class
from steelyard.model import patches
from steelyard.progress import show


def metric_name(args: Any) -> str:
    """Returns `metric_for_best_model` without the Trainer's prefix; empty if there is none."""
    return (args.metric_for_best_model or "").removeprefix("eval_")


def metric_of_eval_dataset(trainer: Any) -> str | None:
    """Returns `metric_for_best_model` as `NAME/METRIC`, if it is a metric of the trainer's `eval_dataset`."""
    metric = metric_name(trainer.args)
    if not isinstance(trainer.eval_dataset, dict):
        if not metric or "/" in metric:
            return None
        return f"eval_dataset/{metric}"
    for name in sorted(trainer.eval_dataset, key=len, reverse=True):
        if metric.startswith((f"{name}/", f"{name}_")):
            return f"{name}/{metric[len(name) + 1 :]}"
    return None


def set_direction(args: Any, metric: str | None) -> None:
    """Corrects `greater_is_better` for `metric`, which is `metric_for_best_model` as `NAME/METRIC`.

    `TrainingArguments` guesses the value from the metric's name, and does not record whether the user has set it.
    So the value is changed only if it equals that guess.
    """
    if metric is None:
        return
    guess = not args.metric_for_best_model.endswith("loss")
    is_greater = not direction.lower_is_better(metric)
    if args.greater_is_better not in (None, guess) or args.greater_is_better == is_greater:
        return
    args.greater_is_better = is_greater
    if args.process_index == 0:
        tell = show if direction.is_built_in(metric) else warn
        tell(
            f"{direction.describe_best(metric_name(args), is_lowest=not is_greater)} For the other direction, set "
            f"trainer.args.greater_is_better = {not is_greater} just before trainer.train()."
        )


class DefaultMetric(TrainerCallback):
    """Chooses `metric_for_best_model` for one run if all sets have names. The default, `loss`, does not exist then."""

    def __init__(self, trainer: Any) -> None:
        settings = getattr(trainer, "steelyard_settings", None)
        self._unit = objective_class(settings).unit if settings else None
        self._has_loss = trainer.eval_dataset is not None and not isinstance(trainer.eval_dataset, dict)
        self._is_training = False
        self._patches = ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._patches.close()  # an earlier run may have failed
        self._is_training = True
        for line in state.log_history:  # a resumed run chooses as it did at first
            self._choose(args, line)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._is_training:
            self._choose(args, logs)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_training = False
        self._patches.close()

    def _choose(self, args: Any, line: dict[str, Any]) -> None:
        if "eval_loss" in line:
            self._has_loss = True
        if self._has_loss or metric_name(args) != "loss":
            return
        known = [name.removeprefix("eval_") for name in line if name.startswith("eval_")]
        if metric := direction.default_metric(known, self._unit):
            is_lowest = direction.lower_is_better(metric)
            self._patches.enter_context(patches.replaced_attribute(args, "metric_for_best_model", metric))
            self._patches.enter_context(patches.replaced_attribute(args, "greater_is_better", not is_lowest))
            if args.process_index == 0:
                show(direction.describe_best(metric, is_lowest=is_lowest))
