"""Settings for loading a model."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, model_validator

from steelyard.settings.base import Integer, Names, Number, Settings

# On a CPU, PEFT loses the scales of an 8-bit weight when it unpacks that for DoRA.
DORA_ON_8_BITS = "dora does not work on 8-bit weights. Set quantize to 4bit, or leave it out."


def _model_or_name(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and value:
        folder = Path(value).expanduser()
        return str(folder.resolve() if folder.is_dir() else value)
    if value is not None and not hasattr(value, "named_parameters"):
        raise ValueError("Input should be a hub name, a folder or a model")
    return value


def _model_name(value: Any) -> str | None:
    """Names a model for `config.yaml`. One that is given as an object may have changed since it was loaded."""
    return value if value is None or isinstance(value, str) else f"<{type(value).__name__}>"


# A reference model or a teacher.
OtherModel = Annotated[
    Any,
    BeforeValidator(_model_or_name),
    PlainSerializer(_model_name, when_used="json"),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "null"}]}),
]
OTHER_MODELS = ("reference_model", "teacher")  # the settings


class WeightsSettings(Settings):
    """How weights are loaded."""

    quantize: Literal["4bit", "8bit"] | None = None
    """Quantise the linear layers to NF4 or to 8 bits, through bitsandbytes. Training them needs lora."""
    trust_remote_code: bool = False
    """Let the model's repository run its own code."""


class ModelSettings(WeightsSettings):
    """How a model is prepared for training."""

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """bf16 and fp16 are mixed precision, with fp32 master weights. auto takes the fastest on the device."""
    lora: Annotated[Integer, Field(ge=1, le=8192)] | None = None
    """Train a LoRA adapter of this rank instead of the whole model."""
    lora_alpha: Annotated[Number, Field(gt=0)] | None = None
    """The adapter is scaled by alpha / rank. By default, twice the rank."""
    lora_dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input."""
    lora_targets: Names | None = None
    """Layers to adapt, as names or regular expressions. By default, linear layers and experts, but not lm_head."""
    dora: bool = False
    """Make the adapter a DoRA, which also trains the length of each row of a weight. It needs lora."""
    add_tokens: Names | None = None
    """New tokens, separated by commas. Their embeddings are trained, with lora too."""
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 0
    """Decides an adapter's first weights, and the embeddings of new tokens."""

    @model_validator(mode="after")
    def _lora_settings_need_a_rank(self) -> "ModelSettings":
        for name in ("lora_alpha", "lora_dropout", "lora_targets", "dora"):
            if self.lora is None and getattr(self, name):
                raise ValueError(f"{name} has no effect without lora. Set lora to a rank, such as 16")
        if self.dora and self.quantize == "8bit":
            raise ValueError(DORA_ON_8_BITS.removesuffix("."))
        return self
