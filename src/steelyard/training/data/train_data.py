"""Encodes and checks a run's data, which needs none of the model's weights."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any

import numpy as np

from steelyard.data.readers.mixture import named_sets
from steelyard.data.rows.fields import Row
from steelyard.data.store.table import Examples, columns_of, stats_of
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.errors import SteelyardError
from steelyard.evals.sets import EvalSet, eval_set_from_training, prepare_eval_sets, warn_of_unused_generation
from steelyard.example import shared_length
from steelyard.logging import warn
from steelyard.losses.selection import (
    check_keep_tokens,
    needs_reference_model,
    objective_class,
    trains_questions,
    warn_of_unused_settings,
)
from steelyard.report.summary import Summary, summarise
from steelyard.settings.base import named
from steelyard.settings.training import TrainSettings
from steelyard.training.data.encoding import EncodedSet, about, encode_sets, with_weight
from steelyard.training.data.prompts import TrainingPrompts, samples_its_data
from steelyard.training.data.reference import sets_with_kl
from steelyard.training.data.reuse import ReusedData
from steelyard.training.data.rounds import Rounds
from steelyard.training.data.step_provider import SampledSteps, StepProvider
from steelyard.training.data.stream import StreamedSteps

_PREFIX_STEPS = 8  # about this many steps are searched for a shared prefix


class TrainData:
    """A run's training and evaluation sets.

    Attributes:
        encoded: Each training set, or under `stream` its first buffer.
        rounds: Samples the rows to train on, if the data is a set of prompts. Otherwise it is None.
        step_provider: What the run trains on: `steps`, the streams or the rounds.
        labels: The classes. A class that an evaluation set happens to lack must still be a candidate there.
        holdout_shares: If there are several holdouts, the share of training that each one's set has.
    """

    def __init__(
        self,
        data: Any,
        evals: Any,
        tokenizer: Any,
        config: Any,
        settings: TrainSettings,
        encoded: dict[str, EncodedSet] | None = None,
        ranks: Ranks = ALONE,
        reused: ReusedData | None = None,
        *,
        evaluates_later: bool = False,
    ) -> None:
        """`encoded` is the result of `encode_sets`, if the caller already has it. Nothing is then sampled or streamed.

        A sweep passes `reused`. A Trainer passes `evaluates_later`, since it has evaluation sets of its own.
        """
        check_keep_tokens(settings)
        given = named_sets(data)
        stream = None
        is_mixture = len(given) > 1
        self.rounds: Rounds | None = None
        if samples_its_data(data, settings) and not encoded:
            prompts = TrainingPrompts(data, tokenizer, config, settings)
            prompts.check_for_training()
            self.rounds = Rounds(prompts, ranks)
            encoded = {prompts.name: prompts.stand_ins()}
            evals = _with_sets(evals, prompts.evals)
            settings = settings.model_copy(update={"eval_train": False})
        elif settings.stream and not encoded:
            stream = StreamedSteps(data, tokenizer, config, settings, ranks)
            encoded = stream.first_buffers
        elif settings.shuffle_buffer != TrainSettings.model_fields["shuffle_buffer"].default and not settings.stream:
            warn("shuffle_buffer has no effect without stream.")
        encode = partial(encode_sets, data, tokenizer, config, settings, ranks)
        if reused:
            encode = partial(reused.get, "training", settings, encode, needs_seed=bool(settings.holdout))
        self.encoded: dict[str, EncodedSet] = encoded or encode()
        self.labels = self._labels_of(settings, is_streamed=stream is not None, is_mixture=is_mixture)
        settings = settings.model_copy(update={"labels": self.labels})

        sets = {}
        for name, each in self.encoded.items():
            with about(name, len(given)):
                sets[name] = with_weight(each.examples, name if is_mixture else "the data")

        prepare = partial(prepare_eval_sets, evals, tokenizer, config, settings, best_metric=settings.best_metric)
        if reused and not self.rounds:
            prepare = partial(reused.get, "evaluation", settings, prepare, needs_seed=True)
        self.eval_sets: list[EvalSet] = list(prepare())
        self._evals_of_trained_rows: set[str] = set()
        self._add_evals_from_training(sets, given, tokenizer, config, settings)
        if not self.rounds:
            warn_of_unused_generation(self.eval_sets, settings)

        self.has_negatives = any(columns_of(examples)["negative"].any() for examples in sets.values())
        self._steps = SampledSteps(sets, settings)
        self.step_provider: StepProvider = self.rounds or stream or self.steps
        self.total_steps = settings.max_steps or math.ceil(settings.epochs * self.steps_per_epoch)
        if self.rounds:
            self.total_steps = settings.max_steps or self.rounds.count * self.rounds.steps_per_round
        self.holdout_shares = self._shares_of([name for name, each in self.encoded.items() if each.holdout], settings)
        self._warn_of_likely_mistakes(settings, evaluates_later=evaluates_later)

    @property
    def steps(self) -> SampledSteps:
        """Draws each step from the examples that have weight. Before the first round, these are placeholders."""
        if self.rounds and self.rounds.steps:
            return self.rounds.steps
        return self._steps

    @property
    def sets(self) -> dict[str, Examples]:
        """The examples that are trained on."""
        return self.steps.sets

    @property
    def row_counts(self) -> dict[str, int]:
        return {name: stats_of(each.examples).rows for name, each in self.encoded.items()}

    @property
    def steps_per_epoch(self) -> int:
        return self.steps.sampler.steps_per_epoch

    @property
    def shared_prefix(self) -> float:
        """How many leading tokens an example typically shares with another: the highest median over a few steps."""
        stride = self.steps_per_epoch // _PREFIX_STEPS + 1
        medians = []
        for step in range(1, self.steps_per_epoch + 1, stride):
            sequences = sorted((example.tokens for example in self.steps.step(step).examples), key=np.ndarray.tolist)
            lengths = [shared_length(first, second) for first, second in pairwise(sequences)]
            medians.append(float(np.median(lengths or [0])))
        return max(medians)

    @property
    def stop_tokens(self) -> list[int]:
        tokens = chain.from_iterable(stats_of(examples).stop_tokens for examples in self._steps.sets.values())
        return list(dict.fromkeys(tokens))

    @property
    def chat_systems(self) -> list[str]:
        """Some system messages of the training chats. There is none without chats, and one if all have the same."""
        texts = chain.from_iterable(stats_of(examples).chat_systems for examples in self.sets.values())
        return list(dict.fromkeys(texts))

    @property
    def has_only_chats(self) -> bool:
        return all(stats.chat_systems and not stats.has_rows_of_text for stats in map(stats_of, self.sets.values()))

    @cached_property
    def summaries(self) -> dict[str, Summary]:
        evaluated = {
            eval_set.name: eval_set.evaluator.examples
            for eval_set in self.eval_sets
            if eval_set.evaluator and eval_set.name not in self._evals_of_trained_rows
        }
        summaries = {}
        for name, examples in self.sets.items():
            starts = self.steps.unit_starts(examples)
            summaries[name] = summarise(self.encoded[name].examples, examples, evaluated, self.steps.sampler, starts)
        if self.rounds:
            prompts = self.rounds.prompts
            return {prompts.name: replace(summaries[prompts.name], rows=prompts.num_rows, sampling=prompts.describe())}
        return summaries

    def _labels_of(self, settings: TrainSettings, *, is_streamed: bool, is_mixture: bool) -> list[str] | None:
        """Returns the setting `labels`, or else the classes that the training sets have."""
        classes: list[str] = []
        for each in self.encoded.values():
            stats = stats_of(each.examples)
            # A stream's first rows may not show every class, so only the names that the data declares count.
            classes += stats.label_names if is_streamed else stats.classes
        # The classes of questions are part of their encoding, so each set of a mixture keeps its own.
        has_own_classes = trains_questions(settings) and is_mixture
        if settings.labels or not classes or has_own_classes:
            return settings.labels
        return list(dict.fromkeys(classes))

    def _add_evals_from_training(
        self, sets: dict[str, Examples], given: Mapping[str, Any], tokenizer: Any, config: Any, settings: TrainSettings
    ) -> None:
        """Adds the evaluation sets that `holdout` and `eval_train` make of the training data."""

        def add(kind: str, origin: str, examples: Examples, rows: list[Row] | None) -> str:
            name = f"{origin}-{kind}" if len(given) > 1 else kind
            if any(eval_set.name == name for eval_set in self.eval_sets):
                raise _name_clash(name)
            eval_set = eval_set_from_training(name, examples, rows, given[origin], tokenizer, config, settings)
            self.eval_sets.append(eval_set)
            return name

        for origin, each in self.encoded.items():
            if each.holdout:
                add("holdout", origin, each.holdout.examples, each.holdout.rows)
        if settings.eval_train:
            for origin, examples in sets.items():
                name = add("train", origin, examples, self.encoded[origin].rows)
                self._evals_of_trained_rows.add(name)

    def _shares_of(self, held_out_sets: list[str], settings: TrainSettings) -> dict[str, float]:
        if len(held_out_sets) < 2:
            return {}
        if any(eval_set.name == "holdout" for eval_set in self.eval_sets):
            warn("An evaluation set is named holdout, so the holdouts get no combined metric. Rename it.")
            return {}
        sizes = settings.shares or {name: int(self.steps.unit_starts(each).sum()) for name, each in self.sets.items()}
        total = sum(sizes[name] for name in held_out_sets)
        return {f"{name}-holdout": sizes[name] / total for name in held_out_sets}

    def _warn_of_likely_mistakes(self, settings: TrainSettings, *, evaluates_later: bool) -> None:
        tables = [columns_of(examples) for examples in self.sets.values()]
        unit = objective_class(settings).unit
        warn_of_unused_settings(settings, evaluates_kl=evaluates_later or bool(sets_with_kl(self.eval_sets, settings)))
        if needs_reference_model(settings) and settings.lora_dropout:
            warn("lora_dropout has no effect: dropout is off in a run that compares the model with a reference model.")
        groups = chain.from_iterable(self.steps.groups.values())
        is_evaluated = settings.holdout or settings.eval_train
        if unit == "answer" and is_evaluated and any(len({name for name, _ in group}) > 1 for group in groups):
            warn(
                "Each training set is evaluated by itself, so pairs from two sets count in no reward_acc. "
                "Make them one set, as a list of files or of rows."
            )
        if unit != "question" and not any(table["stops"].any() for table in tables):
            remedy = "Give the end of some rows a weight."
            if any(stats_of(examples).tokenized_without_eos for examples in self.sets.values()):
                remedy = (
                    "The tokenised rows hold none. Append the EOS to each text before it is tokenised and padded, "
                    "or pass the text itself."
                )
            warn(f"No EOS is trained, so the model will not learn to stop. {remedy}")
        if not any(table["positive"].any() for table in tables):
            warn("No token has a positive weight. Negatives alone will ruin a model: add rows of what it should write.")
        weights_cancel = settings.batch_size == 1 and settings.divide_by == "weight" and unit == "token"
        if weights_cancel and any(np.any(table["top_weight"] != 1) for table in tables):
            warn(
                "With batch_size 1 a row's own weight cancels out, since weights are relative within a step. "
                "Raise batch_size, or set divide_by to tokens."
            )
        if not self.has_negatives and (settings.negatives in ("rows", "contrast") or settings.negative_strength != 1):
            warn("No token has a negative weight, so negatives and negative_strength have no effect.")


def _with_sets(evals: Any, derived: dict[str, Any]) -> Any:
    if not derived:
        return evals
    given = named(evals or {})
    for name in derived:
        if name in given:
            raise _name_clash(name)
    return {**given, **derived}


def _name_clash(name: str) -> SteelyardError:
    return SteelyardError(f"Two evaluation sets would be named {name}. Rename yours.")
