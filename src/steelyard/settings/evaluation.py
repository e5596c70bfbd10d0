"""Settings for scoring, generation and metrics."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, WrapValidator

from steelyard.plugins import EVALUATORS, plugin_names
from steelyard.settings.base import (
    Count,
    Integer,
    Names,
    Number,
    OneOf,
    PathText,
    Pattern,
    Settings,
    Whole,
    split_commas,
)
from steelyard.settings.data import DataSettings
from steelyard.settings.fast_paths import FastPathSettings
from steelyard.settings.functions import Imported, is_function_name, name_of, with_absolute_path
from steelyard.settings.model import OtherModel


def _with_one_error(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValueError:
        raise ValueError("Input should be epoch, end, or a number of steps") from None


def _eval_kinds() -> list[str]:
    """Lists the modules of `evals/evaluators`, the usual ones first."""
    return list(dict.fromkeys(["auto", "loss", "choices", "classes", "generate", *plugin_names(EVALUATORS)]))


class ChoiceSettings(Settings):
    """How rows with choices or classes are read."""

    labels: Names | None = None
    """The classes, separated by commas. By default label_names, or the values in the label column."""
    choices_column: str | None = None
    """The column of a row's choices. By default choices, options, endings or mc1_targets."""
    answer_column: str | None = None
    """The column of the correct choice. By default answer, answerKey, label or gold."""
    answer_as: Literal["auto", "index", "letter", "text"] = "auto"
    """How the answer names a choice; see also count_from. auto refuses an ambiguous answer."""
    separator: str = " "
    """What stands between a query and a choice."""
    shots: Whole = 0
    """Few-shot examples to put before each query: the set's first ones, which are then not scored."""
    shots_data: PathText | None = None
    """Take the few-shot examples from this data instead; from its train split, if it has splits."""


class ScoreSettings(ChoiceSettings):
    """How a set is evaluated."""

    eval_kind: Annotated[str, OneOf(_eval_kinds)] = "auto"
    """By default choices if the rows have some, generate if metrics is set, classes if labels are, and else loss."""
    eval_sample: Count | None = None
    """Evaluate a fixed sample of this many rows, drawn by the seed."""
    eval_every: Annotated[Literal["epoch", "end"] | Count, WrapValidator(_with_one_error)] = "epoch"
    """Besides step 0 and the end: every N steps, each epoch, or never (end)."""
    group_by: str | None = None
    """Also give every metric for each value of this column."""
    token_details: bool = False
    """Write each scored token's id, text and log-probability with its row."""


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) or callable(value) else value


def _listed_metrics(value: Any) -> Any:
    items = _listed(split_commas(value))
    if not isinstance(items, list | tuple) or not all(
        callable(item) or item in (*METRICS, *_METRICS_OF_TOKENS) or is_function_name(item) for item in items
    ):
        raise ValueError(f"Input should list some of {', '.join(METRICS)}, loss, kl, or a function (file.py:name)")
    return list(map(with_absolute_path, items))


def only_names(items: list[Any]) -> list[str]:
    """Leaves out the functions that were not given by name, which `config.yaml` cannot hold."""
    return [name_of(item) for item in items if isinstance(item, str | Imported)]


METRICS = ("rouge", "bleu", "chrf", "exact_match", "tool_calls")
_METRICS_OF_TOKENS = ("loss", "kl")
_Metrics = Annotated[list[Any], BeforeValidator(_listed_metrics), PlainSerializer(only_names, when_used="json")]


class GenerateSettings(Settings):
    """How text is generated; what is not set comes from the model's generation config."""

    max_new_tokens: Count | None = None
    """Most tokens to generate for a row. By default the config's, or 256."""
    min_new_tokens: Whole | None = None
    """Allow no EOS before this many tokens."""
    num_beams: Annotated[Integer, Field(ge=1, le=1024)] | None = None
    """Beams to search with; 1 is greedy."""
    length_penalty: Annotated[Number, Field(ge=-20, le=20)] | None = None
    """A finished beam's log-probability is divided by its length to this power."""
    early_stopping: bool | Literal["never"] | None = None
    """Stop a row once num_beams beams have ended (true), or once no better one is likely (false) or possible."""
    no_repeat_ngram_size: Whole | None = None
    """Generate no n-gram of this size twice; 0 allows all."""
    repetition_penalty: Annotated[Number, Field(gt=0)] | None = None
    """Above 1, makes tokens less likely that have appeared."""
    do_sample: bool | None = None
    """Sample each token instead of taking the most likely."""
    temperature: Annotated[Number, Field(ge=0)] | None = None
    """Divides the logits when sampling. 0 means greedy decoding, whatever do_sample is."""
    top_k: Whole | None = None
    """Sample among this many tokens; 0 for all. By default 50, as in transformers."""
    top_p: Annotated[Number, Field(gt=0, le=1)] | None = None
    """Sample among the most likely tokens that have this much probability."""
    stop_strings: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] | None = None
    """Repeatable: an output ends before the first of these. In a chat, they do not apply to the reasoning."""


