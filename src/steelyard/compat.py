"""Every use of a private name of torch, transformers, Accelerate or PEFT. Look here first when an upgrade breaks."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn.attention.varlen import varlen_attn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# The attributes in which a module keeps its activation checkpointing function.
TRANSFORMERS_CHECKPOINT_FUNCTION = "_gradient_checkpointing_func"
TORCH_CHECKPOINT_FUNCTION = "checkpoint_fn"


# torch: modules and autograd


def child(module: nn.Module, name: str) -> nn.Module | None:
    """Returns a direct submodule. `getattr` on a wrapper would also find those of the module that it wraps."""
    return module._modules.get(name)


def direct_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    return module._parameters


def is_persistent_buffer(module: nn.Module, name: str) -> bool:
    """Whether the module's buffer `name` is a part of its state dict."""
    return name not in module._non_persistent_buffers_set


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def forward_hook_ids(module: nn.Module) -> tuple[int, ...]:
    return tuple(module._forward_hooks)


def backward_retains_graph() -> bool:
    """Whether the backward pass that is running was called with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def fake_tensor_mode() -> AbstractContextManager[Any]:
    """Returns a context whose new tensors have no memory. They may be mixed with real ones, inside it and after it."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def fake_result(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """Returns the output of the experts' grouped matmul on fake tensors, or None for any other call.

    torch's own fake version of that operator accepts only bf16.
    """
    if operator is not torch.ops.aten._grouped_mm.default or not is_fake(args[0]) or args[0].ndim != 2:
        return None
    left, right = args[:2]
    if right.ndim == 3:
        return left.new_empty(len(left), right.shape[-1])
    group_offsets = args[2] if len(args) > 2 else kwargs["offs"]
    return left.new_empty(len(group_offsets), len(left), right.shape[-1])


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """Hides the traceback that torch logs, besides raising, when an operator refuses fake tensors."""
    logger = logging.getLogger(FakeTensor.__module__)
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def fsdp_policy(module: Any) -> Any:
    """Returns a sharded module's `MixedPrecisionPolicy`."""
    return module._get_fsdp_state()._mp_policy


def set_group_timeout(group: Any, timeout: timedelta) -> None:
    # The public function is new in torch 2.14, where the private one warns.
    set_timeout = getattr(torch.distributed, "set_timeout", None) or torch.distributed.distributed_c10d._set_pg_timeout
    set_timeout(timeout, group)


# torch: kernels

# In torch 2.11, grouped-query attention is always allowed, and the argument `enable_gqa` does not exist.
VARLEN_GQA: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def scale_in_place(tensors: list[Tensor], factor: float) -> None:
    """Multiplies all tensors by `factor`, with few kernel launches."""
    torch._foreach_mul_(tensors, factor)


def onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


# torch.compile


def uncompiled(model: nn.Module) -> nn.Module:
    """Returns the module inside `torch.compile(module)`, and any other module as it is."""
    inner = child(model, "_orig_mod")
    return model if inner is None else inner


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.mark_dynamic(tensor, dim)


def dynamo_config(**settings: Any) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(**settings)


def dynamo_error() -> type[Exception]:
    """Returns the base class of the compiler's errors. It is a function because the compiler is slow to import."""
    return torch._dynamo.exc.TorchDynamoException


# transformers


