"""Loads a model and its tokenizer from a name or a folder."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    Mxfp4Config,
)
from transformers.models.auto import modeling_auto

from steelyard.device_memory import is_out_of_memory
from steelyard.devices import HALF_DTYPES, default_device, device_name, lacks_bf16, resolve_precision
from steelyard.distributed.process_group import Ranks, set_local_gpu
from steelyard.distributed.sharded_loading import load_in_shards
from steelyard.errors import SteelyardError, first_line
from steelyard.logging import warn, warn_once
from steelyard.model import introspect, patches
from steelyard.model.kernels import hub_kernels
from steelyard.model.loading import adapters, first_weights, quantisation
from steelyard.settings.model import ModelSettings, WeightsSettings


def load_config_and_tokenizer(name: str, settings: WeightsSettings, tokenizer: Any = None) -> tuple[Any, Any]:
    """Loads the config, and the tokenizer unless one is given. It does not touch the weights."""
    name = resolve_model_path(name)
    config = _load_config(name, settings)
    base = adapters.adapter_base(name) or name
    if tokenizer is None:
        tokenizer = _load_tokenizer(name, base, settings)
    if base != name:
        text_config = config.get_text_config(decoder=True)
        with _explaining_adapter_errors(name):
            text_config.vocab_size = config.vocab_size = adapters.adapter_vocabulary(name, text_config.vocab_size)
    return config, tokenizer


def _load_tokenizer(name: str, base: str, settings: WeightsSettings) -> Any:
    has_tokenizer = (Path(name) / "tokenizer_config.json").is_file()
    with _explaining_errors(base):
        folder = name if has_tokenizer else base
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    # Given no files, transformers builds a tokenizer of special tokens alone.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise SteelyardError(f"model: {name!r} has no tokenizer. Add one with tokenizer.save_pretrained.")
    return tokenizer


def load_weights(
    name: str,
    settings: ModelSettings,
    *,
    to_evaluate: bool = False,
    device: torch.device | None = None,
    mesh: Any = None,
) -> Any:
    """Loads the model as it was saved, with no new adapter. With a `mesh`, it cannot run before `fsdp.shard`.

    An adapter's base is quantised as it was in training. The exception is a caller that names a `device`. It will
    merge or move the weights, so they are quantised only if `settings` say so.
    """
    set_local_gpu()
    name = resolve_model_path(name)
    config = _load_config(name, settings)
    base = adapters.adapter_base(name)
    pretrained = base or name
    # Only evaluation looks in the settings of the adapter's run. Earlier releases did not look there, and a run that
    # they began on this adapter must get the same base again when it resumes.
    trained_with = adapters.base_quantisation(name, by_run=to_evaluate) if base else {}
    stored = quantisation.stored_quantisation(config)
    if device is None and not stored:
        settings = _as_trained(settings, quantisation.quantize_of(trained_with), is_sharded=mesh is not None)

    device = device or default_device()
    precision = resolve_precision(settings.precision, device, config)
    dtype = weights_dtype(precision, config, settings, is_adapter=bool(base))
    if to_evaluate and not settings.quantize:
        dtype = _evaluation_dtype(settings.precision, device, config)
    options = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    if mesh is None and (device.type != "cpu" or settings.quantize):
        options["device_map"] = {"": device}  # each weight goes straight there, and the host never holds them all
    with _explaining_errors(pretrained):
        model_class = auto_class(config)

    if settings.quantize and stored and not stored.get(f"load_in_{settings.quantize}"):
        raise SteelyardError(f"quantize: {pretrained} is stored quantised already. Leave quantize out.")
    may_stay_packed = to_evaluate and device.type == "cuda"
    dequantising = None if may_stay_packed else quantisation.dequantising_config(config)
    if dequantising:
        options["quantization_config"] = dequantising
    elif settings.quantize and not stored:
        options["quantization_config"] = quantisation.quantisation_config(settings.quantize, dtype, trained_with)
        _warn_of_unquantised_experts(model_class, config, dtype, settings)

    # transformers randomly initialises the weights that a checkpoint lacks, and PEFT those that it is about to load.
    with _explaining_lack_of_memory(device), first_weights.seeded(settings.seed, device):
        load = partial(hub_kernels.from_pretrained, model_class, pretrained, **options)
        # If Accelerate has set this variable, transformers leaves the buffers empty on all ranks but the first.
        with _explaining_errors(pretrained), patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            needs_whole_layers = settings.dora or (base and adapters.reads_base_weights(name))
            in_shards = mesh is not None and not needs_whole_layers
            model = load_in_shards(load, mesh, Ranks.present()) if in_shards else load()
        _fix_up_quantised_layers(model, options.get("quantization_config"), dtype)
        if base:
            with _explaining_adapter_errors(name):
                model = adapters.load_adapter(model, name)
    return model


def _fix_up_quantised_layers(model: Any, quantization_config: Any, dtype: torch.dtype) -> None:
    if isinstance(quantization_config, Mxfp4Config):
        for weight in introspect.fused_experts_of(model).values():
            weight.data = weight.data.to(dtype)  # some versions unpack to bf16, whatever was asked for
    quantisation.prevent_repacking(model)
    quantisation.set_compute_dtype(model, dtype)
    patches.copy_quantised_queries(model)


def _as_trained(settings: ModelSettings, quantize: str | None, *, is_sharded: bool) -> ModelSettings:
    """Sets `quantize` to what an adapter was trained with, unless the user has set it."""
    if settings.quantize or not quantize:
        return settings
    if is_sharded:
        warn_once(
            f"The adapter was trained on {quantize} weights, which cannot be sharded, so its base is unquantised."
        )
        return settings
    quantisation.bitsandbytes_for(f"The adapter was trained on {quantize} weights, and loading those")
    warn_once(f"The adapter was trained on {quantize} weights, so its base is quantised again.")
    return settings.model_copy(update={"quantize": quantize})


def move_to(model: nn.Module, device: torch.device) -> None:
    with _explaining_lack_of_memory(device):
        model.to(device)


def _evaluation_dtype(precision: str, device: torch.device, config: Any) -> torch.dtype:
    """Returns the dtype that was asked for, or else the checkpoint's where the device computes well in it."""
    if device.type == "cpu":
        return torch.float32  # a CPU is slow at half precision outside matmuls, so only autocast uses it
    saved = getattr(config, "dtype", None) or torch.float32
    if precision == "auto" and not (saved == torch.bfloat16 and lacks_bf16(device)):
        return saved
    return HALF_DTYPES.get(resolve_precision(precision, device, config), torch.float32)


