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
    """Take only the first rows of each set."""
    skip_bad_rows: bool = False
    """Leave out and count the rows that cannot be used, instead of stopping."""
    encoding: TextEncoding | None = None
    """The files' text encoding, such as cp1251. By default it is detected."""
    columns: Names | None = None
    """The names of a table's columns, separated by commas, where it has no header."""
    text_rows: Literal["line", "paragraph", "file"] = "line"
    """What makes one row of a plain text file."""
    split: str | None = None
    """The split of a folder, a hub dataset or a DatasetDict. The last two have train or validation as the default."""
    subset: str | None = None
    """The configuration of a hub dataset, or the sheet of a workbook."""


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
        """A checkpoint of format 1 has its rules without one."""
        return {name: value for name, value in dump(self).items() if value is not None}


def _listed_rules(value: Any) -> Any:
    """Turns one rule, or a mapping of patterns to weights, into a list of rules."""
    if isinstance(value, dict) and set(value) - {"group"} != {"pattern", "weight"}:
        return list(value.items())
    return [value] if isinstance(value, str | dict) else value


def _keyword_arguments(value: Any) -> Any:
    """Parses flags: a JSON object, or `NAME=VALUE`s whose values are read as YAML."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        return value
    arguments: dict[str, Any] = {}
    for item in items:
        name, equals, text = item.partition("=")
        try:
            arguments |= {name: yaml.safe_load(text)} if equals and name.isidentifier() else json.loads(item)
        except (ValueError, TypeError, yaml.YAMLError):
            raise ValueError("Input should be NAME=VALUE, or a JSON object") from None
    return arguments


class DataSettings(ReadSettings):
    """How rows become examples."""

    prompt: str | None = None
    """A template for the prompt, with columns in braces: 'Question: {question}'."""
    completion: str | None = None
    """A template for the text that is trained: ' {answer}'."""
    label_column: str | None = None
    """The column of a row's class. Training writes it after the prompt; evaluation scores each class there."""
    label_names: LabelNames = Field(default_factory=dict)
    """Names for the integers of the label column, separated by commas; or a list for each column."""
    count_from: Annotated[Integer, Field(ge=0, le=1)] | None = None
    """Whether numbered answers and labels count from 0 or 1. By default 0, with a check that they seem to."""
    prompt_weight: Annotated[Number, Field(ge=0)] = 0.0
    """Weight of the prompt's tokens."""
    weight_rules: Annotated[list[WeightRule], BeforeValidator(_listed_rules)] = Field(default_factory=list)
    """PATTERN=WEIGHT, repeatable: multiplies the weight of a regular expression's matches. WEIGHT@1 is for group 1."""
    reasoning_weight: Annotated[Number, Field(ge=0)] = 1.0
    """Multiplies the weight of a chat's reasoning."""
    reward_column: Annotated[str, Field(min_length=1)] | None = None
    """The column of a rollout's reward. Its advantage within its group multiplies the row's weight."""
    reward_group: Annotated[str, Field(min_length=1)] | None = None
    """The column that says which rollouts' rewards are compared. By default, those with the same prompt."""
    unused_columns: Names | None = None
    """Columns that look like weights or rewards but are not meant to count, separated by commas. They stay meta."""
    chat: bool | None = None
    """Put prompt and completion through the chat template. By default, only Alpaca rows are."""
    chat_template: PathText | None = None
    """A Jinja file, or its text, to use instead of the tokenizer's chat template."""
    chat_template_kwargs: Annotated[dict[str, JsonValue], BeforeValidator(_keyword_arguments)] = Field(
        default_factory=dict
    )
    """NAME=VALUE, repeatable: variables of the chat template, such as enable_thinking. Also a column."""
    chat_branches: bool | None = None
    """Train each turn after the context that it has at inference. On by default; off renders each chat once."""
    chat_date: date | None = None
    """The day, as YYYY-MM-DD, that a chat template takes for today. By default, the day on which the run began."""
    allow_turn_markers: bool = False
    """Let the chat template's markers inside a message become special tokens, instead of staying text."""
    max_length: Annotated[Integer, Field(ge=3)] | None = None
    """Most tokens in an example; for an encoder-decoder, in its source and in its target. By default, the model's."""
    max_source_length: Annotated[Count, Field(ge=3)] | None = None
    """Most tokens in an encoder-decoder's source. A longer one loses its end."""
    max_target_length: Annotated[Count, Field(ge=3)] | None = None
    """Most tokens in an encoder-decoder's target."""
    long_rows: Literal["auto", "cut_prompt", "cut_end", "split", "drop", "error"] = "auto"
    """What happens to a longer row. auto keeps every weighted token: it cuts the prompt, or else splits."""
    cache: bool = True
    """Keep large data on disk once it is tokenised."""