def from_config(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    """Builds a model of the class `kind` from a config. Only the auto classes have a public method for this."""
    return kind._from_config(config, dtype=dtype)


LED_MASK_FUNCTION = "_prepare_4d_attention_mask_inverted"  # in modeling_led: (mask, dtype, tgt_len)


@contextmanager
def before_weights_are_read(prepare: Callable[[Any, list[str]], None]) -> Iterator[None]:
    """Temporarily makes `from_pretrained` call `prepare` with the model on the meta device.

    `prepare` also gets the name patterns of the weights that transformers rearranges as it loads them. Stacking the
    experts' tensors does not count as rearranging.
    """
    from transformers import PreTrainedModel

    original = vars(PreTrainedModel)["_load_pretrained_model"]

    def load(model: Any, state_dict: Any, files: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        stacking: tuple[list[str], ...] = ([], ["MergeModulelist"], ["MergeModulelist", "Concatenate"])
        rearranged = []
        for conversion in config.weight_mapping or ():
            if _operation_names(conversion) not in stacking:
                rearranged.extend(conversion.target_patterns)
        prepare(model, rearranged)
        return original.__func__(model, state_dict, files, config, *args, **kwargs)

    PreTrainedModel._load_pretrained_model = staticmethod(load)
    try:
        yield
    finally:
        PreTrainedModel._load_pretrained_model = original


def _operation_names(conversion: Any) -> list[str]:
    """Names the steps by which transformers converts a checkpoint's tensor as it loads it."""
    return [type(step).__name__ for step in getattr(conversion, "operations", ())]


def checkpoints_reentrantly(model: nn.Module) -> bool:
    """Whether some layer is checkpointed in a way that may run a backward pass of its own."""
    layers = (module for module in model.modules() if getattr(module, "gradient_checkpointing", False))
    functions = (getattr(layer, TRANSFORMERS_CHECKPOINT_FUNCTION, None) for layer in layers)
    return any(getattr(function, "keywords", {}).get("use_reentrant") is not False for function in functions)


def can_replace_attention(transformer: Any) -> bool:
    return transformer._can_set_attn_implementation()


@contextmanager
def attention_implementation(configs: Sequence[Any], name: str) -> Iterator[None]:
    """Temporarily sets these configs' attention function. The public setter would overwrite their sub-configs' too."""
    originals = [config._attn_implementation for config in configs]
    for config in configs:
        config._attn_implementation_internal = name
    try:
        yield
    finally:
        for config, original in zip(configs, originals, strict=True):
            config._attn_implementation_internal = original


def block_class_names(transformer: Any) -> Sequence[str]:
    """Returns the classes of the blocks that must not be split over devices."""
    return transformer._no_split_modules or ()


def loads_hub_kernels_by_default() -> bool:
    """Whether `from_pretrained` would turn hub kernels on. Older versions do not, and USE_HUB_KERNELS can forbid it."""
    from transformers import PreTrainedModel
    from transformers.integrations import hub_kernels

    return hasattr(PreTrainedModel, "reset_kernels") and hub_kernels._kernels_enabled()


def kernel_functions(module: nn.Module) -> list[nn.Module]:
    """Returns the holders of a module's functions that a hub kernel can replace. `modules()` does not reach them."""
    return list(vars(module).get("_kernel_funcs", {}).values())


HUB_KERNEL_MARK = "_kernel_repo"  # the attribute of a module whose `forward` is a hub kernel
# The functions of `masking_utils` that read a padding mask, their first argument, to see whether it can be left out.
MASK_SHORTCUTS = ("_ignore_causal_mask_sdpa", "_ignore_bidirectional_mask_sdpa")


def commit_hash(config: Any) -> str | None:
    """Returns the revision of the hub repository that a config was loaded from."""
    return getattr(config, "_commit_hash", None)


def always_in_fp32(transformer: Any) -> Sequence[str]:
    """Returns parts of the names of the weights that transformers never loads in half precision."""
    return list(transformer._keep_in_fp32_modules_strict or ())


def legacy_generation_settings(config: Any) -> dict[str, Any]:
    """Returns generation settings that are set on a model's config, as in older recipes. transformers ignores them."""
    return {name: getattr(config, name) for name in config._get_generation_parameters()}


def forward_without_checkpointing(layer: nn.Module) -> Callable[..., Any]:
    """Returns the layer class's `forward` without the wrapper in which later versions of transformers checkpoint."""
    forward: Any = type(layer).forward
    while forward.__code__.co_name == "forward_with_checkpointing":
        forward = forward.__wrapped__
    return forward


def drop_mxfp4_unpacking(transformer: nn.Module) -> None:
    """Keeps `save_pretrained` from reversing the unpacking of MXFP4, which loses the experts in transformers 5.17."""
    if conversions := vars(transformer).get("_weight_conversions"):
        conversions[:] = [each for each in conversions if "Mxfp4Dequantize" not in _operation_names(each)]


# Accelerate and PEFT


LORA_CAST_METHOD = "_cast_input_dtype"  # of PEFT's layers: (x, dtype)


def forward_attribute(module: nn.Module) -> str:
    """Names the attribute that holds a module's computation. With a `device_map`, `forward` only moves its inputs."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def accelerate_precision(model: nn.Module) -> str | None:
    """Returns the mixed precision in which Accelerate has wrapped the model's `forward`, if it has."""
    from accelerate.state import AcceleratorState

    if not forward_before_accelerate(model):
        return None
    return AcceleratorState._shared_state.get("_mixed_precision")


def forward_before_accelerate(model: nn.Module) -> Callable[..., Any] | None:
    """Returns the `forward` that Accelerate has wrapped in autocast, if it has."""
    return vars(model).get("_original_forward")


@contextmanager
def saving_as_adapter(transformer: Any) -> Iterator[None]:
    """Temporarily makes a transformers model's `save_pretrained` write only the layers that PEFT put into it."""
    original = transformer._hf_peft_config_loaded
    transformer._hf_peft_config_loaded = True
    try:
        yield
    finally:
        transformer._hf_peft_config_loaded = original
