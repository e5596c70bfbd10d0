"""Tries a kernel out, in the middle of whatever its first caller is doing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from steelyard.devices import own_random_state
from steelyard.errors import first_line
from steelyard.logging import warn_once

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
        own_random_state(device),
    ):
        yield
