"""Temporary patches of the user's model. This table lists them all; each is undone when its context ends.

| Patch                          | Where                                     | When                                    |
|--------------------------------|-------------------------------------------|-----------------------------------------|
| Train or eval mode             | `in_mode`                                 | Training, evaluation, verification      |
| fp32 master weights            | `fp32_masters`                            | `train`, a weighted `Trainer`           |
| Activation checkpointing       | `activation_checkpointing`                | `train`, if set or if memory runs out   |
| No dropout                     | `without_dropout`                         | Training with a reference model         |
| No autocast from Accelerate    | `without_accelerate_autocast`             | Verification; evaluation in a `Trainer` |
| Fused GELU                     | `fast_paths.faster_ops`                   | Training steps, evaluation, generation  |
| No casts of LoRA's inputs      | `fast_paths.faster_ops`                   | The same, in half precision             |
| Fused LoRA                     | `fast_paths.faster_ops`                   | The same, on a CPU                      |
| Linear layers for few tokens   | `fast_paths.faster_ops`                   | Generation on AMD's CPUs                |
| LED's attention and its mask   | `fast_paths.faster_ops`                   | Any of these, for LED                   |
| Compiled decoder layers        | `kernels.compiled.compiled_layers`        | `train` on a GPU                        |
| Hooks that replace the LM head | `passes.forward_batch`                    | Each forward pass                       |
| Masks that are not read back   | `padding.known_padding`                   | The same, on a GPU, in transformers     |
| Tree attention                 | `tree_attention.tree_inputs`              | Each forward pass on a prefix tree      |
| A larger `max_seq_length`      | `unsloth.allowing_length`                 | The same, under Unsloth                 |
| Convolutions and scans         | `tree_recurrence.TreeRecurrence.patched`  | The same, in a hybrid's Python module   |
| Last MLP only at targets       | `kernels.cpu_last_layer.only_at_targets`  | The same, on a CPU                      |
| Shared sources encoded once    | `encoder.seq2seq_inputs`                  | Each seq2seq forward pass               |
| T5's attention without padding | `cpu_packed_t5.replaced_attention`        | The same, and generation, on a CPU      |
| Logits only where needed       | `generation.decoders.DraftDecoder`        | Generation on a tree, or with drafts    |
| Each sequence's own positions  | `generation.seq2seq_drafts`               | Drafts with an encoder-decoder          |
| A hook that counts positions   | `generation.decoders.CausalDecoder`       | The prompts' forward pass               |
| Beams as queries               | `generation.decoders.SharedSourceDecoder` | Each step of a seq2seq beam search      |
| Progress hooks on the encoder  | `generation.decoders.Seq2SeqDecoder`      | The start of seq2seq generation         |
| Logits of the last position    | `training.output.negatives.measuring`     | Measuring what negatives did            |
| Stand-ins for a GPU's kernels  | `memory_trace.like_a_gpu`                 | Estimating memory, in torch's modules   |
| Hooks that inject values       | `probe.Probe`, `kernel_check`             | Verification                            |
| Generation settings set aside  | `saving.save`                             | Saving                                  |
| A `save_pretrained` of our own | `hf.output.saving.SavingMixin`            | A weighted `Trainer`'s `save_model`     |
| Noise on the embeddings        | `hf.options.neftune`                      | A `Trainer`'s steps, with NEFTune       |
| No second call of `train`      | `hf.options.staying_in_train_mode`        | A `Trainer`'s micro-batches             |
| Shards marked for loading      | `compat.before_weights_are_read`          | Loading under FSDP, in transformers     |
| Saving as an adapter           | `lora.save_pretrained`                    | Saving                                  |
| The config's weight tying      | `lora.resize_embeddings`                  | Adding tokens                           |

These changes are permanent: LoRA layers and added tokens (`lora.apply_lora`, `lora.link_to_adapter`), stop tokens
(`preparation.add_stop_tokens`), FSDP's shards (`fsdp.shard`), `quantisation.prevent_repacking`,
`preparation.cast_frozen_to_fp16`, `copy_quantised_queries`, and the removal of hub kernels that cannot be loaded or
fail verification (`hub_kernels.give_up`).
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from threading import Lock
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from steelyard import compat
from steelyard.devices import HALF_DTYPES, checkpoint_options, input_device
from steelyard.errors import SteelyardError
from steelyard.model import introspect
from steelyard.model.kernels import hub_kernels
from steelyard.model.loading.quantisation import prevent_repacking
from steelyard.model.structure import found_once

_COPIES_OUTPUT = "steelyard_copies_output"  # marks a hooked layer; `deepcopy` copies both the mark and the hook
_wrappers_lock = Lock()
_wrapper_users: Counter[tuple[ModuleType, str]] = Counter()


@contextmanager
def replaced_attribute(owner: object, name: str, value: Any) -> Iterator[None]:
    """Temporarily replaces an attribute that `owner` has."""
    original = getattr(owner, name)
    is_inherited = name not in vars(owner) and hasattr(type(owner), name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited and name in vars(owner):
            # If a bound method stayed on a module, copies of that module would still call the original.
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextmanager
def also_in_backward(model: nn.Module, patch: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Applies `patch()` now, and again whenever the backward pass recomputes a checkpointed layer that ran inside."""

    def checkpoint_patched(checkpoint: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        def patched(*args: Any, **kwargs: Any) -> Any:
            with patch():
                return layer(*args, **kwargs)

        return checkpoint(wraps(layer)(patched), *args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patch())
        for module in introspect.checkpointable_modules(model):
            for name in (compat.TRANSFORMERS_CHECKPOINT_FUNCTION, compat.TORCH_CHECKPOINT_FUNCTION):
                if name in vars(module):
                    checkpoint = partial(checkpoint_patched, vars(module)[name])
                    stack.enter_context(replaced_attribute(module, name, checkpoint))
        yield


@contextmanager
def shared_wrapper(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Temporarily routes a module's function through `wrapper(original, ...)`, until the last thread has left."""
    key = module, name
    with _wrappers_lock:
        if not _wrapper_users[key]:
            setattr(module, name, partial(wrapper, getattr(module, name)))
        wrapped = getattr(module, name)
        _wrapper_users[key] += 1
    try:
        yield
    finally:
        with _wrappers_lock:
            _wrapper_users[key] -= 1
            if not _wrapper_users[key]:
                setattr(module, name, wrapped.args[-1])


@contextmanager
def replaced_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Temporarily replaces each module's `forward` with the function that it maps to."""
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, forward in forwards.items():
            if vars(module).get("forward") is forward:  # a change of mode lets hub kernels remove or replace it
                del vars(module)["forward"]


@contextmanager
def in_mode(model: nn.Module, *, training: bool, keep_kernels: bool = False) -> Iterator[None]:
    """Temporarily sets train or eval mode. Each module gets back the mode that it had."""
    modes = [(module, module.training) for module in model.modules()]
    prevent_repacking(model)
    if training:
        copy_quantised_queries(model)
    if keep_kernels:
        for module, _ in modes:
            module.training = training
    else:
        hub_kernels.set_mode(model, training=training)
    try:
        yield
    finally:
        # transformers swaps hub kernels only in `model.train`, and the kernels for inference have no backward pass.
        for module, mode in modes:
            if isinstance(module, PreTrainedModel) and module.training != mode and not keep_kernels:
                hub_kernels.set_mode(module, training=mode)
        for module, mode in modes:
            module.training = mode


def copy_quantised_queries(model: nn.Module) -> None:
    """Permanently makes LED's quantised query layers return a copy of their output.

    transformers scales the queries in place, which autograd forbids for the view that bitsandbytes returns.
    """
    for module in model.modules():
        if type(module).__name__ != "LEDEncoderSelfAttention":
            continue
        for name in ("query", "query_global"):
            layer = getattr(module, name)
            layer = getattr(layer, "base_layer", layer)  # an adapter may be removed later
            if type(layer).__module__.startswith("bitsandbytes") and _COPIES_OUTPUT not in vars(layer):
                vars(layer)[_COPIES_OUTPUT] = True
                layer.register_forward_hook(_copy_for_autograd)


def _copy_for_autograd(_layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
    return output.clone() if output.requires_grad else output


@contextmanager
def without_dropout(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Temporarily sets every dropout rate to 0. Eval mode would also turn activation checkpointing off."""
    rates = _dropout_rates(model) if enabled else []
    with ExitStack() as stack:
        for module, name in rates:
            stack.enter_context(replaced_attribute(module, name, 0.0))
        yield


@found_once
def _dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns each module that holds a dropout rate, with the name of that attribute."""
    rates = []
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = name == "p" if isinstance(module, nn.Dropout) else "drop" in name
            if is_rate and isinstance(value, float):
                rates.append((module, name))
    return rates


@contextmanager
def without_lora_casts(model: nn.Module) -> Iterator[None]:
    """Temporarily keeps PEFT from casting each LoRA layer's input to fp32 where autocast would cast it back."""
    # DoRA takes the norms of a weight in the dtype of its input, so its casts do matter.
    layers = [vars(layer) for layer in introspect.lora_layers(model) if not vars(layer).get("lora_variant")]
    patched = [attributes for attributes in layers if compat.LORA_CAST_METHOD not in attributes]
    for attributes in patched:
        attributes[compat.LORA_CAST_METHOD] = _cast_outside_autocast
    try:
        yield
    finally:
        for attributes in patched:
            del attributes[compat.LORA_CAST_METHOD]


def _cast_outside_autocast(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    # PEFT's own switch would also reach the layers around which a model turns autocast off, such as routers.
    if x is None or (torch.is_autocast_enabled(x.device.type) and dtype != torch.float64):
        return x
    return x.to(dtype)


@contextmanager
def without_accelerate_autocast(model: nn.Module) -> Iterator[None]:
    """Temporarily removes the autocast in which Accelerate wraps `forward`. Its rounding would look like a mismatch."""
    model = introspect.unwrap(model)
    forward = compat.forward_before_accelerate(model)
    if forward is None:
        yield
        return
    with replaced_attribute(model, "forward", forward):
        yield


@contextmanager
def fp32_masters(model: nn.Module, precision: str, *, permanent: bool = False) -> Iterator[None]:
    """Holds trained weights in fp32, since small updates vanish in half precision. An fp32 run casts frozen ones too.

    Afterwards they are cast back only if some other weights are still in half precision, and never if `permanent`.
    """
    half = [p for p in model.parameters() if p.dtype in HALF_DTYPES.values() and type(p) is nn.Parameter]
    upcast = [(p, p.dtype) for p in half if p.requires_grad or precision == "fp32"]
    for parameter, _ in upcast:
        parameter.grad = None
        parameter.data = parameter.data.float()
    try:
        yield
    finally:
        if len(upcast) < len(half) and not permanent:
            for parameter, dtype in upcast:
                parameter.grad = None
                parameter.data = parameter.data.to(dtype)


@contextmanager
def activation_checkpointing(model: nn.Module, enabled: bool) -> Iterator[None]:
    """Temporarily turns activation checkpointing on, unless the user already has."""
    transformer = introspect.transformer_of(model)
    if not enabled or introspect.is_checkpointed(model):
        yield
        return
    if not introspect.can_checkpoint(model):
        raise SteelyardError(f"activation_checkpointing: {type(transformer).__name__} has none. Turn it off.")
    # The methods were renamed between the supported versions of transformers.
    kind = "activation" if hasattr(transformer, "activation_checkpointing_enable") else "gradient"
    getattr(transformer, f"{kind}_checkpointing_enable")(checkpoint_options(input_device(model)))
    try:
        yield
    finally:
        getattr(transformer, f"{kind}_checkpointing_disable")()
        transformer.disable_input_require_grads()
