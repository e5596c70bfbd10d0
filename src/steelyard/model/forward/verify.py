"""Verifies a fast path against the plain path. Every fast path goes through here before its first use.

A check is a function that raises `Mismatch` if its fast path is wrong, and `find_mismatch` runs a check. Two helpers
build on that: `verify_kernel` for single operations, and `verify_model_path` for paths through a whole model.
`first_use.verified_once` remembers the outcome for a model.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from steelyard import compat
from steelyard.device_memory import is_out_of_memory
from steelyard.devices import HALF_DTYPES, fork_rng, fp32_matmul_dtype, input_device
from steelyard.distributed import fsdp
from steelyard.errors import first_line
from steelyard.logging import CachedResult, warn_once
from steelyard.model import introspect, patches
from steelyard.model.loading.quantisation import quantisation_of

Result = TypeVar("Result")

# The relative error that rounding may cause in a model's outputs.
TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# A kernel's check covers its gradients too, which are long sums.
KERNEL_TOLERANCE = TOLERANCE | {torch.float32: 1e-4}
# A compiled layer rounds less often than a plain one, and its gradients pass through many roundings.
LAYER_TOLERANCE = 0.1
LAYER_GRADIENT_FLOOR = 0.01
# A GPU's scans, and so any hub kernel, may multiply in TF32 or half precision, whatever the inputs are.
SCAN_TOLERANCE = {torch.float64: 1e-2, torch.float32: 1e-2, torch.float16: 2e-2, torch.bfloat16: 5e-2}

# Only a cache: a module that is missing, such as a copy, is verified again with the same outcome.
_outcomes: WeakKeyDictionary[nn.Module, dict[Hashable, tuple[Hashable, CachedResult[object]]]] = WeakKeyDictionary()


class Mismatch(NotImplementedError):
    """A fast path does not give this model's results. The message says why, and becomes a part of a warning."""


def find_mismatch(check: Callable[[], object]) -> str | None:
    """Runs `check`, and returns why it failed, or None if it passed."""
    try:
        check()
    except Mismatch as mismatch:
        return str(mismatch)
    except Exception as error:  # model code, a driver, a compiler or a missing package may raise anything
        if is_out_of_memory(error):
            raise
        return f"the fast path fails with {type(error).__name__}: {first_line(error)}"
    return None


def assert_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float, floor: float = 0.0) -> None:
    """Raises `Mismatch` unless each tensor's relative error is within `tolerance`.

    The error is relative to the tensor's norm, or to `floor` times the largest tensor's norm if that is more.
    """
    errors = torch.stack([(a.float() - e.float()).norm() for a, e in zip(actual, expected, strict=True)])
    norms = torch.stack([e.float().norm() for e in expected])
    if not (errors <= tolerance * norms.clamp_min(floor * norms.max())).all():
        raise Mismatch("the fast path's results differ from the plain path's")


@contextmanager
def with_gradients(device: torch.device) -> Iterator[None]:
    """Lets a check compute gradients and draw random numbers, even in the middle of a forward pass."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        # A checkpointed layer must save the same tensors both times that it runs, so it may not see the check's.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        fork_rng(device),
    ):
        yield


def verify_kernel(name: str, check: Callable[[], object], device: torch.device) -> bool:
    """Runs `check` with gradients, and warns if it fails."""
    with with_gradients(device):
        mismatch = find_mismatch(check)
    if mismatch:
        warn_once(f"Going without {name}, which is slower ({mismatch}).")
    return not mismatch


def cached(module: nn.Module, name: Hashable, compute: Callable[[], Result], version: Hashable = None) -> Result:
    """Calls `compute` once for each module, name and version. A later run repeats its warnings."""
    outcomes = _outcomes.setdefault(module, {})
    # A sharded model is never verified again, because one rank cannot do that without the others.
    is_stale = name in outcomes and outcomes[name][0] != version and not fsdp.is_sharded(module)
    if name not in outcomes or is_stale:
        outcomes[name] = version, CachedResult(compute)
    _, outcome = outcomes[name]
    return outcome.get()  # type: ignore[return-value]


class Precision(NamedTuple):
    """The settings that decide a model's rounding, besides its weights. Each combination is verified separately."""

    autocast: torch.dtype | None
    fp32_matmuls: torch.dtype  # coarser with TF32


def precision_in_use(model: nn.Module, precision: str = "auto") -> Precision:
    """Returns the dtypes in which a run computes. Unless it is in half precision, the caller's autocast applies."""
    device = input_device(model)
    autocast = HALF_DTYPES.get(precision) or HALF_DTYPES.get(compat.accelerate_precision(model) or "")
    if autocast is None and torch.is_autocast_enabled(device.type):
        autocast = torch.get_autocast_dtype(device.type)
    return Precision(autocast, fp32_matmul_dtype(device))


