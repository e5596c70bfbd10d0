"""Settings for loading a model."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, model_validator

from steelyard.settings.base import Integer, Names, Number, Settings

# On a CPU, PEFT loses the scales of an 8-bit weight when it dequantises the weight for DoRA.
DORA_ON_8_BITS = "dora does not work on 8-bit weights. Set quantize to 4bit, or leave it out."


def _model_or_name(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and value:
        folder = Path(value).expanduser()
        return str(folder.resolve() if folder.is_dir() else value)
    if value is not None and not hasattr(value, "named_parameters"):
        raise ValueError("Input should be a hub name, a folder or a model")
    return value


def _model_name(value: Any) -> str | None:
    """Names a model for `config.yaml`. An object gets only its class name, since it may differ from its files."""
    if value is None or isinstance(value, str):
        return value
    return f"<{type(value).__name__}>"


# A reference model or a teacher.
OtherModel = Annotated[
    Any,
    BeforeValidator(_model_or_name),
    PlainSerializer(_model_name, when_used="json"),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "null"}]}),
]
OTHER_MODELS = ("reference_model", "teacher")  # the settings of type `OtherModel`


class WeightsSettings(Settings):
    """How weights are loaded."""

    quantize: Literal["4bit", "8bit"] | None = None
    """Load the linear layers in 4 bits (NF4) or 8 bits with bitsandbytes. To train a quantised model, also set lora."""
    trust_remote_code: bool = False
    """Allow Python code from the model's repository to run."""


class ModelSettings(WeightsSettings):
    """How a model is prepared for training."""

    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The floating-point precision. bf16 and fp16 train in mixed precision, with fp32 master weights. auto uses the
    fastest precision that the device supports."""
    lora: Annotated[Integer, Field(ge=1, le=8192)] | None = None
    """Train a LoRA adapter of this rank instead of the whole model."""
    lora_alpha: Annotated[Number, Field(gt=0)] | None = None
    """The adapter's output is scaled by lora_alpha divided by the rank. By default, lora_alpha is twice the rank."""
    lora_dropout: Annotated[Number, Field(ge=0, lt=1)] = 0.0
    """The dropout probability on the adapter's input."""
    lora_targets: Names | None = None
    """The layers that get an adapter, as names or regular expressions. By default, all linear layers and experts except
    lm_head."""
    dora: bool = False
    """Use DoRA, a variant of LoRA that also trains the magnitude of each row of a weight matrix. It needs lora."""
    add_tokens: Names | None = None
    """Tokens to add to the vocabulary, separated by commas. Their embeddings are trained, even with lora."""
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 0
    """The random seed for an adapter's initial weights and for the embeddings of new tokens."""

    @model_validator(mode="after")
    def _lora_settings_need_a_rank(self) -> "ModelSettings":
        for name in ("lora_alpha", "lora_dropout", "lora_targets", "dora"):
            if self.lora is None and getattr(self, name):
                raise ValueError(f"{name} has no effect without lora. Set lora to a rank, such as 16")
        if self.dora and self.quantize == "8bit":
            raise ValueError(DORA_ON_8_BITS.removesuffix("."))
        return self
