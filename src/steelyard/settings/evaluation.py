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
    """The classes to choose from, separated by commas. By default, label_names or the values in the label column."""
    choices_column: str | None = None
    """The column that holds a row's choices. By default, choices, options, endings or mc1_targets."""
    answer_column: str | None = None
    """The column that says which choice is correct. By default, answer, answerKey, label or gold."""
    answer_as: Literal["auto", "index", "letter", "text"] = "auto"
    """How the answer column identifies the correct choice. auto detects this, and refuses an answer that is ambiguous.
    For indices, see also count_from."""
    separator: str = " "
    """The text to put between a query and a choice. The default is one space."""
    shots: Whole = 0
    """The number of few-shot examples to put before each query. They are the first rows of the set, and those rows are
    not scored."""
    shots_data: PathText | None = None
    """Take the few-shot examples from this data instead of from the set. If it has splits, its train split is used."""


class ScoreSettings(ChoiceSettings):
    """How a set is evaluated."""

    eval_kind: Annotated[str, OneOf(_eval_kinds)] = "auto"
    """The kind of evaluation. auto uses choices if the rows have choices, generate if metrics is set, classes if there
    are labels, and loss otherwise."""
    eval_sample: Count | None = None
    """Evaluate only a random sample of this many rows. The seed picks it, so it is the same each time."""
    eval_every: Annotated[Literal["epoch", "end"] | Count, WrapValidator(_with_one_error)] = "epoch"
    """How often to evaluate during training: a number of steps, epoch, or end. Every set is also evaluated at step 0
    and after the last step, so end adds no other evaluations."""
    group_by: str | None = None
    """Also report every metric separately for each value of this column."""
    token_details: bool = False
    """Add the id, text and log-probability of each scored token to the results of its row."""


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) or callable(value) else value


def _is_metric(value: Any) -> bool:
    return callable(value) or value in (*METRICS, *_METRICS_OF_TOKENS) or is_function_name(value)


def _listed_metrics(value: Any) -> Any:
    items = _listed(split_commas(value))
    if not isinstance(items, list | tuple) or not all(map(_is_metric, items)):
        raise ValueError(f"Input should list some of {', '.join(METRICS)}, loss, kl, or a function (file.py:name)")
    return list(map(with_absolute_path, items))


def only_names(items: list[Any]) -> list[str]:
    """Lists the items that were given by name. `config.yaml` cannot store a function that was passed as an object."""
    return [name_of(item) for item in items if isinstance(item, str | Imported)]


METRICS = ("rouge", "bleu", "chrf", "exact_match", "tool_calls")
_METRICS_OF_TOKENS = ("loss", "kl")
_Metrics = Annotated[list[Any], BeforeValidator(_listed_metrics), PlainSerializer(only_names, when_used="json")]


class GenerateSettings(Settings):
    """How text is generated; what is not set comes from the model's generation config."""

    max_new_tokens: Count | None = None
    """The maximum number of tokens to generate for a prompt. By default, the generation config's limit, or else 256."""
    min_new_tokens: Whole | None = None
    """Generate at least this many tokens before allowing the end-of-sequence token."""
    num_beams: Annotated[Integer, Field(ge=1, le=1024)] | None = None
    """The number of beams in beam search. 1 means no beam search."""
    length_penalty: Annotated[Number, Field(ge=-20, le=20)] | None = None
    """In beam search, a finished beam's log-probability is divided by its length raised to this power. Higher values
    favour longer outputs."""
    early_stopping: bool | Literal["never"] | None = None
    """When beam search stops. true stops as soon as num_beams beams have finished. false stops when a better beam is
    unlikely, and never stops only when a better beam is impossible."""
    no_repeat_ngram_size: Whole | None = None
    """Never repeat an n-gram of this many tokens. 0 allows any repetition."""
    repetition_penalty: Annotated[Number, Field(gt=0)] | None = None
    """A value above 1 makes tokens less likely once they have appeared."""
    do_sample: bool | None = None
    """Sample each token at random, instead of taking the most likely one."""
    temperature: Annotated[Number, Field(ge=0)] | None = None
    """The sampling temperature, which divides the logits. 0 means greedy decoding, even if do_sample is on."""
    top_k: Whole | None = None
    """Sample only from this many of the most likely tokens. 0 means no limit. By default 50, as in transformers."""
    top_p: Annotated[Number, Field(gt=0, le=1)] | None = None
    """Sample only from the most likely tokens whose probabilities add up to this value (nucleus sampling)."""
    stop_strings: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] | None = None
    """Stop generating at this text, and leave it out of the output. You can give several. In a chat, they are ignored
    inside the reasoning."""


