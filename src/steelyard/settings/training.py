"""Settings for training."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, WrapValidator

from steelyard.plugins import OBJECTIVES, plugin_names
from steelyard.settings.base import Count, Number, OneOf, PathText, Settings, named, split_commas
from steelyard.settings.evaluation import ComputeSettings, EvalSetSettings
from steelyard.settings.model import ModelSettings


def _steps_or_time(value: Any, _: Any) -> Any:
    if re.fullmatch(r"[1-9]\d{0,15}", str(value)):
        return int(value)
    if not isinstance(value, str) or not re.fullmatch(r"never|\d+(\.\d+)?[smh]", value):
        raise ValueError("Input should be a number of steps, a time such as 30m, or never")
    return value


def _objectives() -> list[str]:
    """Lists the modules of `losses/objectives`, the usual ones first."""
    return list(dict.fromkeys(["tokens", "rows", "contrast", *plugin_names(OBJECTIVES)]))


class SamplerSettings(Settings):
    """Which examples make a step."""

    batch_size: Count = 16
    """Examples in one optimizer step, over all ranks. A chat counts as one. Gradient accumulation is automatic."""
    shuffle: bool = True
    """Take the examples in a new order in each epoch."""
    shares: Annotated[dict[str, Annotated[Number, Field(gt=0)]], BeforeValidator(named)] = Field(default_factory=dict)
    """NAME=SHARE, for each training set: how often it is drawn from. By default, by its size."""
    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """The share of the rows to keep out of training and to evaluate as the set holdout."""


class ObjectiveSettings(Settings):
    """What is minimised."""

    negatives: Annotated[str, OneOf(_objectives)] = "tokens"
    """Push down each negative token, each row's negative tokens as a whole, or rejected answers against chosen."""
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
    """Resume from the folder's last complete checkpoint, or start afresh if it has none."""
    save_every: Annotated[int | str, WrapValidator(_steps_or_time)] = "30m"
    """How often to write a checkpoint: a number of steps, a time such as 90s, 30m or 2h, or never."""
    keep_checkpoints: Count = 2
    """How many of the last checkpoints to keep. The best one stays too."""
    save_model: bool = True
    """Write the trained model to the run's folder."""
    epochs: Annotated[Number, Field(gt=0, le=1e9)] = 1.0
    """Passes over the data."""
    max_steps: Count | None = None
    """Optimizer steps in all. It overrides epochs."""
    lr: Annotated[Number, Field(ge=0, le=100)] | None = None
    """Peak learning rate. By default 2e-5, or 2e-4 for an adapter."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup: Annotated[Number, Field(ge=0, le=1e15)] = 0.03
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
    """Gradient checkpointing: recompute each layer in the backward pass. Unless set, it is on where a GPU needs it."""
    compile: bool | None = None
    """Compile the layers on a GPU. Off by default."""
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """Whether each rank holds the whole model or a shard. auto is ddp, or as the launcher says."""


class TrackingSettings(Settings):
    """Where a run is logged, besides its own report."""

    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(split_commas)] = Field(
        default_factory=list
    )
    """Any of tensorboard and wandb, separated by commas. Each gets every line of metrics."""
    project: str = "steelyard"
    """The project in Weights & Biases."""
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
    """NAME/METRIC that picks the best model. It implies keep_best. By default positive_loss, else acc or rougeL."""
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
