"""Settings for training."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, WrapValidator

from steelyard.errors import did_you_mean
from steelyard.plugins import OBJECTIVES, plugin_names
from steelyard.settings.base import Count, Number, PathText, Settings, named, split_commas
from steelyard.settings.evaluation import ComputeSettings, EvalSetSettings, only_names
from steelyard.settings.functions import is_function_name, name_of, with_absolute_path
from steelyard.settings.model import ModelSettings, OtherModel


def seconds(duration: str) -> float:
    """Converts a time such as `90s`, `30m` or `2h` to seconds."""
    return float(duration[:-1]) * {"s": 1, "m": 60, "h": 3600}[duration[-1]]


def _steps_or_time(value: Any, _: Any) -> Any:
    if re.fullmatch(r"[1-9]\d{0,15}", str(value)):
        return int(value)
    if not isinstance(value, str) or not re.fullmatch(r"never|\d+(\.\d+)?[smh]", value):
        raise ValueError("Input should be a number of steps, a time such as 30m, or never")
    return value


Negatives = Literal["auto", "tokens", "rows", "contrast"]


def _objective_names() -> list[str]:
    """Lists the modules in `losses/objectives`. Those that `negatives` chooses between go by the name `weighted`."""
    return [name for name in ("weighted", *plugin_names(OBJECTIVES)) if name not in get_args(Negatives)]


def _known_objective(value: Any) -> Any:
    """Accepts a function, or the name of an objective."""
    names = _objective_names()
    if value in get_args(Negatives):
        raise ValueError(f"That is a variant of the objective weighted. Set negatives to {value}")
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
    """The number of examples in one optimizer step, over all GPUs together. A chat counts as one. With the objectives
    dpo, kto and choices, each row counts as one."""
    shuffle: bool = True
    """Shuffle the examples in each epoch."""
    shares: Annotated[dict[str, Annotated[Number, Field(gt=0)]], BeforeValidator(named)] = Field(default_factory=dict)
    """How often to draw from each training set, written as NAME=SHARE for each set. By default, sets are drawn from in
    proportion to their size."""
    holdout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """The fraction of the rows to keep out of training. They are evaluated as a set named holdout."""
    stream: bool = False
    """Read and tokenise the data during training, for data that is very large or has no end. It needs max_steps."""
    shuffle_buffer: Count = 10_000
    """With stream, the number of rows of a set that are read, tokenised and shuffled together."""


class ObjectiveSettings(Settings):
    """What is minimised."""

    objective: _Objective = Field(
        default="weighted",
        description=f"The training loss, one of: {', '.join(_objective_names())}. weighted is weighted cross-entropy. "
        "You can also give your own function (targets), or its name as file.py:name.",
    )
    negatives: Negatives = "auto"
    """How text with a negative weight is penalised. tokens penalises each token separately, and rows penalises a row's
    negative tokens together. auto uses tokens for marked spans, and rows for answers that are bad as a whole."""
    negative_strength: Annotated[Number, Field(ge=0)] = 1.0
    """Multiply the loss on tokens with a negative weight by this number."""
    divide_by: Literal["weight", "tokens"] = "weight"
    """How a step's loss is averaged. weight divides it by the sum of the absolute weights, and tokens divides it by the
    number of weighted tokens."""
    beta: Annotated[Number, Field(gt=0)] = 0.1
    """For dpo and kto, the factor on the log-ratio between the model and the reference model. A higher value keeps the
    model closer to the reference model."""
    sft_weight: Annotated[Number, Field(ge=0)] = 0.0
    """For distill, dpo, kto and choices, add the cross-entropy of the good answers to the loss, with this weight."""
    anchor: Annotated[Number, Field(ge=0)] = 0.0
    """Keep the model close to the reference model. Their KL divergence at the trained positions is added to the loss,
    with this weight."""
    reference_model: OtherModel = None
    """The reference model: a hub name, a folder, or in Python a model object. By default, the model as it is at the
    start of the run."""
    teacher: OtherModel = None
    """For distill, the teacher model: a hub name, a folder, or in Python a model object. By default, the teacher's
    scores are read from the rows."""
    top_logprobs: Count | None = None
    """How many of the most likely tokens to keep at each position from a teacher or a reference model. The default is
    16 for a teacher, and more for anchor."""
    keep_tokens: Annotated[Number, Field(gt=0, le=1)] = 1.0
    """Train on only this fraction of each step's positive tokens. The tokens kept are those whose loss is furthest
    above their loss under reference_model."""


class LoopSettings(Settings):
    """How a model is trained, and what is kept."""

    out: PathText | None = None
    """The folder to write the run to."""
    run_name: str | None = None
    """The run's name. By default, the name of its folder."""
    overwrite: bool = False
    """Replace a run that is already in the folder."""
    resume: bool = False
    """Resume from the last complete checkpoint in the folder. If there is none, start from the beginning."""
    save_every: Annotated[int | str, WrapValidator(_steps_or_time)] = "30m"
    """How often to write a checkpoint: a number of steps, a time such as 90s, 30m or 2h, or never."""
    keep_checkpoints: Count = 2
    """How many of the most recent checkpoints to keep. The best one is kept as well."""
    save_model: bool = True
    """Write the trained model to the run's folder."""
    epochs: Annotated[Number, Field(gt=0, le=1e9)] = 1.0
    """The number of passes over the data. In a run that samples its own answers, it applies to each round."""
    rounds: Count | None = None
    """How many times to sample answers to the prompts, grade them and train on them. With samples, the default is 1."""
    max_steps: Count | None = None
    """The total number of optimizer steps. It overrides epochs."""
    lr: Annotated[Number, Field(ge=0, le=100)] | None = None
    """The peak learning rate. The default is 2e-5, or 2e-4 when training an adapter."""
    schedule: Literal["linear", "cosine", "constant", "wsd"] = "linear"
    """How the learning rate decays after the warm-up. wsd keeps it constant until the last fifth of the steps."""
    warmup: Annotated[Number, Field(ge=0, le=1e15)] = 0.03
    """The number of warm-up steps. A value below 1 is a fraction of all steps."""
    optimizer: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    """The optimizer. adamw_8bit needs a quarter of the memory for its state. muon uses Muon for the linear layers and
    AdamW for all other weights."""
    weight_decay: Annotated[Number, Field(ge=0)] = 0.0
    """Decoupled weight decay. It is not applied to biases or normalisation layers."""
    adam_beta1: Annotated[Number, Field(ge=0, lt=1)] = 0.9
    """AdamW's decay rate for its running mean of the gradient."""
    adam_beta2: Annotated[Number, Field(ge=0, lt=1)] = 0.999
    """AdamW's decay rate for its running mean of the squared gradient."""
    max_grad_norm: Annotated[Number, Field(ge=0)] = 1.0
    """Clip the gradient to this norm. 0 turns clipping off."""
    activation_checkpointing: bool = False
    """Save memory by recomputing each layer in the backward pass (gradient checkpointing). If you do not set this, it
    is turned on when the GPU would otherwise run out of memory."""
    compile: bool | None = None
    """Compile the model's layers with torch.compile, on a GPU. This is off by default."""
    callbacks: _Callbacks = Field(default_factory=list)
    """Functions (event) to call after each step and each evaluation, or their names as file.py:name. If one returns
    True, the run stops."""
    parallel: Literal["auto", "ddp", "fsdp", "hsdp"] = "auto"
    """How to train on several GPUs. ddp keeps a whole copy of the model on each. fsdp shards the model over all GPUs,
    and hsdp over the GPUs of each machine. auto uses ddp, unless the launcher asks for FSDP."""
    rank_timeout: Annotated[str, Field(pattern=r"^[1-9]\d{0,5}[smh]$")] = "30m"
    """In a distributed run, how long a process waits for another before it exits, such as 90s or 10m. It applies to a
    process that has stopped responding, and to any wait within a step."""


