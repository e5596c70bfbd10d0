"""Every setting, under the one name that it has in Python, in YAML and as a flag."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, WrapValidator, model_validator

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
    split_commas,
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


def _steps_or_time(value: Any, _: Any) -> Any:
    if re.fullmatch(r"[1-9]\d*", str(value)):
        return int(value)
    if not isinstance(value, str) or not re.fullmatch(r"never|\d+(\.\d+)?[smh]", value):
        raise ValueError("Input should be a number of steps, a time such as 30m, or never")
    return value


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
    """Most tokens in an example; for an encoder-decoder, in its source and in its target. By default, the model's."""
    max_source_length: Annotated[Count, Field(ge=3)] | None = None
    """Most tokens in an encoder-decoder's source. A longer one loses its end."""
    max_target_length: Annotated[Count, Field(ge=3)] | None = None
    """Most tokens in an encoder-decoder's target."""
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

    eval_kind: Literal["auto", "loss", "choices", "classes", "generate"] = "auto"
    """By default choices if the rows have some, generate if metrics is set, classes if labels are, and else loss."""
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


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) or callable(value) else value


def _listed_metrics(value: Any) -> Any:
    items = _listed(split_commas(value))
    if not isinstance(items, list | tuple) or not all(callable(item) or item in _METRICS for item in items):
        raise ValueError(f"Input should list some of {', '.join(_METRICS)}, or in Python a function")
    return items


def _named_metrics(metrics: list[Any]) -> list[str]:
    return [metric for metric in metrics if isinstance(metric, str)]


_METRICS = ("rouge", "bleu", "chrf", "exact_match")
_Whole = Annotated[int, BeforeValidator(not_a_flag), Field(ge=0)]
_Metrics = Annotated[list[Any], BeforeValidator(_listed_metrics), PlainSerializer(_named_metrics, when_used="json")]


class GenerateSettings(Settings):
    """How text is generated; what is not set comes from the model's generation config."""

    max_new_tokens: Count | None = None
    """Most tokens to write for a row. By default the config's, or 256."""
    min_new_tokens: _Whole | None = None
    """Allow no EOS before this many tokens."""
    num_beams: Count | None = None
    """Beams to search with; 1 is greedy."""
    length_penalty: Number | None = None
    """A finished beam's log-probability is divided by its length to this power."""
    early_stopping: bool | Literal["never"] | None = None
    """Stop a row once num_beams beams have ended (true), or once no better one is likely (false) or possible."""
    no_repeat_ngram_size: _Whole | None = None
    """Write no run of this many tokens twice; 0 allows all."""
    repetition_penalty: Annotated[Number, Field(gt=0)] | None = None
    """Above 1, makes tokens less likely that have appeared."""
    do_sample: bool | None = None
    """Draw each token by its probability."""
    temperature: Annotated[Number, Field(gt=0)] | None = None
    """Divides the logits when sampling."""
    top_k: _Whole | None = None
    """Sample among this many tokens; 0 for all. By default 50, as in transformers."""
    top_p: Annotated[Number, Field(gt=0, le=1)] | None = None
    """Sample among the most likely tokens that have this much probability."""
    stop_strings: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)] | None = None
    """Repeatable: an output ends before the first of these."""


class MetricSettings(Settings):
    """How generated text is judged."""

    metrics: _Metrics = Field(default_factory=list)
    """Some of rouge, bleu, chrf and exact_match; in Python also functions (predictions, references)."""
    reference_column: str | None = None
    """The column of a row's reference, or of a list of them. By default, its completion is the reference."""
    answer_pattern: Pattern | None = None
    """For exact_match: compare the last match of this regular expression, or its first group."""
    time_budget: Annotated[Number, Field(gt=0)] | None = None
    """Stop generating for a set after this many seconds, with a result that is marked as partial."""


class EvalSetSettings(MetricSettings, GenerateSettings, ScoreSettings, DataSettings):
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


class GenerateCall(ComputeSettings, GenerateSettings, DataSettings):
    """All that `generate` takes."""


