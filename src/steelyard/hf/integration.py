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

MixinBase: Any = object  # typed as Any, so that a mixin may use the Trainer's attributes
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
        sums = self._sums
        steps = self._steps
        self._sums = Counter()
        self._steps = 0
        if not sums:
            return {}
        means = Ranks.present().all_reduce(list(sums.values())) / steps
        return dict(zip(sums, means.tolist(), strict=True))

    def _add_pending(self) -> None:
        if not self._pending:
            return
        tensors = []
        for _, _, result, _ in self._pending:
            tensors += [result.log_odds, result.anchor_kl]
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
    if hasattr(given, "eos_token_id"):
        return given
    return getattr(given, "tokenizer", given)  # a multimodal processor holds its tokenizer


def generation_settings(trainer: Any) -> dict[str, Any]:
    """Reads the generation settings of `Seq2SeqTrainingArguments`.

    Its `generation_config` is not read here, since the trainer has already put that on the model.
    """
    settings = {}
    if max_length := getattr(trainer.args, "generation_max_length", None):
        settings["max_new_tokens"] = new_tokens(trainer, max_length)
    if num_beams := getattr(trainer.args, "generation_num_beams", None):
        settings["num_beams"] = num_beams
    return settings


def new_tokens(trainer: Any, max_length: int) -> int:
    """Converts transformers' `max_length` to `max_new_tokens`."""
    if introspect.has_encoder(trainer.model):
        max_length -= 1  # it counts the decoder's start token
    return max(max_length, 1)


def inherited_settings(trainer: Any) -> dict[str, Any]:
    """Collects what an evaluation takes from its trainer: how rows become tokens, and how text is generated."""
    inherited = generation_settings(trainer) | {"progress": not trainer.args.disable_tqdm}
    if training := getattr(trainer, "steelyard_settings", None):
        inherited |= training.model_dump(include=_INHERITED, exclude_defaults=True)
        # Every class of the training set is a choice, even one that never occurs in an evaluation set.
        if labels := getattr(trainer.train_dataset, "labels", None):
            inherited["labels"] = labels
    return inherited


def add_once(trainer: Any, callback: Callback) -> Callback:
    """Adds a callback, unless the trainer has one of that class. Returns the one that the trainer then has."""
    for present in trainer.callback_handler.callbacks:
        if isinstance(present, type(callback)):
            return present
    trainer.add_callback(callback)
    return callback
