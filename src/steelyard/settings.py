"""Every setting, under the one name that it has in Python, in YAML and as a flag."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from steelyard.errors import SteelyardError, did_you_mean


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _path_as_text(value: Any) -> Any:
    return value.__fspath__() if hasattr(value, "__fspath__") else value


Count = Annotated[int, BeforeValidator(_not_a_flag), Field(ge=1)]
Number = Annotated[float, BeforeValidator(_not_a_flag)]
Names = Annotated[list[str], BeforeValidator(_split_commas), Field(min_length=1)]
PathText = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]


class Settings(BaseModel):
    """A docstring under a field is its help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


class DataSettings(Settings):
    """How rows become examples."""

    max_length: Annotated[Count, Field(ge=3)] | None = None
    """Most tokens in an example. By default, the model's limit."""
    long_rows: Literal["auto", "cut_prompt", "cut_end", "split", "drop", "error"] = "auto"
    """What happens to a longer row. auto keeps every weighted token: it cuts the prompt, or else splits."""
    prompt_weight: Annotated[Number, Field(ge=0)] = 0.0
    """Weight of the prompt's tokens."""
    skip_bad_rows: bool = False
    """Leave out and count the rows that cannot be read, instead of stopping."""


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
    batch_size: Count = 16
    """Examples in one optimizer step."""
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
    seed: Annotated[int, BeforeValidator(_not_a_flag), Field(ge=0, lt=2**32)] = 0
    """Decides the order of the data, dropout, and an adapter's first weights."""
    shuffle: bool = True
    """Take the examples in a new order in each epoch."""
    micro_batch_tokens: Count | None = None
    """Most tokens in one forward pass; it changes time and memory only. By default, chosen for the device."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass, to save memory."""
    progress: bool = True
    """Show the data's summary and progress bars."""


class TrainSettings(LoopSettings, ModelSettings, DataSettings):
    """All that `train` takes."""


AnySettings = TypeVar("AnySettings", bound=Settings)


def parse(
    kind: type[AnySettings], values: Mapping[str, Any], places: Mapping[str, str] | None = None
) -> AnySettings:
    """Checked settings, or one error that lists every fault. `places` tell where each value was written."""
    try:
        return kind.model_validate(dict(values))
    except ValidationError as error:
        lines = []
        for fault in error.errors():
            place = (places or {}).get(str(fault["loc"][0])) if fault["loc"] else None
            lines.append((f"{place}: " if place else "") + _explain(kind, fault))
        raise SteelyardError("\n".join(lines)) from None


def part_of(settings: Settings, kind: type[AnySettings]) -> AnySettings:
    """The settings of one of the groups that `settings` is made of."""
    return kind.model_construct(**{name: getattr(settings, name) for name in kind.model_fields})


def _explain(kind: type[Settings], fault: Any) -> str:
    name = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        hint = did_you_mean(name, kind.model_fields) or f" The settings are: {', '.join(kind.model_fields)}."
        return f"{name!r} is not a setting.{hint}"
    message = fault["msg"].removeprefix("Value error, ")
    if not name:
        return f"{message}."
    if fault["type"] == "missing":
        return f"{name} is missing. Set it as a flag or in the file of settings."
    return f"{name} is {fault['input']!r}. {message.replace('Input should', 'It should')}."