def weights_dtype(precision: str, config: Any, settings: ModelSettings, *, is_adapter: bool) -> torch.dtype:
    """Returns the dtype in which a model is loaded for training. Weights that are trained are always in fp32."""
    is_frozen = is_adapter or settings.lora or quantisation.bits_per_weight(config, settings.quantize)
    return HALF_DTYPES.get(precision, torch.float32) if is_frozen else torch.float32


def auto_class(config: Any) -> Any:
    """Returns the auto class that loads a checkpoint whole. `AutoModelForCausalLM` would leave out some towers."""
    if config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    causal_class = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    is_multimodal = config.model_type in modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    if is_multimodal and causal_class not in (config.architectures or ()):
        return AutoModelForMultimodalLM
    return AutoModelForCausalLM


def _warn_of_unquantised_experts(model_class: Any, config: Any, dtype: torch.dtype, settings: WeightsSettings) -> None:
    """Says how large the routed experts stay, before any weight is downloaded."""
    with _explaining_errors(config.name_or_path), torch.device("meta"):
        model = model_class.from_config(copy.deepcopy(config), trust_remote_code=settings.trust_remote_code)
    count = sum(weight.numel() for weight in introspect.fused_experts_of(model).values())
    if count:
        share = count / model.num_parameters()
        gigabytes = count * dtype.itemsize / 1e9
        warn(
            f"quantize does not apply to the routed experts, which are {share:.0%} of this model. "
            f"They stay in {8 * dtype.itemsize} bits, and take {gigabytes:,.3g} GB."
        )


def _load_config(name: str, settings: WeightsSettings) -> Any:
    base = adapters.adapter_base(name) or name
    with _explaining_errors(base):
        return AutoConfig.from_pretrained(base, trust_remote_code=settings.trust_remote_code)


@contextmanager
def _explaining_lack_of_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SteelyardError(
            f"model: its weights do not fit in the memory of {device_name(device)}. Set quantize to 4bit, and to "
            "train set lora too. To find settings that fit, run `steelyard plan`."
        ) from None


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and the tokenizers each have their exception classes
        if isinstance(error, SteelyardError) or is_out_of_memory(error):
            raise
        if "trust_remote_code" in str(error):
            problem = "needs code from its repository. If you trust that, set trust_remote_code."
        elif Path(name).exists():
            problem = f"cannot be loaded ({first_line(error)}). Give a folder that save_pretrained wrote."
        else:
            problem = (
                f"is not a folder, and the hub did not supply it ({first_line(error)}). "
                "Check the spelling; for a gated or private model, run `hf auth login`."
            )
        raise SteelyardError(f"model: {name!r} {problem}") from error


@contextmanager
def _explaining_adapter_errors(folder: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, SteelyardError) or is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:300]  # torch reports a shape mismatch on the second line
        raise SteelyardError(
            f"model: the adapter {folder} cannot be loaded ({reason}). Check that its files are complete, and that "
            "base_model_name_or_path in its adapter_config.json names the model that it was trained on."
        ) from error


def resolve_model_path(name: str) -> str:
    """Returns an absolute path for a folder, or for an adapter on the hub, which is downloaded. Other names stay."""
    folder = os.path.expanduser(name)  # noqa: PTH111
    if os.path.isdir(folder):  # noqa: PTH112
        return str(Path(folder).absolute())
    return adapters.downloaded_adapter(name) or name
