"""Settings for training."""

import re
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, WrapValidator

from steelyard.errors import did_you_mean
from steelyard.plugins import OBJECTIVES, plugin_names
from steelyard.settings.base import Count, Number, PathText, Settings, named, split_commas
from steelyard.settings.evaluation import ComputeSettings, EvalSetSettings, only_names
from steelyard.settings.functions import is_function_name, name_of, with_absolute_path
from steelyard.settings.model import ModelSettings, OtherModel


def seconds(duration: str) -> float:
    """Converts a time such as `90s`, `30m` or `2h`."""
    return float(duration[:-1]) * {"s": 1, "m": 60, "h": 3600}[duration[-1]]


def _steps_or_time(value: Any, _: Any) -> Any:
    if re.fullmatch(r"[1-9]\d{0,15}", str(value)):
        return int(value)
    if not isinstance(value, str) or not re.fullmatch(r"never|\d+(\.\d+)?[smh]", value):
        raise ValueError("Input should be a number of steps, a time such as 30m, or never")
    return value


Negatives = Literal["auto", "tokens", "rows", "contrast"]


def _known_objective(value: Any) -> Any:
    """Takes a function, or a module of `losses/objectives`. Those for `negatives` make up the objective `weighted`."""
    names = [name for name in ("weighted", *plugin_names(OBJECTIVES)) if name not in get_args(Negatives)]
    if value in get_args(Negatives):
        raise ValueError(f"That is a kind of the objective weighted. Set negatives to {value}")
    if not (callable(value) or is_function_name(value) or value in names):
        message = f"Input should be {', '.join(names)} or a function, also as file.py:name"
        hint = did_you_mean(str(value).lower(), names)
        raise ValueError(f"{message}.{hint}" if hint else message)
    return with_absolute_path(value)


def _listed_callbacks(value: Any) -> Any:
    items = split_commas(value)
    items = list(items) if isinstance(items, list | tuple) else [items]
    if any(hasattr(item, "on_step_end") for item in items):
        raise ValueError("A TrainerCallback needs a Trainer. Give it to WeightedTrainer, or write a function (event)")
    if not all(callable(item) or is_function_name(item) for item in items):
        raise ValueError("Input should list functions (event), also as file.py:name")
    return list(map(with_absolute_path, items))


_TEXT = WithJsonSchema({"type": "string"})
_Objective = Annotated[Any, BeforeValidator(_known_objective), PlainSerializer(name_of, when_used="json"), _TEXT]
_Callbacks = Annotated[list[Any], BeforeValidator(_listed_callbacks), PlainSerializer(only_names, when_used="json")]


class SamplerSettings(Settings):
    """Which examples make a step."""

    batch_size: Count = 16
    """Examples in one optimizer step, over all ranks. A chat counts as one; under dpo, kto and choices, any row."""
    shuffle: bool = True
    """Take the examples in a new order in each epoch."""
    shares: Annotated[dict[str, Annotated[Number, Field(gt=0)]], BeforeValidator(named)] = Field(default_factory=dict)
    """NAME=SHARE, for each training set: how often it is drawn from. By default, by its size."""
    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """The share of the rows to keep out of training and to evaluate as the set holdout."""
    stream: bool = False
    """Read and tokenise the data while training, for data that is too large or has no end. It needs max_steps."""
    shuffle_buffer: Count = 10_000
    """Under stream: how many rows of a set are read, tokenised and shuffled at a time."""


class ObjectiveSettings(Settings):
    """What is minimised."""

    objective: _Objective = "weighted"
    """weighted (cross-entropy), distill, dft, dpo, kto, choices, or your function (targets), also as file.py:name."""
    negatives: Negatives = "auto"
    """auto pushes down a marked span token by token, and a bad row as a whole. tokens and rows do one of these."""
    negative_strength: Annotated[Number, Field(ge=0)] = 1.0
    """Multiplies the negatives' part of the loss."""
    divide_by: Literal["weight", "tokens"] = "weight"
    """Divide a step's loss by its sum of absolute weights, or by its number of weighted tokens."""
    beta: Annotated[Number, Field(gt=0)] = 0.1
    """For dpo and kto: multiplies the log-ratio to the reference model. Higher keeps the model nearer to it."""
    sft_weight: Annotated[Number, Field(ge=0)] = 0.0
    """For distill, dpo, kto and choices: adds this many times the cross-entropy on the good answers."""
    anchor: Annotated[Number, Field(ge=0)] = 0.0
    """Adds this many times the KL divergence from the reference model, at the trained positions."""
    reference_model: OtherModel = None
    """The reference's hub name or folder, or in Python a model. By default, the model as the run starts."""
    teacher: OtherModel = None
    """For distill: the teacher's hub name or folder, or in Python a model. By default, the rows' stored scores."""
    top_logprobs: Count | None = None
    """How many of a model's likeliest tokens to keep at each position. By default 16 of a teacher, more for anchor."""
    keep_tokens: Annotated[Number, Field(gt=0, le=1)] = 1.0
    """Train only this share of each step's positive tokens: those with the most loss above reference_model's."""


