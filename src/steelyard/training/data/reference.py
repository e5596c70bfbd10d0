"""The reference pass. The reference model and the teacher score the data before training, and then leave memory."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from steelyard.data.scores.stored import TEACHER
from steelyard.data.store.table import Examples, arrays_of, token_offsets, with_entries
from steelyard.distributed.process_group import Ranks
from steelyard.evals.distributions.kl import Divergences, entries_for
from steelyard.evals.runner import Runner
from steelyard.evals.sets import EvalSet
from steelyard.example import Entries, Floats
from steelyard.logging import warn_once
from steelyard.losses.base import REFERENCE_LOGPROBS, with_logprobs
from steelyard.losses.divergence import DEFAULT_ENTRIES, REFERENCE_ENTRIES
from steelyard.losses.selection import needs_reference_logprobs, needs_reference_model, needs_teacher, objective_class
from steelyard.model import introspect
from steelyard.model.head.readouts import top_tokens
from steelyard.runs.checkpoint import REFERENCE_FILE
from steelyard.runs.fingerprint import fingerprint_of
from steelyard.runs.migrations import has_only_target_logprobs, migrated_anchor_entries
from steelyard.settings.base import part_of
from steelyard.settings.model import ModelSettings
from steelyard.settings.training import TrainSettings
from steelyard.training.data.other_models import OtherModel, run_model

Arrays = Mapping[str, NDArray[Any]]


def score_examples(model: Any, examples: Examples, settings: TrainSettings, ranks: Ranks) -> list[Floats]:
    """Returns the log-probabilities of each example's weighted tokens. The ranks split the work, and all get them."""
    return run_model(model, lambda runner: runner.logprobs(examples), settings.for_scoring(), ranks)


def sets_with_kl(eval_sets: Iterable[EvalSet], settings: TrainSettings) -> list[Divergences]:
    """Finds the evaluation sets that report `kl`.

    With `reference_model` or `anchor`, that is every set with a loss. Otherwise it is those that ask for the metric.
    """
    is_for_all = settings.reference_model is not None or settings.anchor > 0
    return _divergences_of(each for each in eval_sets if is_for_all or "kl" in each.settings.metrics)


def check_other_models(
    sets: Mapping[str, Examples], eval_sets: list[EvalSet], config: Any, tokenizer: Any, settings: TrainSettings
) -> None:
    """Checks `teacher` and `reference_model`, so that a wrong one fails before any weights are loaded."""
    reference_model, teacher = _other_models(config, tokenizer, settings)
    has_kl = bool(sets_with_kl(eval_sets, settings))
    for examples in sets.values():
        if settings.reference_model is not None and (needs_reference_model(settings) or has_kl):
            reference_model.check(examples, whole_vocabulary=has_kl or settings.anchor > 0)
        if needs_teacher(settings):
            teacher.check(examples, whole_vocabulary=True)


