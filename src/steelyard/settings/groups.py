"""Every setting, under the one name that it has in Python, in YAML and as a flag."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WrapValidator, model_validator

from steelyard.settings.base import (
    Count,
    LabelNames,
    Names,
    Number,
    PathText,
    Pattern,
    Settings,
    TextEncoding,
    named,
    not_a_flag,
)


class ReadSettings(Settings):
    """How rows are read."""

    max_rows: Count | None = None
    """Take only the first rows of each set."""
    skip_bad_rows: bool = False
    """Leave out and count the rows that cannot be used, instead of stopping."""
    encoding: TextEncoding | None = None
    """The files' text encoding, such as cp1251. By default it is detected."""
    text_rows: Literal["line", "paragraph", "file"] = "line"
    """What makes one row of a plain text file."""
    split: str | None = None
    """The split of a hub data set or a DatasetDict. By default train, or to evaluate, validation or test."""
    subset: str | None = None
    """The configuration of a hub data set."""


class WeightRule(Settings):
    pattern: Pattern
    weight: Number

    @model_validator(mode="before")
    @classmethod
    def _from_short_forms(cls, value: Any) -> Any:
        if isinstance(value, str):
            if "=" not in value:
                raise ValueError("Input should be PATTERN=WEIGHT")
            value = value.rsplit("=", 1)
        pair = isinstance(value, list | tuple) and len(value) == 2
        return {"pattern": value[0], "weight": value[1]} if pair else value


def _one_complaint(value: Any, validate: Callable[[Any], Any]) -> Any:
    try:
        return validate(value)
    except ValueError:
        raise ValueError("Input should be epoch, end, or a number of steps") from None


def _listed_rules(value: Any) -> Any:
    """One rule, or patterns mapped to weights, as a list of rules."""
    if isinstance(value, dict) and set(value) != {"pattern", "weight"}:
        return list(value.items())
    return [value] if isinstance(value, str | dict) else value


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
    prompt_weight: Annotated[Number, Field(ge=0)] = 0.0
    """Weight of the prompt's tokens."""
    weight_rules: Annotated[list[WeightRule], BeforeValidator(_listed_rules)] = Field(default_factory=list)
    """PATTERN=WEIGHT, repeatable: multiplies the weight of text that the regular expression matches."""
    chat: bool | None = None
    """Put prompt and completion through the chat template. By default, only Alpaca rows are."""
    chat_template: PathText | None = None
    """A Jinja file, or its text, to use instead of the tokenizer's chat template."""
    max_length: Annotated[Count, Field(ge=3)] | None = None
    """Most tokens in an example. By default, the model's limit."""
    long_rows: Literal["auto", "cut_prompt", "cut_end", "split", "drop", "error"] = "auto"
    """What happens to a longer row. auto keeps every weighted token: it cuts the prompt, or else splits."""
    cache: bool = True
    """Keep large data on disk once it is tokenised."""


class PlanSettings(Settings):
    """Which examples make a step."""

    batch_size: Count = 16
    """Examples in one optimizer step."""
    shuffle: bool = True
    """Take the examples in a new order in each epoch."""
    shares: Annotated[dict[str, Annotated[Number, Field(gt=0)]], BeforeValidator(named)] = Field(default_factory=dict)
    """NAME=SHARE, for each training set: how often it is drawn from. By default, by its size."""
    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """The share of the rows to keep out of training and to evaluate as the set holdout."""


class ScoreSettings(Settings):
    """How a set is evaluated."""

    eval_kind: Literal["auto", "loss", "choices", "classes"] = "auto"
    """By default choices if the rows have some, classes if label_column or labels is set, and else loss."""
    eval_sample: Count | None = None
    """Evaluate a fixed sample of this many rows, drawn by the seed."""
    eval_every: Annotated[Literal["epoch", "end"] | Count, WrapValidator(_one_complaint)] = "epoch"
    """Besides step 0 and the end: every N steps, each epoch, or never (end)."""
    group_by: str | None = None
    """Also give every metric for each value of this column."""
    labels: Names | None = None
    """The classes, separated by commas. By default label_names, or the values in the label column."""
    choices_column: str | None = None
    """The column of a row's choices. By default choices, options, endings or mc1_targets."""
    answer_column: str | None = None
    """The column of the right choice. By default answer, answerKey, label or gold."""
    answer_as: Literal["auto", "index", "letter", "text"] = "auto"
    """How the answer names a choice; an index counts from 0. auto refuses an answer that reads two ways."""
    separator: str = " "
    """What stands between a query and a choice."""
    shots: Annotated[int, BeforeValidator(not_a_flag), Field(ge=0)] = 0
    """Answered rows to put before each query: the set's first ones, which are then not scored."""
    shots_data: PathText | None = None
    """Take the shots from this data instead."""
    token_details: bool = False
    """Write each scored token's id, text and log-probability with its row."""


