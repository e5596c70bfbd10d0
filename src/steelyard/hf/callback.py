"""`EvalCallback`: evaluation sets inside a transformers Trainer."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback

from steelyard.errors import SteelyardError, counted, did_you_mean
from steelyard.evals.result_files import RowsFile, results_file
from steelyard.evals.running import warn_if_no_metrics
from steelyard.evals.sets import EvalSet, prepare_eval_sets, warn_of_unused_generation
from steelyard.hf import checks, feeding, integration
from steelyard.logging import run_scope
from steelyard.model import introspect, patches
from steelyard.progress import show
from steelyard.settings.base import parse, part_of
from steelyard.settings.evaluation import EvalSetSettings, EvaluateSettings

_ANSWER_SOURCES = ("completion", "label_column")
_ANSWER_SETTINGS = (*_ANSWER_SOURCES, "labels")


class CallbackSettings(EvaluateSettings):
    """All that `EvalCallback` takes."""

    eval_train: bool = False


class EvalCallback(TrainerCallback):
    """Runs Steelyard's evaluators in any trainer: `trainer.add_callback(EvalCallback(trainer, evals))`.

    Each set is evaluated at step 0, at the end, and between them by its `eval_every`; without one, whenever the
    trainer evaluates, or each epoch if it never does. Metrics are logged as `eval_NAME/METRIC` and are among those
    of `trainer.evaluate()`, so `metric_for_best_model` may be `NAME/METRIC`.

    Args:
        trainer: The trainer that the callback is added to. Its `evaluate` is wrapped.
        evals: Sets by name, as `sy.evaluate` takes them.
        **settings: Those of `sy.evaluate`, and `eval_train`. The trainer's templates, other settings on data and
            generation arguments are the defaults. `out` is by default `evals` in the trainer's `output_dir`.
    """

    @run_scope()
    def __init__(self, trainer: Any, evals: Mapping[str, Any] | None = None, **settings: Any) -> None:
        if not isinstance(trainer, Trainer):
            raise SteelyardError("Give the trainer first: trainer.add_callback(EvalCallback(trainer, evals)).")
        checks.check_parallelism(trainer)
        defaults = integration.inherited_settings(trainer) | {"out": Path(trainer.args.output_dir) / "evals"}
        if settings.keys() & _ANSWER_SOURCES:
            defaults = {name: value for name, value in defaults.items() if name not in _ANSWER_SETTINGS}
        if type(evals) is dict:  # a set that says what its answer is inherits nothing else on that
            unset = {name: None for name in _ANSWER_SETTINGS if name not in settings}
            evals = {
                name: unset | given if type(given) is dict and given.keys() & _ANSWER_SOURCES else given
                for name, given in evals.items()
            }
        self._trainer, self._settings = trainer, parse(CallbackSettings, defaults | settings)
        self._shows_schedule = settings.get("progress", True)
        self._sets = self._prepared_sets(evals)
        if not self._sets:
            raise SteelyardError('evals is empty. Map names to data, as in {"val": "val.jsonl"}.')
        warn_of_unused_generation(self._sets, self._settings, defaults.keys() - settings.keys())
        checks.check_generation(trainer, generates=any(eval_set.generates for eval_set in self._sets))
        self._scheduled = set()  # the sets that were given an eval_every
        for eval_set in self._sets:
            given = evals.get(eval_set.name) if type(evals) is dict else None
            if "eval_every" in settings or (type(given) is dict and "eval_every" in given):
                self._scheduled.add(eval_set.name)
        self._latest: dict[str, tuple[int, dict[str, float]]] = {}  # for each set, a step and its metrics
        # A trainer picks its best model by what `evaluate` returns, and without an eval_dataset that method raises
        # before any callback runs. So it is wrapped, on this one object.
        self._wrapped_evaluate, trainer.evaluate = trainer.evaluate, self._evaluate

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._latest.clear()
        if self._shows_schedule and state.is_world_process_zero:
            for eval_set in self._sets:
                show(f"EvalCallback evaluates {eval_set.name} {self._schedule_of(eval_set)}.")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 0:  # by now every tracker has started
            self._run(self._sets)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        due = []
        for eval_set in self._sets:
            every = eval_set.settings.eval_every
            if isinstance(every, int) and state.global_step % every == 0:
                due.append(eval_set)
        self._run_due(due, control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        due = [eval_set for eval_set in self._sets if eval_set.settings.eval_every == "epoch"]
        if args.eval_strategy != "no":  # a set without an eval_every then follows the trainer
            due = [eval_set for eval_set in due if eval_set.name in self._scheduled]
        self._run_due(due, control)

    def _prepared_sets(self, evals: Any) -> list[EvalSet]:
        trainer, settings = self._trainer, self._settings
        model = integration.tokenizer_of(trainer), introspect.data_config(trainer.model)
        if type(evals) is dict and (formatting := getattr(trainer, "steelyard_formatting", None)):
            evals = {name: formatting(given, settings, where_it_fits=True) for name, given in evals.items()}
        sets = prepare_eval_sets(evals, *model, settings, best_metric=self._best_metric)
        if not settings.eval_train:
            return sets
        data = trainer.train_dataset
        if any(eval_set.name == "train" for eval_set in sets):
            raise SteelyardError("Two evaluation sets would be named train. Rename yours.")
        if data is None or isinstance(data, IterableDataset):
            raise SteelyardError("eval_train needs a train_dataset with an end. Give some of its rows as a set.")
        if isinstance(data, feeding.TrainItems):
            shared = dict(part_of(settings, EvalSetSettings), seed=settings.seed, best_metric=self._best_metric)
            return sets + data.as_eval_sets(trainer.steelyard_settings.model_copy(update=shared))
        # Another trainer's rows are tokens already, so no template applies.
        no_templates = dict.fromkeys(("prompt", *_ANSWER_SETTINGS))
        tokenised = {"data": data, "eval_kind": "loss", "metrics": [], **no_templates}
        return sets + prepare_eval_sets({"train": tokenised}, *model, settings)

    def _schedule_of(self, eval_set: EvalSet) -> str:
        args, every, times = self._trainer.args, eval_set.settings.eval_every, ["at step 0"]
        follows_trainer = eval_set.name not in self._scheduled or self._has_best_metric(eval_set)
        if follows_trainer and args.eval_strategy == "epoch":
            times.append("with the trainer's evaluation (each epoch)")
        elif follows_trainer and args.eval_strategy != "no":
            times.append(f"with the trainer's evaluation (every {counted(self._trainer.state.eval_steps, 'step')})")
        if every != "end" and (args.eval_strategy == "no" or eval_set.name in self._scheduled):
            times.append("after each epoch" if every == "epoch" else f"every {counted(int(every), 'step')}")
        return f"{', '.join(times)} and at the end"

    def _run_due(self, due: list[EvalSet], control: Any) -> None:
        if control.should_training_stop:
            due = self._sets
        due = [eval_set for eval_set in due if not self._is_current(eval_set)]
        self._run(due)
        if self._trainer.args.eval_strategy == "no" and any(map(self._has_best_metric, due)):
            control.should_evaluate = True  # which makes the trainer look for its best model

    def _evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Replaces `trainer.evaluate`, adding the sets' metrics unless it is called with another dataset."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        if eval_dataset is not None or self not in handler.callbacks:
            return self._wrapped_evaluate(eval_dataset, *args, **kwargs)
        due = self._sets
        if trainer.is_in_train:
            due = list(filter(self._follows_trainer, due))
        results = self._run(due, args[1] if len(args) > 1 else kwargs.get("metric_key_prefix", "eval"))
        injector, metrics = _MetricsInjector(results), {}
        handler.callbacks.insert(0, injector)
        try:
            # Another EvalCallback's wrapper has sets even where the trainer has none.
            wraps_another = isinstance(getattr(self._wrapped_evaluate, "__self__", None), EvalCallback)
            if trainer.eval_dataset is not None or wraps_another:
                metrics = self._wrapped_evaluate(None, *args, **kwargs)
            if injector.results is not None:
                trainer.control = handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
        finally:
            handler.callbacks.remove(injector)
        if trainer.is_in_train and trainer.control.should_training_stop:
            self._run(self._sets)  # on_train_end would be too late: by then the best model has been loaded
        return metrics | results

    def _run(self, sets: Iterable[EvalSet], prefix: str = "eval") -> dict[str, float]:
        """Returns the sets' metrics. In training, a set is evaluated and logged once for each step."""
        trainer, step = self._trainer, self._trainer.state.global_step
        results: dict[str, float] = {}
        fresh: dict[str, float] = {}
        for eval_set in sets:
            if not self._is_current(eval_set):
                start = time.perf_counter()
                result = integration.evaluate(trainer, eval_set, self._settings, self._path(eval_set))
                warn_if_no_metrics(result, eval_set.name)
                metrics = result.metrics
                metrics[f"{eval_set.name}/seconds"] = time.perf_counter() - start
                self._check_best_metric(eval_set, metrics)
                self._latest[eval_set.name] = step, metrics
                fresh |= metrics
            results |= self._latest[eval_set.name][1]
        if fresh:
            # Logging clears should_log, and in training mode TRL's log flushes its running training metrics.
            should_log = trainer.control.should_log
            with patches.in_mode(trainer.model, training=False):
                trainer.log({f"{prefix}_{name}": value for name, value in fresh.items()})
            trainer.control.should_log = should_log
        return {f"{prefix}_{name}": value for name, value in results.items()}

    def _follows_trainer(self, eval_set: EvalSet) -> bool:
        return eval_set.name not in self._scheduled or self._has_best_metric(eval_set) or self._is_current(eval_set)

    def _is_current(self, eval_set: EvalSet) -> bool:
        step = self._latest[eval_set.name][0] if eval_set.name in self._latest else None
        return self._trainer.is_in_train and step == self._trainer.state.global_step

    def _path(self, eval_set: EvalSet) -> RowsFile | None:
        out = self._settings.out
        if out and self._trainer.is_in_train:
            return RowsFile(Path(out) / eval_set.name / f"step-{self._trainer.state.global_step:06}.jsonl")
        return results_file(out, eval_set.name, [])

    @property
    def _best_metric(self) -> str:
        return (self._trainer.args.metric_for_best_model or "").removeprefix("eval_")

    def _has_best_metric(self, eval_set: EvalSet) -> bool:
        return self._best_metric.startswith(f"{eval_set.name}/")

    def _check_best_metric(self, eval_set: EvalSet, metrics: dict[str, float]) -> None:
        if self._has_best_metric(eval_set) and self._best_metric not in metrics:
            hint = did_you_mean(self._best_metric, metrics) or f" Set it to one of: {', '.join(metrics)}."
            raise SteelyardError(f"metric_for_best_model is {self._best_metric!r}, which {eval_set.name} lacks.{hint}")


class _MetricsInjector(TrainerCallback):
    """Runs before all other callbacks, and adds the results to the first metrics that they get.

    A trainer with several eval datasets calls `on_evaluate` for each, and early stopping would count every one.
    """

    def __init__(self, results: dict[str, float]) -> None:
        self.results: dict[str, float] | None = results

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        metrics.update(self.results or {})
        self.results = None