class ReferenceScores:
    """Computes and keeps the scores of the reference model and the teacher, keyed by their examples' fingerprint.

    Each checkpoint stores these scores, because the two models may be gone by the time the run is resumed.
    """

    def __init__(self, model: Any, tokenizer: Any, settings: TrainSettings, ranks: Ranks) -> None:
        self.model = model
        self.settings = settings
        self.ranks = ranks
        self.values: dict[str, NDArray[Any]] = {}
        self._is_restored = False
        self._vocabulary = introspect.text_config(model).vocab_size
        self._reference_model, self._teacher = _other_models(introspect.data_config(model), tokenizer, settings)

    def prepare(self, sets: Mapping[str, Examples], eval_sets: list[EvalSet]) -> dict[str, Examples]:
        """Returns the training sets with the scores that the objective needs, and scores the evaluation sets."""
        settings = self.settings
        objective = objective_class(settings)
        # A checkpoint of release 0.2 has no top tokens, and the reference model may be gone by now.
        has_no_entries = self._is_restored and has_only_target_logprobs(self.values)
        prepared = {}
        for name, examples in sets.items():
            prepared[name] = examples
            if needs_reference_logprobs(settings):
                prepared[name] = with_logprobs(examples, REFERENCE_LOGPROBS, self.logprobs(examples))
            if settings.anchor:
                entries = self._anchor_entries(examples, from_targets=has_no_entries)
                prepared[name] = with_entries(prepared[name], REFERENCE_ENTRIES, entries)
            prepared[name] = objective.prepare(prepared[name], self.logprobs)
        has_rewards = objective.uses_reference(settings) and "beta" in objective.used_settings
        for eval_set in eval_sets:
            preferences = eval_set.evaluator.preferences if eval_set.evaluator else None
            if has_rewards and preferences and preferences.pairs:
                preferences.reference_scores = self.logprobs(preferences.examples)
                preferences.beta = settings.beta
        for divergences in _divergences_of(eval_sets):
            divergences.samples.clear()  # a sweep's trials share their sets
        if not has_no_entries:
            for divergences in sets_with_kl(eval_sets, settings):
                self._draw(divergences, "kl", self._reference_model)
        self._reference_model.release()

        if needs_teacher(settings):
            for name, examples in sets.items():
                top = self._top(examples, TEACHER, self._teacher, settings.top_logprobs or DEFAULT_ENTRIES)
                prepared[name] = with_entries(prepared[name], TEACHER, _entries(examples, top))
            for divergences in _divergences_of(eval_sets):
                self._draw(divergences, "teacher_kl", self._teacher)
            self._teacher.release()
        return prepared

    def prepare_round(
        self, eval_sets: list[EvalSet], sets: Mapping[str, Examples], is_resumed: bool
    ) -> dict[str, Examples]:
        """Prepares a round's samples. Without `reference_model`, the model that wrote them is the reference model."""
        if not is_resumed:  # the scores of earlier rounds would fill memory and every checkpoint
            evaluated = tuple(fingerprint_of(each.examples) for each in _divergences_of(eval_sets))
            self.values = {key: values for key, values in self.values.items() if key.startswith(evaluated)}
        self._is_restored = False
        return self.prepare(sets, [])

    def logprobs(self, examples: Examples) -> list[Floats]:
        """Returns the reference model's log-probabilities of each example's weighted tokens."""
        key = fingerprint_of(examples)
        if key not in self.values:
            logprobs = self._run(self._reference_model, lambda runner: runner.logprobs(examples))
            self.values[key] = np.concatenate(logprobs, dtype=np.float32)
        return np.split(self.values[key].astype(np.float64), token_offsets(examples)[1:-1])

    def save(self, folder: Path) -> None:
        save_file(self.values, folder / REFERENCE_FILE)

    def load(self, folder: Path) -> None:
        self.values = load_file(folder / REFERENCE_FILE)
        self._is_restored = True

    def _anchor_entries(self, examples: Examples, *, from_targets: bool) -> list[Entries]:
        if from_targets:
            return _entries(examples, migrated_anchor_entries(np.concatenate(self.logprobs(examples))))
        count = self.settings.top_logprobs or entries_for(examples)
        return _entries(examples, self._top(examples, REFERENCE_ENTRIES, self._reference_model, count))

    def _top(self, examples: Examples, name: str, other: OtherModel, count: int) -> Arrays:
        readout = top_tokens(count, self._vocabulary)
        return self._cached(examples, f"{name}-{count}", other, lambda runner: runner.read(examples, readout))

    def _draw(self, divergences: Divergences, metric: str, other: OtherModel) -> None:
        draw = partial(divergences.draw, vocabulary=self._vocabulary)
        divergences.samples[metric] = self._cached(divergences.examples, metric, other, draw)

    def _cached(self, examples: Examples, name: str, other: OtherModel, work: Callable[[Runner], Arrays]) -> Arrays:
        """Returns the results of `work`. It runs only if they are not in `values` yet."""
        prefix = f"{fingerprint_of(examples)}/{name}/"
        if not any(key.startswith(prefix) for key in self.values):
            self.values |= {prefix + field: values for field, values in self._run(other, work).items()}
        return {key.removeprefix(prefix): values for key, values in self.values.items() if key.startswith(prefix)}

    def _run(self, other: OtherModel, work: Callable[[Runner], Any]) -> Any:
        settings = self.settings.for_scoring()
        if other is self._teacher or self.settings.reference_model not in (None, self.model):
            return other.run(work, settings, self.ranks)
        if self._is_restored and self.settings.reference_model is None:
            warn_once(
                "The data has changed since the checkpoint, so its reference scores come from the model as it is "
                "given now."
            )
        return run_model(self.model, work, settings, self.ranks, "reference")


def _other_models(config: Any, tokenizer: Any, settings: TrainSettings) -> tuple[OtherModel, OtherModel]:
    loading = part_of(settings, ModelSettings)
    reference_model = OtherModel("reference_model", settings.reference_model, config, tokenizer, loading)
    teacher = OtherModel("teacher", settings.teacher, config, tokenizer, loading)
    return reference_model, teacher


def _divergences_of(eval_sets: Iterable[EvalSet]) -> list[Divergences]:
    return [each.evaluator.divergences for each in eval_sets if each.evaluator and each.evaluator.divergences]


def _entries(examples: Examples, top: Arrays) -> list[Entries]:
    """Splits the output of `top_tokens` for a whole set into the entries of each example."""
    entries = []
    for index, start in enumerate(token_offsets(examples)[:-1].tolist()):
        example = arrays_of(examples, index)
        positions = np.flatnonzero(example.weights)
        span = slice(start, start + len(positions))
        targets = example.tokens[positions]
        entries.append(Entries.of_top(positions, targets, top["own"][span], top["tokens"][span], top["logprobs"][span]))
    return entries
