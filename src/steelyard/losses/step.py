"""Computes the loss of one optimizer step, as a sum over micro-batches that share its denominators."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from steelyard.batching.layouts import Batch, ShiftedExamples
from steelyard.batching.micro_batches import computed_tokens, micro_batches, whole_groups
from steelyard.batching.targets import ShiftedExample, Targets
from steelyard.data.groups.ids import group_members
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.groups.linking import with_inferred_prompts_linked
from steelyard.data.scores.stored import TEACHER
from steelyard.data.store.builder import examples_from
from steelyard.data.store.table import Examples, as_stored
from steelyard.data.tokens.inference import inferred
from steelyard.distributed.process_group import Ranks, split_by_cost
from steelyard.errors import SteelyardError
from steelyard.example import Example, ExampleArrays, Floats, as_arrays
from steelyard.logging import warn_once
from steelyard.losses import terms
from steelyard.losses.base import REFERENCE_LOGPROBS, Denominators, Score, token_denominators
from steelyard.losses.divergence import DEFAULT_ENTRIES, REFERENCE_ENTRIES, Divergence, stand_in_entries
from steelyard.losses.selection import objective_class
from steelyard.model.forward.fast_paths import fast_paths_for
from steelyard.model.forward.passes import FastPaths, ForwardOutput, forward_batch
from steelyard.model.head.running import HeadRequest
from steelyard.model.introspect import has_encoder
from steelyard.model.memory import check_examples
from steelyard.settings.training import ObjectiveSettings

# The forward passes that end in one backward pass. There are several only if a group's examples must run one by one.
MicroBatch = list[Batch]


class MicroBatchLoss(NamedTuple):
    loss: Tensor  # its share of the step's loss
    log_odds: Tensor  # [targets], detached
    anchor_kl: Tensor  # detached; its share of the step's value, of shape [1], or empty without an anchor


class StepLoss:
    """Splits a step's examples into micro-batches, and computes the objective's loss on each.

    Attributes:
        shifted: The examples, shifted so that each position has the token that it predicts.
        groups: The shifted examples, in lists that must each stay in one micro-batch.
        denominators: Sums over these examples. If a step spans ranks or calls, add them up for `__call__`.
    """

    def __init__(
        self,
        model: nn.Module,
        examples: list[ExampleArrays],
        settings: ObjectiveSettings,
        paths: FastPaths | None = None,
        *,
        precision: str = "auto",
    ) -> None:
        """Pass `paths` only for a model without weights. They are not verified, and the examples get columns of zeros.

        `precision` names the autocast in which the loss will be computed. It is not needed if this object is created
        inside that autocast too.
        """
        objective = objective_class(settings)
        if paths is not None:
            examples = [_with_stand_ins(example, objective.columns, settings) for example in examples]
        self.model = model
        self.paths = paths or fast_paths_for(model, precision)
        self.objective = objective(examples, settings)
        self.denominators = self.objective.denominators()
        self._examples = examples
        self._anchor = settings.anchor
        if self._anchor:
            self.denominators["anchor_weight"] = token_denominators(examples)["weight"]
        self.shifted = shifted_examples(model, self.objective.examples, self.paths)
        self.groups: list[list[ShiftedExample]] = []
        for members in group_members(examples):
            group = [self.shifted[index] for index in members]
            if len(group[0].target):
                self.groups.append(group)

    def measure(self, score: Score) -> None:
        """Adds the denominators that need a forward pass. `score` runs the model as it is before the step."""
        self.denominators |= self.objective.measure(score)

    def metrics(
        self, micro_batches: Sequence[MicroBatch], log_odds: Floats, anchor_kl: float, denominators: Denominators
    ) -> dict[str, float]:
        """Returns these micro-batches' share of each of the step's metrics. Without micro-batches, all are 0."""
        metrics = dict.fromkeys(self.objective.metric_names, 0.0)
        if micro_batches and metrics:
            targets = targets_of(chain.from_iterable(micro_batches))
            with np.errstate(invalid="ignore", over="ignore"):
                metrics |= self.objective.metrics(targets, log_odds, denominators)
        if self._anchor:
            metrics["anchor_kl"] = anchor_kl
        return metrics

    def groups_of_rank(self, rank: int, world_size: int) -> list[list[ShiftedExample]]:
        """Returns one rank's groups of examples, which cost about as many tokens as any other rank's."""
        if world_size == 1:
            return self.groups
        costs = [computed_tokens(group, self.paths.packing) for group in self.groups]
        return [self.groups[index] for index in split_by_cost(costs, world_size)[rank]]

    def micro_batches(
        self, max_tokens: float = math.inf, groups: Sequence[ShiftedExamples] | None = None
    ) -> list[MicroBatch]:
        """Collates `groups`, by default all, into micro-batches of about `max_tokens` at most."""
        if groups is None:
            groups = self.groups
        if any(len(group) > 1 for group in self.groups):
            return list(whole_groups(groups, self.paths.packing, max_tokens))
        examples = list(chain.from_iterable(groups))
        return [[batch] for batch in micro_batches(examples, self.paths.packing, max_tokens)]

    def __call__(self, micro_batch: MicroBatch, denominators: Denominators) -> MicroBatchLoss:
        """Runs the forward pass. `denominators` are those of the whole step, on all ranks."""
        objective = self.objective
        targets = targets_of(micro_batch)
        request = self._head_request(targets, denominators, can_fuse=len(micro_batch) == 1)
        divergences = objective.divergences(denominators)
        if self._anchor:
            divergences.append(Divergence(REFERENCE_ENTRIES, self._examples, denominators["anchor_weight"]))
        outputs = [self._forward(batch, request, divergences) for batch in micro_batch]

        log_odds = torch.cat([output.log_odds for output in outputs])
        extras: dict[str, Any] = {}
        for name in outputs[0].extras:
            extras[name] = torch.cat([output.extras[name] for output in outputs])
        loss = outputs[0].loss  # the LM head has computed it, if it is fused
        if loss is None:
            with_extras = targets
            if objective.readout:
                with_extras = replace(targets, columns={**targets.columns, **extras})
            loss = objective.loss(with_extras, log_odds, denominators)
        anchor_kl = log_odds.detach()[:0]
        for divergence in divergences:
            value = extras[divergence.name].sum()
            if divergence.name == REFERENCE_ENTRIES:
                anchor_kl = value.detach()[None]
                value = self._anchor * value
            loss = loss + value

        # A mixture of experts' load-balancing loss counts by this micro-batch's share of the weight.
        auxiliary = [output.auxiliary_loss.to(loss) for output in outputs if output.auxiliary_loss is not None]
        if auxiliary:
            share = float(np.abs(objective.token_weights(targets)).sum()) / denominators["weight"]
            loss = loss + share * torch.stack(auxiliary).mean()
        return MicroBatchLoss(loss, log_odds.detach(), anchor_kl)

    def _head_request(self, targets: Targets, denominators: Denominators, *, can_fuse: bool) -> HeadRequest:
        """Asks the LM head for the loss itself where that can be fused into it, and otherwise for the log-odds."""
        objective = self.objective
        if can_fuse:
            weights = objective.fused_weights(targets, denominators)
            if weights is not None:
                return HeadRequest(terms.fused_token_loss(targets, weights, objective.positive_loss))
        return HeadRequest(readout=objective.readout, is_soft_only=objective.uses_teacher)

    def _forward(self, batch: Batch, request: HeadRequest, divergences: list[Divergence]) -> ForwardOutput:
        """Runs one forward pass. Each divergence's value is put into `extras` under its name, with the shape `[1]`."""
        soft_losses = {}
        constants = {}
        for divergence in divergences:
            soft_loss, constant = divergence.on(batch.targets, self.shifted)
            soft_losses[divergence.name] = soft_loss
            constants[divergence.name] = constant
        output = forward_batch(self.model, batch, self.paths, replace(request, soft_losses=soft_losses))
        values = {name: (output.extras[name] + constant)[None] for name, constant in constants.items()}
        return output._replace(extras={**output.extras, **values})