class EvalSetSettings(ScoreSettings, DataSettings):
    """All that one evaluation set may have of its own."""


class ComputeSettings(Settings):
    """How a model is run."""

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """bf16 and fp16 are mixed precision, with fp32 masters. auto trains in the fastest on the device."""
    micro_batch_tokens: Count | None = None
    """Most tokens in one forward pass; it changes time and memory only. By default, chosen for the device."""
    seed: Annotated[int, BeforeValidator(not_a_flag), Field(ge=0, lt=2**32)] = 0
    """Decides the order of the data, samples, held-out rows, dropout, and an adapter's first weights."""
    progress: bool = True
    """Show the data's summary and progress bars."""


class EvaluateSettings(ComputeSettings, EvalSetSettings):
    """All that `evaluate` takes."""

    out: PathText | None = None
    """A folder for each set's rows with their results."""


class ModelSettings(Settings):
    """How a model is loaded."""

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """bf16 and fp16 are mixed precision, with fp32 masters. auto takes the fastest on the device."""
    lora: Count | None = None
    """Train a LoRA adapter of this rank instead of the whole model."""
    lora_alpha: Annotated[Number, Field(gt=0)] | None = None
    """The adapter is scaled by alpha / rank. By default, twice the rank."""
    lora_dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input."""
    lora_targets: Names | None = None
    """Layers to adapt, separated by commas. By default, every linear layer but the head."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code."""

    @model_validator(mode="after")
    def _lora_settings_need_a_rank(self) -> "ModelSettings":
        for name in ("lora_alpha", "lora_dropout", "lora_targets"):
            if self.lora is None and getattr(self, name):
                raise ValueError(f"{name} has no effect without lora. Set lora to a rank, such as 16")
        return self


class LoopSettings(Settings):
    """How a model is trained, and what is kept."""

    out: PathText | None = None
    """The run's folder."""
    run_name: str | None = None
    """The run's name. By default, that of its folder."""
    overwrite: bool = False
    """Replace a run that is already in the folder."""
    save_model: bool = True
    """Write the trained model to the run's folder."""
    epochs: Annotated[Number, Field(gt=0)] = 1.0
    """Passes over the data."""
    max_steps: Count | None = None
    """Optimizer steps in all. It overrides epochs."""
    lr: Annotated[Number, Field(ge=0)] | None = None
    """Peak learning rate. By default 2e-5, or 2e-4 for an adapter."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup: Annotated[Number, Field(ge=0)] = 0.03
    """Steps of warm-up, or below 1 their share of all steps."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    """AdamW's decay. Biases and norms are exempt."""
    adam_beta1: Annotated[Number, Field(ge=0, lt=1)] = 0.9
    """AdamW's decay of the mean gradient."""
    adam_beta2: Annotated[Number, Field(ge=0, lt=1)] = 0.999
    """AdamW's decay of the mean squared gradient."""
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    divide_by: Literal["weight", "tokens"] = "weight"
    """Divide a step's loss by its sum of absolute weights, or by its number of weighted tokens."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""


class WatchSettings(Settings):
    """What evaluation does during training."""

    eval_train: bool = False
    """Also evaluate the training data, as the set train."""
    keep_best: bool = False
    """Save the best model so far in the run's folder, beside the final one."""
    best_metric: str | None = None
    """NAME/METRIC to judge by. It implies keep_best. By default the first set's positive_loss, or its acc."""
    best_is: Literal["auto", "lowest", "highest"] = "auto"
    """auto takes the lowest of a loss, a perplexity or bits, and the highest of anything else."""
    patience: Count | None = None
    """Stop once this many evaluations in a row have not improved best_metric."""


class TrainSettings(LoopSettings, PlanSettings, ComputeSettings, ModelSettings, WatchSettings, EvalSetSettings):
    """All that `train` takes."""
