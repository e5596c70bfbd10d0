"""`objective=function`: a user's loss, with one value for each weighted token."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.data.store.schema import MASKS
from steelyard.devices import to_device
from steelyard.errors import SteelyardError
from steelyard.example import ExampleArrays
from steelyard.losses.base import REFERENCE_LOGPROBS, Denominators, Objective
from steelyard.losses.terms import tensor_like
from steelyard.model.head import readouts
from steelyard.settings.functions import name_of
from steelyard.settings.training import ObjectiveSettings


@dataclass(frozen=True)
class LossTargets:
    """The weighted tokens of a micro-batch, as a custom objective gets them. An example is never split.

    Attributes:
        logprobs: `[targets]`, each token's log-probability. It is differentiable.
        weights: `[targets]`, each token's full signed weight. A bad answer has it on all its tokens, including EOS.
        shared: `[targets]`, true where a bad answer is still identical to a good one.
        syntax: `[targets]`, true on a bad answer's EOS, and on what its chat template adds. The default objective
            skips these tokens and the shared ones.
        example: `[targets]`, the index of each token's example in the step.
        reference_logprobs: `[targets]`, each token's log-probability under the reference model. They are computed
            if the function's code names them, or if `reference_model` is set.
        entropy: `[targets]`, of the model's whole distribution at each token, in nats. It is differentiable, and is
            computed if the function's code names it.
    """

    logprobs: Tensor
    weights: Tensor
    shared: Tensor
    syntax: Tensor
    example: Tensor
    _reference_logprobs: Tensor | None
    _entropy: Tensor | None

    @property
    def entropy(self) -> Tensor:
        if self._entropy is None:
            raise SteelyardError(
                "objective: the function reads entropy, which was not computed since its code does not name it. "
                "Write targets.entropy in the function itself."
            )
        return self._entropy

    @property
    def reference_logprobs(self) -> Tensor:
        if self._reference_logprobs is None:
            raise SteelyardError(
                "objective: the function reads reference_logprobs, which were not computed since its code does not "
                "name them. Set reference_model, which may be the model itself."
            )
        return self._reference_logprobs


class CustomLoss(Objective):
    """Calls the user's function, which must be imported already: see `with_imported_objective`."""

    used_settings = ("divide_by",)
    skipped = ()
    columns = MASKS

    @classmethod
    def uses_reference(cls, settings: ObjectiveSettings) -> bool:
        """Tells whether the function asks for the reference pass, which costs a third of an epoch."""
        return settings.reference_model is not None or REFERENCE_LOGPROBS in _names_in(settings.objective, set())

    def __init__(self, examples: list[ExampleArrays], settings: ObjectiveSettings) -> None:
        super().__init__(examples, settings)
        if reads_entropy(settings.objective):
            self.readout = readouts.entropy

    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        values = self.settings.objective(_loss_targets(targets, log_odds))
        name = name_of(self.settings.objective)
        if not isinstance(values, Tensor) or values.shape != log_odds.shape:
            given = f"a {type(values).__name__}"
            if isinstance(values, Tensor):
                given = f"the shape {list(values.shape)}"
            raise SteelyardError(
                f"objective: {name} returned {given}. Return a tensor with one value for each token, like "
                "targets.logprobs, and take no sum or mean: Steelyard divides by the whole step's weight."
            )
        if torch.is_grad_enabled() and not values.requires_grad:
            raise SteelyardError(f"objective: {name} gives no gradient. Compute its result from targets.logprobs.")
        return values.sum() / denominators[self.settings.divide_by]


def _loss_targets(targets: Targets, log_odds: Tensor) -> LossTargets:
    reference_logprobs = None
    if REFERENCE_LOGPROBS in targets.columns:
        reference_logprobs = tensor_like(targets.columns[REFERENCE_LOGPROBS], log_odds)
    entropy: Any = targets.columns.get("entropy")
    return LossTargets(
        logprobs=F.logsigmoid(log_odds),
        weights=tensor_like(targets.weight, log_odds),
        shared=to_device(targets.columns["shared"] != 0, log_odds.device),
        syntax=to_device(targets.columns["syntax"] != 0, log_odds.device),
        example=to_device(targets.example_index, log_odds.device),
        _reference_logprobs=reference_logprobs,
        _entropy=entropy,
    )


def reads_entropy(function: Any) -> bool:
    return "entropy" in _names_in(function, set())


def _names_in(function: Any, seen: set[int]) -> Iterator[str]:
    """Yields the names that a function's code uses, and those of the functions that it calls by name."""
    if id(function) in seen:
        return
    seen.add(id(function))
    if isinstance(function, partial):
        callees = [function.func]
    elif inspect.isfunction(function):
        names = list(_names_in_code(function.__code__))
        yield from names
        values = [function.__globals__.get(name) for name in names]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is not bound yet
                values.append(cell.cell_contents)
        callees = [value for value in values if inspect.isfunction(value) or isinstance(value, partial)]
    else:  # a method, or an object that is called
        candidates = [getattr(function, "__func__", None)]
        candidates += [getattr(type(function), name, None) for name in ("forward", "__call__")]
        callees = [each for each in candidates if inspect.isfunction(each)]
    for callee in callees:
        yield from _names_in(callee, seen)


def _names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):  # comprehensions and nested functions
        yield from _names_in_code(inner)