def _with_stand_ins(example: ExampleArrays, columns: Sequence[str], settings: ObjectiveSettings) -> ExampleArrays:
    """Gives an example placeholders for the scores of the reference model and of the teacher."""
    entries = stand_in_entries(example, settings.top_logprobs or DEFAULT_ENTRIES)
    return example._replace(
        columns=dict.fromkeys((REFERENCE_LOGPROBS, *columns), np.zeros(len(example.tokens))),
        entries={TEACHER: entries, REFERENCE_ENTRIES: entries, **example.entries},
    )


def targets_of(batches: Iterable[Batch]) -> Targets:
    return Targets.joined([batch.targets for batch in batches])


def example_indices(micro_batch: MicroBatch) -> list[int]:
    indices: set[int] = set()
    for batch in micro_batch:
        indices.update(batch.targets.example_index.tolist())
    return sorted(indices)


def dummy_loss(model: nn.Module) -> Tensor:
    """Runs a tiny forward pass and returns 0, so that a rank without examples joins the other ranks' collectives."""
    source = [0, 0] if has_encoder(model) else None
    example = Example([0, 0], [0.0, 1.0], source)
    step = StepLoss(model, [as_arrays(example)], ObjectiveSettings())
    return 0 * step(step.micro_batches()[0], step.denominators).loss


