"""The prompts of a run that trains on its own samples."""

import math
from typing import Any, NoReturn

import numpy as np

from steelyard.data.chat.output.parsing import Reply
from steelyard.data.prompts import DEFAULT_NEW_TOKENS
from steelyard.data.readers.digest import digest_of
from steelyard.data.readers.mixture import named_sets, set_spec
from steelyard.data.reading import EDITED
from steelyard.data.rows.fields import BadRow, Row
from steelyard.data.store.table import columns_of, lengths_of, place_of
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.errors import SteelyardError, counted
from steelyard.evals.sampling.grading import Grade
from steelyard.evals.sampling.rows import DEFAULT_SAMPLES, SampleRows, for_sampling
from steelyard.evals.sampling.sampler import Sampler
from steelyard.evals.sets import read_eval_data
from steelyard.logging import warn, without_warnings
from steelyard.losses.selection import objective_class, trains_questions
from steelyard.settings.data import ReadSettings
from steelyard.settings.evaluation import EvalSetSettings, SampleSettings
from steelyard.settings.training import TrainSettings
from steelyard.training.data.encoding import EncodedSet, encode_sets

_TRAINED_COLUMNS = (
    "prompt",
    "completion",
    "spans",
    "negative",
    "weight",
    "reward",
    "hit_cap",
    EDITED,
    "tools",
    "chat_template_kwargs",
)
# These settings do not apply to sampled rows, which have their prompt written out and do not come from a file.
_NOT_FOR_SAMPLES = (
    "prompt",
    "completion",
    "label_column",
    "label_names",
    "chat",
    "holdout",
    "eval_train",
    "unused_columns",
)
_STAND_IN_PROMPTS = 64


def samples_its_data(data: Any, settings: TrainSettings) -> bool:
    """Tells whether the data is a set of prompts, for which the run samples its own answers."""
    if any(type(given) is dict and _has_sampling_settings(given) for given in named_sets(data).values()):
        return True
    return settings.is_sampled or settings.rounds is not None


def _has_sampling_settings(given: dict[str, Any]) -> bool:
    return any(given.get(name) for name in SampleSettings.model_fields)