class MetricSettings(Settings):
    """How generated text is scored."""

    metrics: _Metrics = Field(default_factory=list)
    """The metrics to compute, separated by commas: rouge, bleu, chrf, exact_match, tool_calls, loss or kl. You can also
    give your own function (predictions, references), or its name as file.py:name."""
    reference_column: str | None = None
    """The column that holds the reference text, or a list of reference texts, to compare the output with. By default,
    the row's completion is the reference text."""
    answer_pattern: Pattern | None = None
    """A regular expression that extracts the answer for exact_match. Its last match is compared, or the first group of
    that match if the pattern has groups."""
    time_budget: Annotated[Number, Field(gt=0)] | None = None
    """Stop generating for a set after this many seconds. The result is then marked as partial."""

    @property
    def text_metrics(self) -> list[Any]:
        """The metrics that judge generated text."""
        return [metric for metric in self.metrics if metric not in _METRICS_OF_TOKENS]


def _function_or_name(value: Any) -> Any:
    if not (value is None or callable(value) or is_function_name(value)):
        raise ValueError("Input should be a function (row, text), also as file.py:name. A column is reward_column")
    return with_absolute_path(value)


def _listed_patterns(value: Any) -> Any:
    """Accepts one pattern or several. A compiled pattern is turned into text that includes its flags."""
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
    """The number of answers to sample for each prompt. The default is 8 for sampling and training. An evaluation by
    default grades one answer, generated with its usual settings."""
    reward: _Grader = None
    """A function (row, text) that grades an answer, or its name as file.py:name. It returns a number, True or False."""
    avoid: Annotated[list[Pattern], BeforeValidator(_listed_patterns)] = Field(default_factory=list)
    """A regular expression for text that answers should not contain. You can give several."""
    avoid_repeats: bool = False
    """Count an answer as bad if it gets stuck repeating itself."""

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
    """The floating-point precision. bf16 and fp16 train in mixed precision, with fp32 master weights. auto trains in
    the fastest precision that the device supports."""
    micro_batch_tokens: Count | None = None
    """The maximum number of tokens in one forward pass. It affects only speed and memory use. By default, it is chosen
    to suit the device."""
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 0
    """The random seed for the data order, sampling, the holdout, dropout and an adapter's initial weights."""
    progress: bool = True
    """Show a summary of the data, and progress bars."""


class EvaluateSettings(ComputeSettings, EvalSetSettings):
    """The settings of `evaluate`."""

    out: PathText | None = None
    """A folder in which to write each set's rows together with their results."""
    reference_model: OtherModel = None
    """A model to compare with: a hub name, a folder, or in Python a model object. Each set that has a loss then also
    reports the KL divergence from this model."""


class GenerateCall(ComputeSettings, GenerateSettings, DataSettings):
    """The settings of `generate`."""


class SampleCall(ComputeSettings, SampleSettings, GenerateSettings, DataSettings):
    """The settings of `sample`."""

    out: PathText | None = None
    """The file to write the sampled rows to. It must not exist yet."""


class ScoreCall(ComputeSettings, DataSettings):
    """The settings of `score`."""

    top_logprobs: Whole = 0
    """Also store this many of the most likely tokens at each position. The objective distill needs them, and 16 is
    usually enough."""
    out: PathText | None = None
    """The file to write the scored rows to. It must not exist yet. It is Parquet if its name ends in .parquet, and JSON
    Lines otherwise."""
