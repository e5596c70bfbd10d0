"""The reference pass: scores the data once before training, so that no second model stays in memory."""

import gc
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from steelyard.data.store.columns import flat
from steelyard.data.store.table import Examples, batches_of, columns_of
from steelyard.distributed.process_group import Ranks
from steelyard.errors import SteelyardError
from steelyard.evals.runner import Runner, evaluation_mode
from steelyard.evals.sets import EvalSet
from steelyard.example import Floats
from steelyard.logging import warn_once
from steelyard.losses.base import REFERENCE, with_logprobs
from steelyard.losses.selection import needs_reference, objective_class
from steelyard.model import introspect, patches
from steelyard.runs.checkpoint import REFERENCE_FILE
from steelyard.runs.fingerprint import fingerprint_of
from steelyard.runs.saved_models import SavedModel
from steelyard.settings.base import part_of
from steelyard.settings.model import ModelSettings
from steelyard.settings.training import TrainSettings


def score_examples(
    model: Any, examples: Examples, settings: TrainSettings, ranks: Ranks, bar: str = ""
) -> list[Floats]:
    """Returns the log-probabilities of each example's weighted tokens. The ranks split the work, and all get them."""
    changes = {"micro_batch_tokens": settings.eval_micro_batch_tokens, "progress": settings.progress and bool(bar)}
    with evaluation_mode(model), patches.without_accelerate_autocast(model):
        return Runner(model, None, bar, settings.model_copy(update=changes), ranks=ranks).logprobs(examples)


class Reference:
    """The reference model's log-probabilities, by the fingerprint of their examples.

    A checkpoint keeps them. By the time of a resume, the model that the run began with may be gone.
    """

    def __init__(self, model: Any, tokenizer: Any, settings: TrainSettings, ranks: Ranks) -> None:
        self.model, self.tokenizer, self.settings, self.ranks = model, tokenizer, settings, ranks
        self.values: dict[str, NDArray[np.float32]] = {}
        self._is_restored = False
        self._loaded: tuple[Any, Any] | None = None

    def prepare(self, sets: Mapping[str, Examples], eval_sets: list[EvalSet]) -> dict[str, Examples]:
        """Returns the training sets with the objective's columns. Under dpo and kto, evaluated pairs are scored too."""
        objective, prepared = objective_class(self.settings), {}
        for name, examples in sets.items():
            if needs_reference(self.settings):
                prepared[name] = with_logprobs(examples, REFERENCE, self.logprobs(examples))
            prepared[name] = objective.prepare(prepared.get(name, examples), self.logprobs)
        for eval_set in eval_sets:
            preferences = eval_set.evaluator.preferences if eval_set.evaluator else None
            if "beta" in objective.used_settings and preferences and preferences.pairs:
                preferences.reference, preferences.beta = self.logprobs(preferences.examples), self.settings.beta
        if self._loaded:
            self._loaded = None
            gc.collect()  # a model has cycles, and the optimizer needs its memory
        return prepared

    def prepare_round(self, sets: Mapping[str, Examples]) -> dict[str, Examples]:
        """Prepares a round's samples. Unless one is named, their reference is the model that has written them."""
        self._is_restored = False
        return self.prepare(sets, [])

    def logprobs(self, examples: Examples) -> list[Floats]:
        key, columns = fingerprint_of(examples), columns_of(examples)
        if key not in self.values:
            if self._is_restored and self.settings.reference_model is None:
                warn_once(
                    "The data has changed since the checkpoint, so its reference is the model as it is given now."
                )
            self.values[key] = np.concatenate(self._score(examples), dtype=np.float32)
        return np.split(self.values[key].astype(np.float64), np.cumsum(columns["positive"] + columns["negative"])[:-1])

    def save(self, folder: Path) -> None:
        save_file(self.values, folder / REFERENCE_FILE)

    def load(self, folder: Path) -> None:
        self.values, self._is_restored = load_file(folder / REFERENCE_FILE), True

    def _score(self, examples: Examples) -> list[Floats]:
        model, settings = self.settings.reference_model, self.settings
        if model is None or model is self.model:
            return score_examples(self.model, examples, settings, self.ranks, "reference")
        if settings.precision == "fp32":  # another model runs in whatever dtype it has
            settings = settings.model_copy(update={"precision": "auto"})
        try:
            if isinstance(model, str):
                self._loaded = self._loaded or self._load(model)
                model, tokenizer = self._loaded
                _check_same_tokens(examples, self.tokenizer, tokenizer)
            if introspect.has_encoder(model) != introspect.has_encoder(self.model):
                raise SteelyardError("only one of it and the model is an encoder-decoder. Choose one of the same kind.")
            return score_examples(model, examples, settings, self.ranks, "reference")
        except SteelyardError as error:
            raise _as_reference_error(error) from error.__cause__

    def _load(self, name: str) -> tuple[Any, Any]:
        settings = part_of(self.settings, ModelSettings)
        saved = SavedModel(name)
        _, tokenizer = saved.config_and_tokenizer(settings)
        return saved.weights(settings, to_evaluate=True), tokenizer


def check_reference_exists(settings: TrainSettings) -> None:
    """Reads a named reference's config, so that a wrong name fails before any weights are loaded."""
    if isinstance(settings.reference_model, str) and needs_reference(settings):
        try:
            SavedModel(settings.reference_model).config_and_tokenizer(settings)
        except SteelyardError as error:
            raise _as_reference_error(error) from error.__cause__


def _as_reference_error(error: SteelyardError) -> SteelyardError:
    message = str(error).removeprefix("model: ").replace("Pass model= to sy.encode", "Lower max_length")
    return SteelyardError(f"reference_model: {message}")


def _check_same_tokens(examples: Examples, tokenizer: Any, other: Any) -> None:
    used: set[int] = set()
    for batch in batches_of(examples):
        for name in ("tokens", "source"):
            used.update(np.unique(flat(batch[name])[0]).tolist())
    ours, theirs = ({number: text for text, number in each.get_vocab().items()} for each in (tokenizer, other))
    for token in sorted(used):
        if ours.get(token) != theirs.get(token):
            raise SteelyardError(
                f"its token {token} is {theirs.get(token)!r}, and the model's is {ours.get(token)!r}. "
                "Choose one with the same tokenizer."
            )