class WeightsSettings(Settings):
    """How weights are loaded."""

    quantize: Literal["4bit", "8bit"] | None = None
    """Hold the linear layers in NF4 or in 8 bits, through bitsandbytes. Training them needs lora."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code."""


class ModelSettings(WeightsSettings):
    """How a model is readied for training."""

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
    add_tokens: Names | None = None
    """New tokens, separated by commas. Their embeddings are trained, with lora too."""

    @model_validator(mode="after")
    def _lora_settings_need_a_rank(self) -> "ModelSettings":
        for name in ("lora_alpha", "lora_dropout", "lora_targets"):
            if self.lora is None and getattr(self, name):
                raise ValueError(f"{name} has no effect without lora. Set lora to a rank, such as 16")
        return self


class ObjectiveSettings(Settings):
    """What is minimised."""

    negatives: Literal["tokens", "rows", "contrast"] = "tokens"
    """Push down each negative token, each row's negative tokens as a whole, or wrong answers against right ones."""
    negative_strength: Annotated[Number, Field(ge=0)] = 1.0
    """Multiplies the negatives' part of the loss."""
    divide_by: Literal["weight", "tokens"] = "weight"
    """Divide a step's loss by its sum of absolute weights, or by its number of weighted tokens."""


class LoopSettings(Settings):
    """How a model is trained, and what is kept."""

    out: PathText | None = None
    """The run's folder."""
    run_name: str | None = None
    """The run's name. By default, that of its folder."""
    overwrite: bool = False
    """Replace a run that is already in the folder."""
    resume: bool = False
    """Go on from the folder's last whole checkpoint, or start afresh if it has none."""
    save_every: Annotated[int | str, WrapValidator(_steps_or_time)] = "30m"
    """How often to write a checkpoint: a number of steps, a time such as 90s, 30m or 2h, or never."""
    keep_checkpoints: Count = 2
    """How many of the last checkpoints to keep. The best one stays too."""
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
    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    """adamw_8bit keeps its two moments in a quarter of the memory, through bitsandbytes."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    """AdamW's decay. Biases and norms are exempt."""
    adam_beta1: Annotated[Number, Field(ge=0, lt=1)] = 0.9
    """AdamW's decay of the mean gradient."""
    adam_beta2: Annotated[Number, Field(ge=0, lt=1)] = 0.999
    """AdamW's decay of the mean squared gradient."""
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    compile: bool | None = None
    """Compile the layers on a GPU. By default, if the run is long enough to gain by it."""
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """Whether each of several processes holds the whole model or a slice. auto is ddp, or as the launcher says."""


class SharingSettings(Settings):
    """Where a run is shown, besides its own report."""

    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(split_commas)] = Field(
        default_factory=list
    )
    """Any of tensorboard and wandb, separated by commas. Each gets every line of metrics."""
    project: str = "steelyard"
    """The project in Weights & Biases."""
    push_to_hub: Annotated[str, Field(pattern=r"^[\w.-]+(/[\w.-]+)?$")] | None = None
    """Upload the final model to this repository, as USER/NAME. A new one is private."""


class WatchSettings(Settings):
    """What evaluation does during training."""

    eval_train: bool = False
    """Also evaluate the training data, as the set train."""
    keep_best: bool = False
    """Save the best model so far in the run's folder, beside the final one."""
    best_metric: str | None = None
    """NAME/METRIC to judge by. It implies keep_best. By default a positive_loss, or else an acc or a rougeL."""
    best_is: Literal["auto", "lowest", "highest"] = "auto"
    """auto takes the lowest of a loss, a perplexity or bits, and the highest of anything else."""
    patience: Count | None = None
    """Stop once this many evaluations in a row have not improved best_metric."""


class TrainSettings(
    LoopSettings,
    ObjectiveSettings,
    PlanSettings,
    ComputeSettings,
    ModelSettings,
    WatchSettings,
    SharingSettings,
    EvalSetSettings,
):
    """All that `train` takes."""