class LoopSettings(Settings):
    """How a model is trained, and what is kept."""

    out: PathText | None = None
    """The run's folder."""
    run_name: str | None = None
    """The run's name. By default, that of its folder."""
    overwrite: bool = False
    """Replace a run that is already in the folder."""
    resume: bool = False
    """Resume from the folder's last complete checkpoint, or start afresh if it has none."""
    save_every: Annotated[int | str, WrapValidator(_steps_or_time)] = "30m"
    """How often to write a checkpoint: a number of steps, a time such as 90s, 30m or 2h, or never."""
    keep_checkpoints: Count = 2
    """How many of the last checkpoints to keep. The best one stays too."""
    save_model: bool = True
    """Write the trained model to the run's folder."""
    epochs: Annotated[Number, Field(gt=0, le=1e9)] = 1.0
    """Passes over the data, or over each round's samples."""
    rounds: Count | None = None
    """How many times to sample answers to the prompts, grade them and train on them. By default 1, with samples."""
    max_steps: Count | None = None
    """Optimizer steps in all. It overrides epochs."""
    lr: Annotated[Number, Field(ge=0, le=100)] | None = None
    """Peak learning rate. By default 2e-5, or 2e-4 for an adapter."""
    schedule: Literal["linear", "cosine", "constant", "wsd"] = "linear"
    """How the learning rate falls after the warm-up. wsd holds it until the last fifth of the steps."""
    warmup: Annotated[Number, Field(ge=0, le=1e15)] = 0.03
    """Steps of warm-up, or below 1 their share of all steps."""
    optimizer: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    """adamw_8bit keeps its moments in a quarter of the memory. muon trains the linear layers, and AdamW the rest."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    """Decoupled weight decay. Biases and norms are exempt."""
    adam_beta1: Annotated[Number, Field(ge=0, lt=1)] = 0.9
    """AdamW's decay of the mean gradient."""
    adam_beta2: Annotated[Number, Field(ge=0, lt=1)] = 0.999
    """AdamW's decay of the mean squared gradient."""
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1.0
    """Clip the gradient to this norm; 0 turns clipping off."""
    activation_checkpointing: bool = False
    """Gradient checkpointing: recompute each layer in the backward pass. Unless set, it is on where a GPU needs it."""
    compile: bool | None = None
    """Compile the layers on a GPU. Off by default."""
    callbacks: _Callbacks = Field(default_factory=list)
    """Functions (event), also as file.py:name, to call after each step and evaluation. Returning True stops the run."""
    parallel: Literal["auto", "ddp", "fsdp", "hsdp"] = "auto"
    """Each rank holds the whole model, a shard, or a shard of its machine's copy. auto is ddp, or as launched."""
    rank_timeout: Annotated[str, Field(pattern=r"^[1-9]\d{0,5}[smh]$")] = "30m"
    """How long a rank waits for a silent one, or in a step for any, before it exits: a time such as 90s or 10m."""


class TrackingSettings(Settings):
    """Where a run is logged, besides its own report."""

    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(split_commas)] = Field(
        default_factory=list
    )
    """Any of tensorboard and wandb, separated by commas. Each gets every line of metrics."""
    project: str = "steelyard"
    """The project in Weights & Biases."""
    report_columns: Annotated[list[str], BeforeValidator(split_commas)] = Field(default_factory=list)
    """Columns of the evaluated rows to quote in the report, besides what the model saw."""
    push_to_hub: Annotated[str, Field(pattern=r"^[\w.-]+(/[\w.-]+)?$")] | None = None
    """Upload the final model to this repository, as USER/NAME. A new one is private."""


class BestModelSettings(Settings):
    """Evaluation during training, the best model and early stopping."""

    eval_train: bool = False
    """Also evaluate the training data, as the set train."""
    eval_micro_batch_tokens: Count | None = None
    """Most tokens in a micro-batch of evaluation or generation. By default, chosen for the memory that is left."""
    keep_best: bool = False
    """Save the best model so far in the run's folder, beside the final one."""
    best_metric: str | None = None
    """NAME/METRIC that picks the best model. It implies keep_best. By default a loss, else an accuracy or rougeL."""
    best_is: Literal["auto", "lowest", "highest"] = "auto"
    """auto takes the lowest of a loss, a perplexity or an error such as wer, and the highest of anything else."""
    patience: Count | None = None
    """Early stopping: stop once this many evaluations in a row have not improved best_metric."""


class TrainSettings(
    LoopSettings,
    ObjectiveSettings,
    SamplerSettings,
    ComputeSettings,
    ModelSettings,
    BestModelSettings,
    TrackingSettings,
    EvalSetSettings,
):
    """All that `train` takes."""


class InspectSettings(TrainSettings):
    """What to show."""

    show: Annotated[int, Field(ge=0)] = 3
    """How many examples of each set to show."""
