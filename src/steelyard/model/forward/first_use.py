"""Chooses a model's fast paths on first use, and again whenever the model, its kernels or its precision change."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Protocol, TypeVar

from torch import nn

from steelyard import compat
from steelyard.model import introspect
from steelyard.model.forward.kernel_check import check_kernels
from steelyard.model.forward.verify import cached, precision_in_use, probing
from steelyard.model.kernels import hub_kernels
from steelyard.settings.fast_paths import FAST_PATHS, is_on

Result = TypeVar("Result", covariant=True)
_IGNORED_CONFIG_KEYS = ("use_cache", "architectures", "dtype", "transformers_version")  # saving sets some of them


class Verified(Protocol[Result]):
    def __call__(self, model: nn.Module, precision: str = "auto") -> Result:
        """`precision` is the run's. With `auto`, the choice is for the autocast in which this is called, if any."""


def verified_once(choose: Callable[[nn.Module], Result]) -> Verified[Result]:
    """Decorates a function that chooses fast paths by running a model. The model's kernels are checked before it."""

    @wraps(choose)
    def cached_choice(model: nn.Module, precision: str = "auto") -> Result:
        introspect.transformer_of(model)  # raises if this is not a transformers model
        model = introspect.unwrap(model)
        in_use = precision_in_use(model, precision)
        check_kernels(model, in_use)

        def compute() -> Result:
            with probing(model, in_use):
                return choose(model)

        kernels = frozenset(hub_kernels.in_use(model).values())
        return cached(model, (choose, in_use, kernels), compute, _fingerprint(model))

    return cached_choice


def _fingerprint(model: nn.Module) -> Hashable:
    """Returns a value that changes with anything that a user may change and that would affect the fast paths."""
    transformer = introspect.transformer_of(model)
    head = introspect.lm_head_of(model)
    parameter = next(model.parameters())
    config = [item for item in vars(introspect.text_config(model)).items() if item[0] not in _IGNORED_CONFIG_KEYS]
    forward = compat.forward_before_accelerate(transformer) or vars(transformer).get("forward")
    return (
        repr(config),
        tuple(map(is_on, FAST_PATHS)),
        (parameter.dtype, parameter.device),
        (id(head), head is not None and introspect.is_plain_linear(head)),
        (id(forward), id(type(transformer).forward), compat.forward_hook_ids(transformer)),
    )
