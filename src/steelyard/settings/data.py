"""Settings for reading rows and encoding them as examples."""

import json
import re
from collections.abc import Callable
from datetime import date
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, Field, JsonValue, model_serializer, model_validator

from steelyard.settings.base import (
    Count,
    Integer,
    LabelNames,
    Names,
    Number,
    PathText,
    Pattern,
    Settings,
    TextEncoding,
    Whole,
)


class ReadSettings(Settings):
    """How rows are read."""

    max_rows: Count | None = None
    """Use only this many rows from the start of each set."""
    skip_bad_rows: bool = False
    """Skip rows that cannot be used and report how many there were, instead of stopping with an error."""
    encoding: TextEncoding | None = None
    """The text encoding of the data files, such as cp1251. By default, it is detected."""
    columns: Names | None = None
    """The column names for a table that has no header line, separated by commas."""
    text_rows: Literal["line", "paragraph", "file"] = "line"
    """What counts as one row in a plain text file."""
    split: str | None = None
    """The split to read from a folder, a hub dataset or a DatasetDict. For a hub dataset or a DatasetDict, the default
    is train for training and validation for evaluation."""
    subset: str | None = None
    """The configuration name of a hub dataset, or the sheet of an Excel workbook."""


class WeightRule(Settings):
    pattern: Pattern
    weight: Number
    group: Annotated[Whole | str | None, Field(union_mode="left_to_right")] = None  # by number or name

    @model_validator(mode="before")
    @classmethod
    def _from_short_forms(cls, value: Any) -> Any:
        if isinstance(value, str):
            if "=" not in value:
                raise ValueError("Input should be PATTERN=WEIGHT")
            pattern, weight_and_group = value.rsplit("=", 1)
            value = [pattern, *weight_and_group.split("@", 1)]
        if isinstance(value, list | tuple) and len(value) in (2, 3):
            return dict(zip(("pattern", "weight", "group"), value, strict=False))
        return value

    @model_validator(mode="after")
    def _has_its_group(self) -> "WeightRule":
        pattern = re.compile(self.pattern)
        if self.group not in (None, *range(pattern.groups + 1), *pattern.groupindex):
            raise ValueError(f"The pattern has no group {self.group!r}. Put parentheses around the text to weight")
        return self

    @model_serializer(mode="wrap")
    def _without_unset_group(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """Leaves out an unset `group`, so that the rule equals the one that a checkpoint of format 1 stored."""
        return {name: value for name, value in dump(self).items() if value is not None}


def _listed_rules(value: Any) -> Any:
    """Turns one rule, or a mapping of patterns to weights, into a list of rules."""
    if isinstance(value, dict) and set(value) - {"group"} != {"pattern", "weight"}:
        return list(value.items())
    return [value] if isinstance(value, str | dict) else value


def _keyword_arguments(value: Any) -> Any:
    """Parses the text of flags. Each is a JSON object, or `NAME=VALUE` with a value in YAML syntax."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return value
    arguments: dict[str, Any] = {}
    for item in items:
        name, equals, text = item.partition("=")
        try:
            if equals and name.isidentifier():
                arguments[name] = yaml.safe_load(text)
            else:
                arguments |= json.loads(item)
        except (ValueError, TypeError, yaml.YAMLError):
            raise ValueError("Input should be NAME=VALUE, or a JSON object") from None
    return arguments


class DataSettings(ReadSettings):
    """How rows become examples."""

    prompt: str | None = None
    """A template for the prompt. Put column names in braces, as in 'Question: {question}'."""
    completion: str | None = None
    """A template for the text that the model is trained to write, as in ' {answer}'."""
    label_column: str | None = None
    """The column that holds each row's class. The model is trained to write the class after the prompt, and an
    evaluation picks the class that is most likely there."""
    label_names: LabelNames = Field(default_factory=dict)
    """Names for the integers in the label column, in order and separated by commas. To name the integers of other
    columns, give a mapping from each column to its list of names."""
    count_from: Annotated[Integer, Field(ge=0, le=1)] | None = None
    """Whether numbered answers and labels start at 0 or at 1. By default they start at 0, and data that seems to start
    at 1 is refused."""
    prompt_weight: Annotated[Number, Field(ge=0)] = 0.0
    """The weight of the prompt's tokens. At 0, the model is not trained on the prompt."""
    weight_rules: Annotated[list[WeightRule], BeforeValidator(_listed_rules)] = Field(default_factory=list)
    """Multiply the weight of the text that a regular expression matches, written as PATTERN=WEIGHT. PATTERN=WEIGHT@1
    applies to the pattern's group 1 only. You can give several rules."""
    reasoning_weight: Annotated[Number, Field(ge=0)] = 1.0
    """Multiply the weight of the reasoning in a chat's replies by this number."""
    reward_column: Annotated[str, Field(min_length=1)] | None = None
    """The column that holds each rollout's reward. The row's weight is multiplied by its advantage, which compares its
    reward with the others in its group."""
    reward_group: Annotated[str, Field(min_length=1)] | None = None
    """The column that groups rollouts for comparing their rewards. By default, rollouts with the same prompt form a
    group."""
    unused_columns: Names | None = None
    """Columns that look like weights or rewards but should not affect training, separated by commas. They are kept as
    metadata."""
    chat: bool | None = None
    """Format the prompt and the completion with the chat template. By default, this is done for Alpaca rows only."""
    chat_template: PathText | None = None
    """A chat template to use instead of the tokenizer's. Give a Jinja file, or the template's text."""
    chat_template_kwargs: Annotated[dict[str, JsonValue], BeforeValidator(_keyword_arguments)] = Field(
        default_factory=dict
    )
    """Variables for the chat template, written as NAME=VALUE, such as enable_thinking=false. You can give several. A
    row can set its own in a column that is also named chat_template_kwargs."""
    chat_branches: bool | None = None
    """Train each reply in a chat on exactly the context that it would have at inference. This is on by default. If it
    is off, each chat is rendered only once."""
    chat_date: date | None = None
    """The date that a chat template prints as today, written as YYYY-MM-DD. By default, the day the run began."""
    allow_turn_markers: bool = False
    """If a message contains one of the chat template's turn markers, tokenise it as the special token. By default, it
    stays ordinary text."""
    max_length: Annotated[Integer, Field(ge=3)] | None = None
    """The maximum number of tokens in an example. For an encoder-decoder, it limits the source and the target
    separately. By default, the model's own limit."""
    max_source_length: Annotated[Count, Field(ge=3)] | None = None
    """The maximum number of tokens in an encoder-decoder's source. A longer source is truncated at its end."""
    max_target_length: Annotated[Count, Field(ge=3)] | None = None
    """The maximum number of tokens in an encoder-decoder's target."""
    long_rows: Literal["auto", "cut_prompt", "cut_end", "split", "drop", "error"] = "auto"
    """What to do with a row that is too long. auto keeps every weighted token: it shortens the prompt if that is
    enough, and otherwise splits the row."""
    cache: bool = True
    """Cache large datasets on disk after tokenising them."""
