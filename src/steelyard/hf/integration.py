"""Reads a Trainer's setup, for both `WeightedTrainer` and `EvalCallback`."""

from collections import Counter
from typing import Any, TypeVar

import numpy as np
from transformers import TrainerCallback

from steelyard.devices import to_host
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError
from steelyard.losses.base import Denominators
from steelyard.losses.step import MicroBatch, MicroBatchLoss, StepLoss
from steelyard.model import introspect
from steelyard.settings.data import DataSettings, ReadSettings
from steelyard.settings.evaluation import ChoiceSettings

MixinBase: Any = object  # so that a type checker allows what a mixin takes from the trainer after it
Callback = TypeVar("Callback", bound=TrainerCallback)

# How the training set's files are read says nothing about other files.
_INHERITED = {*DataSettings.model_fields, *ChoiceSettings.model_fields, "fast_paths"} - {*ReadSettings.model_fields}


class StepMetrics:
    """Sums one rank's shares of the objective's metrics until the Trainer logs."""

    def __init__(self) -> None:
        self._steps = 0
        self._sums: Counter[str] = Counter()
        # The micro-batches whose log-odds are still on the device. They are copied together, once a step.
        self._pending: list[tuple[StepLoss, MicroBatch, MicroBatchLoss, Denominators]] = []

    def begin_step(self) -> None:
        self._add_pending()
        self._steps += 1

    def add(
        self, step_loss: StepLoss, micro_batch: MicroBatch, result: MicroBatchLoss | None, denominators: Denominators
    ) -> None:
        zeros = step_loss.metrics([], np.zeros(0), 0.0, denominators)
        self._sums.update(zeros)
        if zeros and result is not None:
            self._pending.append((step_loss, micro_batch, result._replace(loss=result.loss.detach()), denominators))

    def pop(self) -> dict[str, float]:
        """Returns the means over the steps, and starts afresh. Every rank must call it."""
        self._add_pending()
        sums, steps = self._sums, self._steps
        self._sums, self._steps = Counter(), 0
        if not sums:
            return {}
        return dict(zip(sums, (Ranks.present().all_reduce(list(sums.values())) / steps).tolist(), strict=True))

    def _add_pending(self) -> None:
        if not self._pending:
            return
        tensors = [tensor for _, _, result, _ in self._pending for tensor in (result.log_odds, result.anchor_kl)]
        copies = iter(to_host(tensors))
        for step_loss, micro_batch, _, denominators in self._pending:
            log_odds = next(copies).astype(np.float64)
            anchor_kl = float(next(copies).sum())
            self._sums.update(step_loss.metrics([micro_batch], log_odds, anchor_kl, denominators))
        self._pending = []


def tokenizer_of(trainer: Any) -> Any:
    given = trainer.processing_class
    if given is None:
        raise SteelyardError("The trainer has no tokenizer. Give it one as processing_class.")
    return given if hasattr(given, "eos_token_id") else getattr(given, "tokenizer", given)


def generation_settings(trainer: Any) -> dict[str, Any]:
    """Reads those of `Seq2SeqTrainingArguments`. Its `generation_config` has become the model's."""
    length = getattr(trainer.args, "generation_max_length", None)
    settings = {
        "max_new_tokens": length and new_tokens(trainer, length),
        "num_beams": getattr(trainer.args, "generation_num_beams", None),
    }
    return {name: value for name, value in settings.items() if value}


def new_tokens(trainer: Any, max_length: int) -> int:
    return max(max_length - introspect.has_encoder(trainer.model), 1)  # a decoder's start token counts in that


def inherited_settings(trainer: Any) -> dict[str, Any]:
    """Collects what an evaluation takes from its trainer: how rows become tokens, and how text is generated."""
    inherited = generation_settings(trainer) | {"progress": not trainer.args.disable_tqdm}
    if training := getattr(trainer, "steelyard_settings", None):
        inherited |= training.model_dump(include=_INHERITED, exclude_defaults=True)
        if labels := getattr(trainer.train_dataset, "labels", None):  # a class that a set lacks still competes
            inherited["labels"] = labels
    return inherited


def add_once(trainer: Any, callback: Callback) -> Callback:
    """Adds a callback, unless the trainer has one of that class. Returns the one that the trainer then has."""
    for present in trainer.callback_handler.callbacks:
        if isinstance(present, type(callback)):
            return present
    trainer.add_callback(callback)
    return callback
