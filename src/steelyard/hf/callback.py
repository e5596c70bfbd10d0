"""`EvalCallback`: evaluation sets inside a transformers Trainer."""

from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset
from transformers import Trainer, TrainerCallback

from steelyard.api.reference import score_with_reference_model
from steelyard.data.readers.inputs import input_paths
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError, counted, did_you_mean
from steelyard.evals.excerpts import keeping_excerpts
from steelyard.evals.names import TRAINER_FOLDER, step_rows_path
from steelyard.evals.result_files import RowsFile, check_no_input, results_file
from steelyard.evals.runner import evaluation_mode
from steelyard.evals.schedule import describe_schedule, is_due
from steelyard.evals.sets import EvalSet, prepare_eval_sets, warn_of_unused_generation
from steelyard.hf import checks, feeding, integration
from steelyard.hf.evaluation import best_model
from steelyard.hf.evaluation.running import StartEvaluation, prefix_in, timed_metrics
from steelyard.hf.output.state import StateSaver
from steelyard.logging import run_scope
from steelyard.model import introspect, patches
from steelyard.progress import show
from steelyard.settings.base import parse, part_of
from steelyard.settings.evaluation import EvalSetSettings, EvaluateSettings
from steelyard.settings.model import ModelSettings

_ANSWER_DEFINITIONS = ("completion", "label_column")  # each of these settings says what a row's answer is
_ANSWER_SETTINGS = (*_ANSWER_DEFINITIONS, "labels")


class CallbackSettings(EvaluateSettings):
    """All that `EvalCallback` takes."""

    eval_train: bool = False


class _Result(NamedTuple):
    step: int
    metrics: dict[str, float]