def num_dummy_micro_batches(micro_batches: Sequence[MicroBatch], ranks: Ranks) -> int:
    """Counts the dummy micro-batches that this rank must add, since FSDP needs the same number on every rank."""
    by_rank = ranks.all_gather([len(micro_batch) for micro_batch in micro_batches])
    if any(forward_passes > 1 for forward_passes in chain.from_iterable(by_rank)):
        raise SteelyardError("parallel: fsdp cannot compare answers that this model has to run one by one. Use ddp.")
    return max(map(len, by_rank)) - len(micro_batches)


def checked_examples(examples: Iterable[Example]) -> list[ExampleArrays]:
    """Checks the examples that a user passes, and converts them to arrays."""
    if isinstance(examples, Example | str | dict):
        raise SteelyardError("Pass a list of examples, as sy.encode returns it.")
    arrays = []
    for index, example in enumerate(examples):
        if not isinstance(example, Example):
            raise SteelyardError(
                f"Example {index} is a {type(example).__name__}, not an sy.Example. Pass rows through sy.encode."
            )
        # Without a tokenizer, the last token is taken for the EOS.
        stored = as_stored(example, ())
        tokenized = stored.example if stored else inferred(example, example.tokens[-1:])
        arrays.append(as_arrays(example)._replace(is_wholly_bad=tokenized.is_wholly_bad))
        if example.weights and arrays[-1].weights[0] != example.weights[0]:
            warn_once("Nothing predicts an example's first token, so its weight counts as 0.")
    return arrays


def grouped_examples(examples: Iterable[Example], settings: ObjectiveSettings) -> list[ExampleArrays]:
    """Checks the examples of a step that has no training set behind it, and finds the objective's groups in it."""
    objective = objective_class(settings)
    if not objective.compares_answers:
        return checked_examples(examples)
    if isinstance(examples, Examples):
        joined = JoinedSets({"": examples})
    else:
        joined = JoinedSets({"": examples_from(checked_examples(examples), "An example")})
        joined = with_inferred_prompts_linked(joined)
    groups = objective.group_ids(joined)
    assert groups is not None
    return [example._replace(group=group) for example, group in zip(joined, groups.tolist(), strict=True)]


def shifted_examples(model: nn.Module, examples: Sequence[ExampleArrays], paths: FastPaths) -> list[ShiftedExample]:
    """Shifts examples for a model, and checks them against its limits."""
    shifted = [paths.packing.shift(example, index) for index, example in enumerate(examples)]
    check_examples(model, shifted)
    return shifted