class MetricSettings(Settings):
    """How generated text is scored."""

    metrics: _Metrics = Field(default_factory=list)
    """Of rouge, bleu, chrf, exact_match, tool_calls, loss, kl; a function (predictions, references); file.py:name."""
    reference_column: str | None = None
    """The column of a row's reference, or of a list of them. By default, its completion is the reference."""
    answer_pattern: Pattern | None = None
    """For exact_match: compare the last match of this regular expression, or its first group."""
    time_budget: Annotated[Number, Field(gt=0)] | None = None
    """Stop generating for a set after this many seconds, with a result that is marked as partial."""

    @property
    def text_metrics(self) -> list[Any]:
        """The metrics that judge generated text."""
        return [metric for metric in self.metrics if metric not in _METRICS_OF_TOKENS]


def _function_or_name(value: Any) -> Any:
    if not (value is None or callable(value) or is_function_name(value)):
        raise ValueError("Input should be a function (row, text), also as file.py:name. A column is reward_column")
    return with_absolute_path(value)


def _listed_patterns(value: Any) -> Any:
    """Takes one pattern or several, also compiled ones, whose flags are then written into them."""
    items = [value] if isinstance(value, str | re.Pattern) else value
    if not isinstance(items, list | tuple):
        return items
    return [_with_flags(item) if isinstance(item, re.Pattern) else item for item in items]


def _with_flags(pattern: re.Pattern[str]) -> str:
    flags = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
    letters = "".join(letter for letter, flag in flags.items() if pattern.flags & flag)
    return f"(?{letters}){pattern.pattern}" if letters else pattern.pattern


_Grader = Annotated[
    Any,
    BeforeValidator(_function_or_name),
    PlainSerializer(name_of, when_used="json-unless-none"),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "null"}]}),
]


class SampleSettings(Settings):
    """How answers are sampled and graded."""

    samples: Annotated[Count, Field(le=1024)] | None = None
    """Answers to sample for each prompt. By default 8, but an evaluation grades one, generated as it usually is."""
    reward: _Grader = None
    """A function (row, text), also as file.py:name, that grades an answer with a number or with True or False."""
    avoid: Annotated[list[Pattern], BeforeValidator(_listed_patterns)] = Field(default_factory=list)
    """Repeatable: a regular expression for text that an answer should not have."""
    avoid_repeats: bool = False
    """An answer should not fall into a loop."""

    @property
    def has_grader(self) -> bool:
        return self.reward is not None or bool(self.avoid) or self.avoid_repeats

    @property
    def is_sampled(self) -> bool:
        return self.samples is not None or self.has_grader


class EvalSetSettings(SampleSettings, MetricSettings, GenerateSettings, ScoreSettings, DataSettings):
    """The settings that one evaluation set may override."""


class ComputeSettings(FastPathSettings):
    """How a model is run."""

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """bf16 and fp16 are mixed precision, with fp32 master weights. auto trains in the fastest on the device."""
    micro_batch_tokens: Count | None = None
    """Most tokens in a micro-batch; it changes time and memory only. By default, chosen for the device."""
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 0
    """Decides the order of the data, samples, held-out rows, dropout, and an adapter's first weights."""
    progress: bool = True
    """Show the data's summary and progress bars."""


class EvaluateSettings(ComputeSettings, EvalSetSettings):
    """All that `evaluate` takes."""

    out: PathText | None = None
    """A folder for each set's rows with their results."""
    reference_model: OtherModel = None
    """A hub name or a folder, or in Python a model. Each set that has a loss then gives its KL divergence from it."""


class GenerateCall(ComputeSettings, GenerateSettings, DataSettings):
    """All that `generate` takes."""


class SampleCall(ComputeSettings, SampleSettings, GenerateSettings, DataSettings):
    """All that `sample` takes."""

    out: PathText | None = None
    """A new file for the rows."""


class ScoreCall(ComputeSettings, DataSettings):
    """All that `score` takes."""

    top_logprobs: Whole = 0
    """Also give this many of the likeliest tokens at each position, which distill needs. 16 is usually enough."""
    out: PathText | None = None
    """A new file for the rows: Parquet if its name ends in .parquet, and otherwise JSON Lines."""
