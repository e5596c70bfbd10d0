"""`EvalCallback`."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from steelyard.errors import SteelyardError, did_you_mean
from steelyard.evals.results import results_path
from steelyard.evals.sets import EvalSet, prepare_eval_sets, warn_of_unused_generation
from steelyard.hf import integration
from steelyard.model import introspect
from steelyard.settings.base import parse
from steelyard.settings.evaluation import EvaluateSettings


class EvalCallback(TrainerCallback):
    """Steelyard's evaluators in any trainer: `trainer.add_callback(EvalCallback(trainer, evals))`.

    Each set is evaluated at step 0, at the end, and between them by its `eval_every`; without one, whenever the
    trainer evaluates, or each epoch if it never does. Metrics are logged as `eval_NAME/METRIC` and are among those
    of `trainer.evaluate()`, so `metric_for_best_model` may be `NAME/METRIC`.

    Args:
        evals: Sets by name, as `sy.evaluate` takes them.
        **settings: Those of `sy.evaluate`. `out` is by default `evals` in the trainer's `output_dir`.
    """

    def __init__(self, trainer: Any, evals: Mapping[str, Any], **settings: Any) -> None:
        if not isinstance(trainer, Trainer):
            raise SteelyardError("Give the trainer first: trainer.add_callback(EvalCallback(trainer, evals)).")
        integration.check_whole_model(trainer)
        defaults = {"out": Path(trainer.args.output_dir) / "evals", "progress": not trainer.args.disable_tqdm}
        self._trainer, self._settings = trainer, parse(EvaluateSettings, defaults | settings)
        config = introspect.transformer_of(trainer.model).config
        self._sets = prepare_eval_sets(evals, integration.tokenizer_of(trainer), config, self._settings)
        if not self._sets:
            raise SteelyardError('evals is empty. Map names to data, as in {"val": "val.jsonl"}.')
        warn_of_unused_generation(self._sets, self._settings)
        own = {name: given for name, given in evals.items() if type(given) is dict} if type(evals) is dict else {}
        self._scheduled = {s.name for s in self._sets if "eval_every" in settings | own.get(s.name, {})}
        self._latest: dict[str, tuple[int, dict[str, float]]] = {}  # for each set, a step and its metrics
        # A trainer judges by what its evaluate returns, and without an eval_dataset that method raises before any
        # callback hears of it. So it is wrapped, on this one object.
        self._trainers_evaluate, trainer.evaluate = trainer.evaluate, self._evaluate

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._latest.clear()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 0:  # by now every tracker has started
            self._run(self._sets)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        periods = ((own, own.settings.eval_every) for own in self._sets)
        self._run_due(
            [own for own, every in periods if isinstance(every, int) and not state.global_step % every], control
        )

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        by_itself = (own for own in self._sets if own.name in self._scheduled or args.eval_strategy == "no")
        self._run_due([own for own in by_itself if own.settings.eval_every == "epoch"], control)

    def _run_due(self, due: list[EvalSet], control: Any) -> None:
        due = [own for own in (self._sets if control.should_training_stop else due) if not self._is_current(own)]
        self._run(due)
        if self._trainer.args.eval_strategy == "no" and any(map(self._judges, due)):
            control.should_evaluate = True  # which makes the trainer look for its best model

    def _evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """`trainer.evaluate`: the sets are added to the trainer's own, and not to another that it is given."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        if eval_dataset is not None or self not in handler.callbacks:
            return self._trainers_evaluate(eval_dataset, *args, **kwargs)
        due = self._sets
        if trainer.is_in_train:
            due = [own for own in due if own.name not in self._scheduled or self._judges(own) or self._is_current(own)]
        results = self._run(due, args[1] if len(args) > 1 else kwargs.get("metric_key_prefix", "eval"))
        courier, metrics = _Courier(results), {}
        handler.callbacks.insert(0, courier)
        try:
            # Another EvalCallback's wrapper has sets even where the trainer has none.
            wraps_another = isinstance(getattr(self._trainers_evaluate, "__self__", None), EvalCallback)
            if trainer.eval_dataset is not None or wraps_another:
                metrics = self._trainers_evaluate(None, *args, **kwargs)
            if courier.results is not None:
                trainer.control = handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
        finally:
            handler.callbacks.remove(courier)
        if trainer.is_in_train and trainer.control.should_training_stop:
            self._run(self._sets)  # on_train_end would be too late: by then the best model has been loaded
        return metrics | results

    def _run(self, sets: Iterable[EvalSet], prefix: str = "eval") -> dict[str, float]:
        """The sets' metrics. In training, a set is evaluated and logged once for each step."""
        trainer, step = self._trainer, self._trainer.state.global_step
        results: dict[str, float] = {}
        fresh: dict[str, float] = {}
        for own in sets:
            if not self._is_current(own):
                start = time.perf_counter()
                metrics = integration.evaluated(trainer, own, self._settings, self._path(own))
                metrics[f"{own.name}/seconds"] = time.perf_counter() - start
                self._check_judge(own, metrics)
                self._latest[own.name] = step, metrics
                fresh |= metrics
            results |= self._latest[own.name][1]
        if fresh:
            # Logging clears should_log, and in training mode TRL's log hands over its means of training.
            should_log = trainer.control.should_log
            with introspect.in_mode(trainer.model, training=False):
                trainer.log({f"{prefix}_{name}": value for name, value in fresh.items()})
            trainer.control.should_log = should_log
        return {f"{prefix}_{name}": value for name, value in results.items()}

    def _is_current(self, own: EvalSet) -> bool:
        step = self._latest[own.name][0] if own.name in self._latest else None
        return self._trainer.is_in_train and step == self._trainer.state.global_step

    def _path(self, own: EvalSet) -> Path | None:
        out = self._settings.out
        if out and self._trainer.is_in_train:
            return Path(out) / own.name / f"step-{self._trainer.state.global_step:06}.jsonl"
        return results_path(out, own.name)

    @property
    def _best_metric(self) -> str:
        return (self._trainer.args.metric_for_best_model or "").removeprefix("eval_")

    def _judges(self, own: EvalSet) -> bool:
        return self._best_metric.startswith(f"{own.name}/")

    def _check_judge(self, own: EvalSet, metrics: dict[str, float]) -> None:
        if self._judges(own) and self._best_metric not in metrics:
            hint = did_you_mean(self._best_metric, metrics) or f" Set it to one of: {', '.join(metrics)}."
            raise SteelyardError(f"metric_for_best_model is {self._best_metric!r}, which {own.name} lacks.{hint}")


class _Courier(TrainerCallback):
    """Goes before all other callbacks, and adds the results to the first metrics that they hear of.

    A trainer with several sets of its own calls for each, and early stopping would count every one.
    """

    def __init__(self, results: dict[str, float]) -> None:
        self.results: dict[str, float] | None = results

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        metrics.update(self.results or {})
        self.results = None
