"""Tries a kernel out, in the middle of whatever its first caller is doing."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from steelyard.devices import HALF_DTYPES, fork_rng, input_device, is_out_of_memory
from steelyard.distributed import fsdp
from steelyard.errors import first_line
from steelyard.logging import Remembered, warn_once
from steelyard.model import introspect, patches

# The mean error that rounding may cause in log-odds, as a share of their size.
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_IDLE_KEYS = ("use_cache", "architectures", "dtype", "transformers_version")  # saving sets some of them
Choice = TypeVar("Choice")
# The error that rounding may cause in one operation's result, as a share of its norm.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def proves(kernel: str, agrees: Callable[[], bool], device: torch.device) -> bool:
    """Whether `agrees()` holds and raises nothing. If not, says that `kernel` is left out."""
    try:
        with _apart(device):
            if agrees():
                return True
        fault = "its results differ from the plain path's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a driver, a compiler or a missing package may raise anything
        fault = f"{type(error).__name__}: {first_line(error)}"
    warn_once(f"Going without {kernel}, which is slower ({fault}).")
    return False


def close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float, floor: float = 0.0) -> bool:
    """Whether each error is within `tolerance` of its tensor's norm, or of `floor` times the largest norm."""
    errors = torch.stack([(a.float() - e.float()).norm() for a, e in zip(actual, expected, strict=True)])
    norms = torch.stack([e.float().norm() for e in expected])
    return bool((errors <= tolerance * norms.clamp_min(floor * norms.max())).all())


@contextmanager
def _apart(device: torch.device) -> Iterator[None]:
    # A checkpointed layer must save the same tensors both times that it runs, so it may not see the trial's.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        fork_rng(device),
    ):
        yield


def checked_once(choose: Callable[[nn.Module], Choice]) -> Callable[[nn.Module], Choice]:
    """Runs `choose` without a trace on first use with a model, and again if that changes."""
    choices: WeakKeyDictionary[nn.Module, tuple[Hashable, Remembered[Choice]]] = WeakKeyDictionary()

    @wraps(choose)
    def chosen(model: nn.Module) -> Choice:
        introspect.transformer_of(model)
        model = introspect.unwrap(model)
        signature = _signature_of(model)
        # Processes that share a model must not check it one without the other.
        if model not in choices or (choices[model][0] != signature and not fsdp.is_sharded(model)):
            with probing(model):
                choices[model] = signature, Remembered(lambda: choose(model))
        return choices[model][1].get()

    return chosen


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Inside, the model can be run on made-up tokens without a trace."""
    device = input_device(model)
    # Masters in fp32 beside frozen weights in half precision run only under autocast.
    dtypes = {parameter.dtype for parameter in model.parameters()}
    half = next((dtype for dtype in HALF_DTYPES.values() if dtype in dtypes and torch.float32 in dtypes), None)
    with (
        torch.no_grad(),
        torch.autocast(device.type, half, enabled=half is not None),
        fork_rng(device),
        patches.without_accelerate_autocast(model),
        patches.in_mode(model, training=False),
    ):
        yield


def rounding_tolerance(model: nn.Module) -> float:
    dtypes = {parameter.dtype for parameter in model.parameters()}
    dtypes |= {getattr(module, "compute_dtype", None) or torch.float64 for module in model.modules()}  # 4-bit layers
    if input_device(model).type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)
    return max(_TOLERANCE.get(dtype, 0.0) for dtype in dtypes)


def _signature_of(model: nn.Module) -> Hashable:
    """Whatever a user may change on a model that would change its route."""
    transformer, head = introspect.transformer_of(model), introspect.lm_head_of(model)
    parameter, own = next(model.parameters()), vars(transformer)
    return (
        repr([item for item in vars(introspect.text_config(model)).items() if item[0] not in _IDLE_KEYS]),
        (parameter.dtype, parameter.device),
        (id(head), head is not None and introspect.is_plain_linear(head)),
        (
            id(own.get("_original_forward") or own.get("forward")),
            id(type(transformer).forward),
            *transformer._forward_hooks,
        ),
    )


def fault_of(check: Callable[[], None]) -> str | None:
    """Why a shortcut fails its check. Model code that meets a shortcut may raise anything."""
    try:
        check()
    except NotImplementedError as refusal:
        return first_line(refusal)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"a shortcut fails in it ({type(error).__name__}: {first_line(error)})"
    return None