@contextmanager
def probing(model: nn.Module, precision: Precision) -> Iterator[None]:
    """Lets the model run on made-up inputs, as in eval mode, without changing its modes or the random state.

    It keeps the hub kernels of the mode that it is in, since those are what the caller is about to run.
    """
    device = input_device(model)
    with (
        torch.no_grad(),
        # Casts that were cached here would outlive the check in a caller's autocast.
        torch.autocast(device.type, precision.autocast, enabled=precision.autocast is not None, cache_enabled=False),
        fork_rng(device),
        patches.without_accelerate_autocast(model),
        patches.in_mode(model, training=False, keep_kernels=True),
    ):
        yield


def find_model_mismatch(model: nn.Module, check: Callable[[], object]) -> str | None:
    """Calls `find_mismatch` in the precision that `probing` has set. A model with fp32 weights is checked in fp32 too.

    Both are needed. Some kernels run only in half precision, but its rounding may hide a fault that fp32 would show.
    """
    device = input_device(model)

    def check_in_fp32() -> None:
        try:
            with torch.autocast(device.type, enabled=False):
                check()
        except Exception as error:  # the run will not compute in fp32, so a kernel may refuse that
            if isinstance(error, Mismatch) or is_out_of_memory(error):
                raise
            fsdp.recover_from_error(model)

    mismatch = find_mismatch(check)
    if not mismatch and torch.is_autocast_enabled(device.type) and _weight_dtypes(model) == {torch.float32}:
        mismatch = find_mismatch(check_in_fp32)
    if mismatch:
        fsdp.recover_from_error(model)
    return mismatch


def verify_model_path(model: nn.Module, check: Callable[[], object], *, otherwise: str) -> bool:
    """Runs `check` on a model. If it fails, a warning gives the reason, and `otherwise` says what happens instead."""
    mismatch = find_model_mismatch(model, check)
    if mismatch:
        name = type(introspect.transformer_of(model)).__name__
        warn_once(f"{name}: {mismatch}, so {otherwise}.")
    return not mismatch


def model_tolerance(model: nn.Module) -> float:
    """Returns the tolerance of the coarsest dtype in which the model computes now."""
    dtypes = _weight_dtypes(model)
    precision = precision_in_use(model)
    if torch.float32 in dtypes:
        dtypes.add(precision.fp32_matmuls)
    if precision.autocast and dtypes != {torch.float64}:  # autocast does not affect fp64
        dtypes.add(precision.autocast)
    return max(TOLERANCE.get(dtype, 0.0) for dtype in dtypes)


def _weight_dtypes(model: nn.Module) -> set[torch.dtype]:
    """Returns the dtypes of the weights, with those that FSDP gathers them in and that 4-bit layers compute in."""
    dtypes: list[object] = [parameter.dtype for parameter in model.parameters()]
    dtypes += [fsdp.compute_dtype(model), *(vars(module).get("compute_dtype") for module in model.modules())]
    return {dtype for dtype in dtypes if isinstance(dtype, torch.dtype)}


def assert_same_logprobs(
    model: nn.Module, actual: Tensor, expected: Tensor, largest_logit: Tensor, message: str
) -> None:
    """Raises `Mismatch` if any row of the matrix is off by more than rounding error, which grows with the logits."""
    tolerance = model_tolerance(model)
    if tolerance >= TOLERANCE[torch.float16] and not _rounds_by_batch(model):
        tolerance /= 3  # about one rounding of the largest logit; real models are off by under a third of that
    error = (actual - expected).abs().mean(dim=-1).max()
    if not error <= tolerance * (expected.abs().mean() + largest_logit):  # written so that a NaN fails
        raise Mismatch(message)


def assert_unaffected(model: nn.Module, change: Tensor, scale: Tensor, message: str) -> None:
    """Raises `Mismatch` if results depend on tokens that they must not attend to.

    `change` is the effect of editing such tokens. `scale` is the effect of editing tokens that they do attend to.
    Half precision rounds so much that a leak can hide in a comparison with the plain path. It cannot hide here,
    because two passes of the same shape round in the same way.
    """
    share = 0.05 if _rounds_by_batch(model) else 0.001
    if not change.abs().mean() <= share * scale.abs().mean():
        raise Mismatch(message)


def _rounds_by_batch(model: nn.Module) -> bool:
    """Whether a token's rounding depends on the other tokens, as with experts or the outliers of 8-bit layers."""
    return introspect.has_experts(model) or quantisation_of(model) == "8bit"