class TrainingPrompts:
    """Reads and checks the prompts, and encodes the rows that are sampled for them.

    Attributes:
        settings: The run's settings, overridden by those of its only training set.
        evals: The evaluation sets that `holdout` and `eval_train` ask for, in the form that `train` takes.
        digest: A digest of the whole rows, because the grader may read any of their columns.
    """

    def __init__(self, data: Any, tokenizer: Any, config: Any, settings: TrainSettings) -> None:
        sets = named_sets(data)
        _check_settings(settings, len(sets))
        self.name, given = next(iter(sets.items()))
        spec = set_spec(self.name, given, settings, EvalSetSettings)
        self.samples = spec.settings.samples or DEFAULT_SAMPLES
        self.settings = settings.model_copy(update=dict(spec.settings))
        self._tokenizer = tokenizer
        self._config = config

        sampling = for_sampling(spec.settings).model_copy(update={"time_budget": None, "metrics": []})
        eval_data = read_eval_data(self.name, spec.data, sampling, tokenizer, config, settings.seed)
        rows = eval_data.rows()
        if not rows:
            raise SteelyardError(f"There are no rows in {eval_data.reader.name}.")
        self.num_rows = len(rows)
        self.digest = digest_of(eval_data.reader, rows)
        self.sampler = Sampler(eval_data, rows)
        overrides = {**given} if type(given) is dict else {}
        self.evals: dict[str, Any] = {}
        if settings.holdout:
            rows, held = self._split(rows)
            self.evals["holdout"] = overrides | {"data": eval_data.reader.holding(held)}
            with without_warnings():
                self.sampler = Sampler(eval_data, rows)
        if settings.eval_train:
            self.evals["train"] = overrides | {"data": eval_data.reader.holding(rows)}
        self.rows = SampleRows(self.sampler)

    @property
    def num_answers(self) -> int:
        """The number of answers that are sampled in each round."""
        return len(self.sampler.prompts.examples) * self.samples

    def check_for_training(self) -> None:
        """Checks what only training needs. A finished run's prompts are also read again, to find its holdout."""
        settings = self.settings
        if not settings.has_grader:
            raise SteelyardError("Training on samples needs a way to grade them. Set reward, avoid or avoid_repeats.")
        if not any(self.sampler.prompts.references):
            return
        if settings.samples is None and settings.rounds is None:
            raise SteelyardError(
                "The training rows have answers, but with reward or avoid a run trains on its own samples instead. "
                "If that is meant, set samples. To train on the answers, give these settings to an evaluation set."
            )
        if settings.reward is None:
            warn("The training rows' own answers are not trained on, since the run samples its answers.")

    def describe(self) -> str:
        prompts = counted(len(self.sampler.prompts.examples), "prompt")
        rounds = counted(self.settings.rounds or 1, "round")
        return f"{rounds} of {counted(self.samples, 'sample')} for each of {prompts}"

    def encode(self, rows: list[dict[str, Any]], ranks: Ranks = ALONE, **changes: Any) -> EncodedSet:
        """Encodes graded samples for training. `changes` override the settings."""
        columns = set(_TRAINED_COLUMNS)
        if objective_class(self.settings).unit == "answer":  # such an objective judges whole answers
            columns.remove("spans")
        trained = [{name: value for name, value in row.items() if name in columns} for row in rows]
        defaults = TrainSettings()
        unset = {name: getattr(defaults, name) for name in (*_NOT_FOR_SAMPLES, *ReadSettings.model_fields)}
        settings = self.settings.model_copy(update=unset | {"cache": False} | changes)
        return encode_sets({self.name: {"data": trained}}, self._tokenizer, self._config, settings, ranks)[self.name]

    def stand_ins(self) -> EncodedSet:
        """Encodes the longest prompts with placeholder answers of the greatest length.

        They stand in for the samples in all that must be known before the first round, such as the memory estimate.
        """
        lengths = lengths_of(self.sampler.prompts.examples)
        words = self.settings.max_new_tokens or DEFAULT_NEW_TOKENS
        rows = []
        for index in np.argsort(-lengths, kind="stable")[:_STAND_IN_PROMPTS].tolist():
            for word, is_good in ((" a", True), (" b", False)):
                grade = Grade(float(is_good), [], has_loop=False, spans=[], is_empty=False)
                rows.append(self.rows.row(index, Reply(word * words), False, grade, is_good=is_good))
        with without_warnings():
            return self.encode(rows, long_rows="auto")

    def _split(self, rows: list[Row | BadRow]) -> tuple[list[Row | BadRow], list[Row | BadRow]]:
        """Returns the rows to train on and those to hold out. Rows with the same prompt stay together."""
        examples = self.sampler.prompts.examples
        prompt_ids = columns_of(examples)["prompt_id"]
        distinct = np.random.RandomState(self.settings.seed).permutation(np.unique(prompt_ids))
        count = max(round(self.settings.holdout * len(distinct)), 1)
        if count >= len(distinct):
            raise SteelyardError("holdout leaves no prompt to train on. Lower it, or add prompts.")
        held_indices = np.flatnonzero(np.isin(prompt_ids, distinct[:count]))
        held = {place_of(examples, index) for index in held_indices.tolist()}
        return [row for row in rows if row.place not in held], [row for row in rows if row.place in held]


def _check_settings(settings: TrainSettings, num_sets: int) -> None:
    def refuse(obstacle: str, remedy: str) -> NoReturn:
        raise SteelyardError(f"Training on samples does not work with {obstacle}. {remedy}")

    if num_sets > 1:
        refuse("several training sets", "Make them one, as a list of files or of rows.")
    if settings.stream:
        refuse("stream", "Leave that out, and set max_rows.")
    if trains_questions(settings):
        refuse("the objective choices", "Leave that out.")
    if objective_class(settings).uses_teacher:
        refuse("the objective distill", "Call sample, and distil on its good rows.")
    if settings.max_steps and settings.rounds:
        steps_per_round = math.ceil(settings.max_steps / settings.rounds)
        if steps_per_round * (settings.rounds - 1) >= settings.max_steps:
            raise SteelyardError(
                f"max_steps is shared by all rounds, and {settings.max_steps} leaves the last of the {settings.rounds} "
                f"rounds no step. Set it to {steps_per_round * settings.rounds}, or another multiple of rounds."
            )