class EvalCallback(TrainerCallback):
    """Runs Steelyard's evaluators in any trainer: `trainer.add_callback(EvalCallback(trainer, evals))`.

    Each set is evaluated at step 0 and at the end. In between, it follows its `eval_every`. A set without that setting
    is evaluated after each epoch and whenever the trainer evaluates.

    Metrics are logged as `eval_NAME/METRIC`. `trainer.evaluate()` returns them too, so `metric_for_best_model` may be
    `NAME/METRIC`. A set replaces an earlier callback's set of the same name.

    Args:
        trainer: The trainer that the callback is added to. Its `evaluate` is wrapped.
        evals: Sets by name, as `sy.evaluate` takes them.
        **settings: Those of `sy.evaluate`, and `eval_train`. The trainer's templates, other settings on data and
            generation arguments are the defaults. `out` is by default `_evals` in the trainer's `output_dir`.
    """

    @run_scope()
    def __init__(self, trainer: Any, evals: Mapping[str, Any] | None = None, **settings: Any) -> None:
        if not isinstance(trainer, Trainer):
            raise SteelyardError("Give the trainer first: trainer.add_callback(EvalCallback(trainer, evals)).")
        checks.check_parallelism(trainer)
        defaults = integration.inherited_settings(trainer) | {"out": Path(trainer.args.output_dir) / TRAINER_FOLDER}
        if settings.keys() & _ANSWER_DEFINITIONS:
            defaults = {name: value for name, value in defaults.items() if name not in _ANSWER_SETTINGS}
        if type(evals) is dict:
            evals = {name: _without_inherited_answer(given, settings) for name, given in evals.items()}
        self._trainer = trainer
        self._settings = parse(CallbackSettings, defaults | settings)
        self._shows_schedule = settings.get("progress", True)
        self._sets = self._prepared_sets(evals)
        self._inputs = input_paths(evals, self._settings.shots_data)
        if not self._sets:
            raise SteelyardError('evals is empty. Map names to data, as in {"val": "val.jsonl"}.')
        warn_of_unused_generation(self._sets, self._settings, defaults.keys() - settings.keys())
        checks.check_generation(trainer, generates=any(eval_set.generates for eval_set in self._sets))

        loading = ModelSettings(precision=self._settings.precision)
        config = introspect.data_config(trainer.model)
        tokenizer = integration.tokenizer_of(trainer)
        score_with_reference_model(self._sets, config, tokenizer, self._settings, loading, Ranks.present())

        self._scheduled = set()  # the sets that were given an eval_every
        for eval_set in self._sets:
            given = evals.get(eval_set.name) if type(evals) is dict else None
            if "eval_every" in settings or (type(given) is dict and "eval_every" in given):
                self._scheduled.add(eval_set.name)
        self._latest: dict[str, _Result] = {}  # by the set's name

        start = integration.add_once(trainer, StartEvaluation())
        integration.add_once(trainer, best_model.DefaultMetric(trainer))
        integration.add_once(trainer, StateSaver())
        if not isinstance(trainer.evaluate, _EvaluateWithSets):
            trainer.evaluate = _EvaluateWithSets(trainer, start)
        if any(map(self._has_best_metric, self._sets)):
            best_model.set_direction(trainer.args, self._best_metric)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state is not self._trainer.state:
            raise SteelyardError("This EvalCallback was made for another trainer. Make a new one for this trainer.")
        self._latest.clear()
        if self._shows_schedule and state.is_world_process_zero:
            for eval_set in self._active_sets():
                show(f"EvalCallback evaluates {eval_set.name} {self._schedule_of(eval_set)}.")

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == 0:  # by now every tracker has started
            self._run(self._due())

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run_after_step(self._due(), control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._run_after_step(self._due(ends_epoch=True), control)

    def _prepared_sets(self, evals: Any) -> list[EvalSet]:
        trainer = self._trainer
        settings = self._settings
        tokenizer = integration.tokenizer_of(trainer)
        config = introspect.data_config(trainer.model)
        formatting = getattr(trainer, "steelyard_formatting", None)
        if formatting and type(evals) is dict:
            evals = {name: formatting(given, settings, where_it_fits=True) for name, given in evals.items()}
        sets = prepare_eval_sets(evals, tokenizer, config, settings, best_metric=self._best_metric)
        if not settings.eval_train:
            return sets
        data = trainer.train_dataset
        if any(eval_set.name == "train" for eval_set in sets):
            raise SteelyardError("Two evaluation sets would be named train. Rename yours.")
        if data is None or isinstance(data, IterableDataset):
            raise SteelyardError("eval_train needs a train_dataset that is not a stream. Give some rows as a set.")
        if isinstance(data, feeding.TrainItems):
            shared = dict(part_of(settings, EvalSetSettings), seed=settings.seed, best_metric=self._best_metric)
            return sets + data.as_eval_sets(trainer.steelyard_settings.model_copy(update=shared))
        # Another trainer's rows are tokens already, so no template applies.
        no_templates = dict.fromkeys(("prompt", *_ANSWER_SETTINGS))
        tokenised = {"data": data, "eval_kind": "loss", "metrics": [], **no_templates}
        return sets + prepare_eval_sets({"train": tokenised}, tokenizer, config, settings)

    def _active_sets(self) -> list[EvalSet]:
        """Lists the sets that no later callback has replaced."""
        owners = _callback_of_each_set(self._trainer)
        return [eval_set for eval_set in self._sets if owners.get(eval_set.name, self) is self]

    def _due(self, *, ends_epoch: bool = False) -> list[EvalSet]:
        step = self._trainer.state.global_step
        is_last = self._trainer.control.should_training_stop
        return [each for each in self._active_sets() if is_due(each, step, ends_epoch=ends_epoch, is_last=is_last)]

    def _due_with_trainer(self) -> list[EvalSet]:
        """Lists the sets whose metrics `trainer.evaluate()` gives now."""
        sets = self._active_sets()
        if not self._trainer.is_in_train or self._trainer.state.global_step == 0:
            return sets
        return [eval_set for eval_set in sets if self._follows_trainer(eval_set) or self._is_current(eval_set)]

    def _schedule_of(self, eval_set: EvalSet) -> str:
        strategy = self._trainer.args.eval_strategy
        is_the_same = strategy == "epoch" and eval_set.settings.eval_every == "epoch"
        if strategy == "no" or is_the_same or not self._follows_trainer(eval_set):
            return describe_schedule(eval_set)
        period = "each epoch"
        if strategy != "epoch":
            period = f"every {counted(self._trainer.state.eval_steps, 'step')}"
        return describe_schedule(eval_set, f"with the trainer's evaluation ({period})")

    def _run_after_step(self, due: list[EvalSet], control: Any) -> None:
        due = [eval_set for eval_set in due if not self._is_current(eval_set)]
        self._run(due)
        if self._trainer.args.eval_strategy == "no" and any(map(self._has_best_metric, due)):
            control.should_evaluate = True  # the trainer updates its best model only after it has evaluated

    def _run(self, sets: Iterable[EvalSet], prefix: str = "eval") -> dict[str, float]:
        """Returns the sets' metrics. In training, a set is evaluated and logged once for each step."""
        trainer = self._trainer
        results: dict[str, float] = {}
        fresh: dict[str, float] = {}
        for eval_set in sets:
            if not self._is_current(eval_set):
                keeps_excerpts = trainer.is_in_train and eval_set.evaluator
                with keeping_excerpts() if keeps_excerpts else nullcontext():
                    metrics = timed_metrics(trainer, eval_set, self._settings, self._file(eval_set))
                self._check_best_metric(eval_set, metrics)
                self._latest[eval_set.name] = _Result(trainer.state.global_step, metrics)
                fresh |= metrics
            results |= self._latest[eval_set.name].metrics
        if fresh:
            # Logging clears should_log, and in training mode TRL's log flushes its running training metrics.
            should_log = trainer.control.should_log
            with patches.in_mode(trainer.model, training=False):
                trainer.log({f"{prefix}_{name}": value for name, value in fresh.items()})
            trainer.control.should_log = should_log
        return {f"{prefix}_{name}": value for name, value in results.items()}

    def _follows_trainer(self, eval_set: EvalSet) -> bool:
        return eval_set.name not in self._scheduled or self._has_best_metric(eval_set)

    def _is_current(self, eval_set: EvalSet) -> bool:
        """Whether the set has been evaluated at this training step already."""
        latest = self._latest.get(eval_set.name)
        if latest is None or not self._trainer.is_in_train:
            return False
        return latest.step == self._trainer.state.global_step

    def _file(self, eval_set: EvalSet) -> RowsFile | None:
        out = self._settings.out
        if out and self._trainer.is_in_train:
            path = step_rows_path(Path(out).expanduser(), eval_set.name, self._trainer.state.global_step)
            check_no_input(path, self._inputs)
            return RowsFile(path)
        return results_file(out, eval_set.name, self._inputs)

    @property
    def _best_metric(self) -> str:
        return best_model.metric_name(self._trainer.args)

    def _has_best_metric(self, eval_set: EvalSet) -> bool:
        return self._best_metric.startswith(f"{eval_set.name}/")

    def _check_best_metric(self, eval_set: EvalSet, metrics: dict[str, float]) -> None:
        if self._has_best_metric(eval_set) and self._best_metric not in metrics:
            hint = did_you_mean(self._best_metric, metrics) or f" Set it to one of: {', '.join(metrics)}."
            raise SteelyardError(f"metric_for_best_model is {self._best_metric!r}, which {eval_set.name} lacks.{hint}")


def _without_inherited_answer(given: Any, settings: Mapping[str, Any]) -> Any:
    """Keeps a set that defines its own answer from inheriting the trainer's settings on answers."""
    if type(given) is not dict or not given.keys() & _ANSWER_DEFINITIONS:
        return given
    unset = {name: None for name in _ANSWER_SETTINGS if name not in settings}
    return unset | given


def callback_set_names(trainer: Any) -> set[str]:
    """Names the sets of all of a trainer's `EvalCallback`s."""
    return set(_callback_of_each_set(trainer))


def _callback_of_each_set(trainer: Any) -> dict[str, EvalCallback]:
    """Maps each set's name to the last callback that has a set of that name."""
    owners = {}
    for callback in _callbacks_of(trainer):
        for eval_set in callback._sets:
            owners[eval_set.name] = callback
    return owners


def _callbacks_of(trainer: Any) -> list[EvalCallback]:
    found = (callback for callback in trainer.callback_handler.callbacks if isinstance(callback, EvalCallback))
    return list(dict.fromkeys(found))


class _EvaluateWithSets:
    """Replaces `evaluate` on one trainer, and adds the metrics of its callbacks' sets unless it gets another dataset.

    A callback alone would not do. A trainer picks its best model by what `evaluate` returns, and without an
    eval_dataset that method raises before any callback runs.
    """

    def __init__(self, trainer: Any, start: StartEvaluation) -> None:
        self._trainer = trainer
        self._evaluate = trainer.evaluate
        self._start = start

    def __call__(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        trainer = self._trainer
        callbacks = _callbacks_of(trainer) if eval_dataset is None else []
        # A plain trainer's evaluation draws random numbers. The extra one at step 0 must not change training's dropout.
        with evaluation_mode(trainer.model) if self._start.is_pending else nullcontext():
            if not callbacks:
                return self._evaluate(eval_dataset, *args, **kwargs)
            results: dict[str, float] = {}
            for callback in callbacks:
                results |= callback._run(callback._due_with_trainer(), prefix_in(args, kwargs))
            metrics = self._own_metrics(results, args, kwargs)
        if trainer.is_in_train and trainer.control.should_training_stop:
            for callback in callbacks:  # on_train_end would be too late: by then the best model has been loaded
                callback._run(callback._due())
        return metrics | results

    def _own_metrics(self, results: dict[str, float], args: Any, kwargs: Any) -> dict[str, float]:
        """Evaluates the trainer's eval_dataset, if it has one, and shows `results` to its callbacks once."""
        trainer = self._trainer
        handler = trainer.callback_handler
        injector = _MetricsInjector(results)
        metrics: dict[str, float] = {}
        handler.callbacks.insert(0, injector)
        try:
            if trainer.eval_dataset is not None:
                metrics = self._evaluate(None, *args, **kwargs)
            if injector.results is not None:
                trainer.control = handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
        finally:
            handler.callbacks.remove(injector)
        return metrics


class _MetricsInjector(TrainerCallback):
    """Runs before all other callbacks, and adds the results to the first metrics that they get.

    A trainer with several eval datasets calls `on_evaluate` for each, and early stopping would count every one.
    """

    def __init__(self, results: dict[str, float]) -> None:
        self.results: dict[str, float] | None = results

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        metrics.update(self.results or {})
        self.results = None
