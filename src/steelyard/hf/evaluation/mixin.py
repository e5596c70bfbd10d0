"""The methods of a weighted trainer that evaluate and predict, and the names of their metrics."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader
from transformers.trainer_utils import EvalLoopOutput, PredictionOutput, speed_metrics

from steelyard.data.readers.inputs import input_paths
from steelyard.errors import SteelyardError
from steelyard.evals.names import seconds_metric
from steelyard.evals.predictions import as_rows, prediction_set
from steelyard.evals.result_files import new_rows_file
from steelyard.hf import checks, datasets, feeding, integration
from steelyard.hf.callback import callback_set_names
from steelyard.hf.evaluation import best_model
from steelyard.hf.evaluation.running import evaluate, prefix_in, timed_metrics
from steelyard.hf.integration import MixinBase
from steelyard.logging import run_scope
from steelyard.model import introspect, patches
from steelyard.settings.base import parse
from steelyard.settings.evaluation import EvaluateSettings


class EvaluationMixin(MixinBase):
    """A part of `WeightedLossMixin`."""

    _named_prefixes: frozenset[str] = frozenset()  # the Trainer's prefixes of the named sets that it is evaluating

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs each metric of a named set under one name."""
        logged = _without_second_names(logs)
        super().log(logged, *args, **kwargs)
        logs.update(logged)  # the Trainer adds the epoch, which `evaluate` then returns

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Calls the trainer's `evaluate`. The metrics of sets that have names are `eval_NAME/METRIC`."""
        sets = self.eval_dataset if eval_dataset is None else eval_dataset
        if not isinstance(sets, dict):
            return super().evaluate(eval_dataset, *args, **kwargs)
        prefix = prefix_in(args, kwargs)
        # Where a callback has a set of the same name, the Trainer's own spelling keeps the two apart.
        prefixes = {f"{prefix}_{name}" for name in sets.keys() - callback_set_names(self)}
        with patches.replaced_attribute(self, "_named_prefixes", prefixes):
            return super().evaluate(eval_dataset, *args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        """Returns a loader of the whole set. `evaluation_loop` splits it among the ranks, and repeats no example."""
        if isinstance(eval_dataset, str) and isinstance(self.eval_dataset, dict):
            eval_dataset = self.eval_dataset.get(eval_dataset, eval_dataset)
        if eval_dataset is None:
            eval_dataset = self.eval_dataset
        items = datasets.eval_items(self, eval_dataset)
        if items is None:
            raise SteelyardError("There is nothing to evaluate. Give the trainer an eval_dataset, or an EvalCallback.")
        return DataLoader(items, self.args.eval_batch_size, collate_fn=feeding.collate)

    def evaluation_loop(
        self,
        dataloader: DataLoader[Any],
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Computes the metrics of a loss set. Each is a ratio of sums over the set, and not a mean of batch means."""
        if self.is_in_train:
            self._prepare_data()
        items = datasets.eval_items(self, dataloader.dataset)
        return _loop_output(self, items, metric_key_prefix, is_named=metric_key_prefix in self._named_prefixes)

    @run_scope()
    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test", **settings: Any
    ) -> Any:
        """Takes the settings of `sy.predict`, and returns its rows as `predictions`, instead of logits.

        Where the rows have answers, `metrics` has those of the predictions, and the loss.
        """
        return _predict(self, test_dataset, metric_key_prefix, settings)


def _loop_output(trainer: Any, items: feeding.EvalItems, prefix: str, *, is_named: bool) -> EvalLoopOutput:
    """Evaluates an `eval_dataset`. For a set with a name, the Trainer has put that name at the end of `prefix`."""
    results = timed_metrics(trainer, items.eval_set, trainer.steelyard_settings)
    if is_named:
        # Scripts read these two in the Trainer's own spelling. They are returned, and not logged.
        needed = (f"{prefix}_loss", f"eval_{best_model.metric_name(trainer.args)}")
        metrics = _renamed(results, f"{prefix}/")
        metrics |= {name: value for name, value in _renamed(results, f"{prefix}_").items() if name in needed}
    else:
        del results[seconds_metric(items.eval_set.name)]  # the Trainer adds its own `eval_runtime`
        metrics = _renamed(results, f"{prefix}_")
    return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=len(items))


def _without_second_names(logs: Mapping[str, float]) -> dict[str, float]:
    """Leaves out `eval_NAME_METRIC` from the line of a named `eval_dataset`, which has `eval_NAME/METRIC`."""
    prefixes = [name.removesuffix("_runtime") for name in logs if name.endswith("_runtime")]
    spelled_twice = tuple(f"{prefix}_" for prefix in prefixes if seconds_metric(prefix) in logs)
    return {name: value for name, value in logs.items() if not name.startswith(spelled_twice)}


def _predict(trainer: Any, data: Any, prefix: str, given: dict[str, Any]) -> PredictionOutput:
    """Predicts with the settings in `given`, and adds the loss where the rows have answers."""
    start = time.time()
    if hasattr(trainer.args, "generation_max_length") and "max_length" in given:  # as `Seq2SeqTrainer` means it
        given["max_new_tokens"] = integration.new_tokens(trainer, given.pop("max_length"))
    settings = parse(EvaluateSettings, integration.inherited_settings(trainer) | given)
    if isinstance(data, Iterator):  # it is read twice: for the predictions and for the loss
        data = list(data)
    data = as_rows(feeding.as_data(data))
    file = new_rows_file(settings.out, input_paths(data))
    formatted = trainer.steelyard_formatting(data, settings, where_it_fits=True)
    config = introspect.data_config(trainer.model)
    inherited = set(integration.generation_settings(trainer))
    if "eval_kind" not in given:
        inherited.add("eval_kind")
    eval_set = prediction_set(formatted, integration.tokenizer_of(trainer), config, settings, inherited)
    checks.check_generation(trainer, generates=eval_set.generates)
    metrics, evaluation = evaluate(trainer, eval_set, settings, file)
    assert evaluation is not None
    items = None
    with suppress(SteelyardError):  # rows without answers have no loss
        items = datasets.eval_items(trainer, data)
    if items is not None:
        metrics = evaluate(trainer, items.eval_set, trainer.steelyard_settings).metrics | metrics
    rows: Any = list(evaluation.rows())
    metrics = _renamed(metrics, f"{prefix}_") | speed_metrics(prefix, start, len(rows))
    trainer.control = trainer.callback_handler.on_predict(trainer.args, trainer.state, trainer.control, metrics)
    return PredictionOutput(rows, None, metrics)


def _renamed(metrics: Mapping[str, float], start: str) -> dict[str, float]:
    """Puts `start` in the place of each metric's `NAME/`."""
    return {start + name.partition("/")[2]: value for name, value in metrics.items()}