class TrackingSettings(Settings):
    """Where a run is logged, besides its own report."""

    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(split_commas)] = Field(
        default_factory=list
    )
    """Experiment trackers to send all metrics to: tensorboard, wandb, or both separated by a comma."""
    project: str = "steelyard"
    """The name of the project in Weights & Biases."""
    report_columns: Annotated[list[str], BeforeValidator(split_commas)] = Field(default_factory=list)
    """Extra columns of the evaluated rows to show in the report, separated by commas."""
    push_to_hub: Annotated[str, Field(pattern=r"^[\w.-]+(/[\w.-]+)?$")] | None = None
    """Upload the final model to this hub repository, written as USER/NAME. A new repository is created as private."""


class BestModelSettings(Settings):
    """Evaluation during training, the best model and early stopping."""

    eval_train: bool = False
    """Also evaluate the training data, as a set named train."""
    eval_micro_batch_tokens: Count | None = None
    """The maximum number of tokens in one forward pass of evaluation or generation. By default, it is chosen to fit the
    free memory."""
    keep_best: bool = False
    """Save the best model so far in the run's folder, in addition to the final model."""
    best_metric: str | None = None
    """The metric that decides which model is best, written as SET/METRIC, such as val/loss. Setting it turns keep_best
    on. By default, a loss is used if there is one, and otherwise an accuracy or rougeL."""
    best_is: Literal["auto", "lowest", "highest"] = "auto"
    """Whether the lowest or the highest value of best_metric is best. auto uses the lowest for a loss, a perplexity or
    an error rate such as wer, and the highest for anything else."""
    patience: Count | None = None
    """Stop early once best_metric has not improved for this many consecutive evaluations."""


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
    """The settings of `train`."""

    def for_scoring(self) -> Self:
        """Returns the settings for passes without gradients, which have a micro-batch size of their own."""
        return self.model_copy(update={"micro_batch_tokens": self.eval_micro_batch_tokens})


class InspectSettings(TrainSettings):
    """What to show."""

    show: Annotated[int, Field(ge=0)] = 3
    """How many examples of each set to show."""
