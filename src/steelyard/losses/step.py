"""The loss of one optimizer step, as a sum over micro-batches that share its denominators."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from steelyard.batching.layouts import Batch
from steelyard.batching.micro_batches import computed_tokens, micro_batches, whole_groups
from steelyard.batching.targets import Floats, Ints, ShiftedExample, summed_weight
from steelyard.data.groups import Contest, contests_in, inseparable
from steelyard.distributed.process_group import balanced
from steelyard.errors import SteelyardError
from steelyard.example import Example
from steelyard.logging import warn_once
from steelyard.losses import terms
from steelyard.model.fast_paths import fast_paths_for
from steelyard.model.forward import FastPaths, ForwardOutput, forward_batch
from steelyard.model.introspect import has_encoder
from steelyard.model.memory import check_rows
from steelyard.settings.training import ObjectiveSettings

MicroBatch = list[Batch]  # a micro-batch: forward passes that end in one backward pass


class Totals(NamedTuple):
    """A step's denominators. Those of several `StepLoss` objects add up, field by field."""

    weight: float  # sum(|w|) of the tokens that are not in a contest's wrong answer
    tokens: float  # their number
    contested: float  # the summed weights of the right answers that have a rival


class PartLoss(NamedTuple):
    loss: Tensor  # this part's share of the step's loss
    log_odds: Tensor  # [reads of its batches], detached


class StepLoss:
    """Some examples, checked and shifted for a model. A row's owner is its example's index."""

    def __init__(self, model: nn.Module, examples: Iterable[Example], settings: ObjectiveSettings) -> None:
        self.model, self.settings, self.paths = model, settings, fast_paths_for(model)
        examples = listed(examples)
        self.rows = shifted_rows(model, examples, self.paths)
        self.contests = contests_in(examples) if settings.negatives == "contrast" else []
        self._contest_of = {owner: contest for contest in self.contests for owner in (*contest.right, *contest.wrong)}
        # An answer weighs as much as its heaviest token.
        self._heaviest = {owner: float(np.abs(self.rows[owner].weight).max()) for owner in self._contest_of}
        rivals = {owner for contest in self.contests for owner in contest.wrong}
        counted = [row for row in self.rows if row.example_index not in rivals]
        contested = sum(self._heaviest[owner] for contest in self.contests for owner in contest.right)
        self.totals = Totals(summed_weight(counted), sum(len(row.target) for row in counted), contested)
        for owner, contest in self._contest_of.items():
            self.rows[owner] = self._whole_answer(examples[owner], owner, contest)
        if contested:
            check_rows(model, self.rows)

    def shares(self, count: int) -> list[list[list[ShiftedExample]]]:
        """For each of `count` processes, groups of rows that cost it about as many tokens as any other."""
        members = inseparable(len(self.rows), self.contests)
        groups = [[self.rows[owner] for owner in own] for own in members if len(self.rows[own[0]].target)]
        if count == 1:
            return [groups]
        costs = [computed_tokens(group, self.paths.packing) for group in groups]
        return [[groups[index] for index in share] for share in balanced(costs, count)]

    def parts(
        self, max_tokens: float = math.inf, groups: Sequence[Sequence[ShiftedExample]] | None = None
    ) -> list[MicroBatch]:
        """Micro-batches of one of the `shares`, or of all rows."""
        groups = self.shares(1)[0] if groups is None else groups
        if self.contests:
            return list(whole_groups(groups, self.paths.packing, max_tokens))
        rows = [row for group in groups for row in group]
        return [[batch] for batch in micro_batches(rows, self.paths.packing, max_tokens)]

    def __call__(self, part: MicroBatch, totals: Totals) -> PartLoss:
        """Runs the model. `totals` are those of the whole step."""
        # Dividing on the host, in float64, makes the scale of the weights irrelevant.
        signed = np.concatenate([batch.targets.weight for batch in part])
        owner = np.concatenate([batch.targets.example_index for batch in part])
        signed[(signed < 0) & np.isin(owner, list(self._contest_of))] = 0
        share = float(np.abs(signed).sum()) / totals.weight
        weight = signed / (totals.weight if self.settings.divide_by == "weight" else totals.tokens)
        weight = np.where(weight < 0, self.settings.negative_strength * weight, weight)
        needs_rows = self.settings.negatives != "tokens" and (weight < 0).any()
        if len(part) == 1 and not needs_rows and not self._contest_of.keys() & set(owner.tolist()):
            outputs = [forward_batch(self.model, part[0], self.paths, terms.by_token(part[0].targets, weight))]
            loss, log_odds = outputs[0].loss, outputs[0].log_odds
            assert loss is not None
        else:
            outputs = [forward_batch(self.model, batch, self.paths) for batch in part]
            log_odds = torch.cat([output.log_odds for output in outputs])
            loss = self._by_row(log_odds, weight, owner, totals)
        return PartLoss(_with_auxiliary(loss, outputs, share), log_odds.detach())

    def _by_row(self, log_odds: Tensor, weight: Floats, owner: Ints, totals: Totals) -> Tensor:
        loss = terms.likelihood(log_odds, np.maximum(weight, 0))
        runs = np.split(np.arange(len(owner)), np.flatnonzero(np.diff(owner)) + 1)
        reads_of = {int(owner[targets[0]]): targets for targets in runs}
        if negative := [own[weight[own] < 0] for own in reads_of.values() if (weight[own] < 0).any()]:
            loss = loss + terms.row_unlikelihood(log_odds, negative, np.maximum(-weight, 0))
        if answers := [owner for owner in reads_of if owner in self._contest_of]:
            heaviest = np.array([self._heaviest[owner] for owner in answers])
            prompt = np.array([self._contest_of[owner].right[0] for owner in answers])
            right = np.array([owner in self._contest_of[owner].right for owner in answers])
            rivalry = (prompt[:, None] == prompt) * right[:, None] * ~right * heaviest / heaviest[:, None]
            strength = self.settings.negative_strength * right * heaviest / totals.contested
            loss = loss + terms.contrast(log_odds, [reads_of[owner] for owner in answers], rivalry, strength)
        return loss

    def _whole_answer(self, example: Example, owner: int, contest: Contest) -> ShiftedExample:
        """The row with a read for every token after the prompt, each with its own weight, which may be 0."""
        everything = [0.0] * contest.start + [1.0] * (len(example.tokens) - contest.start)
        row = self.paths.packing.shift(replace(example, weights=everything), owner)
        return replace(row, weight=np.array(example.weights[contest.start :]))


def example_losses(parts: Sequence[MicroBatch], log_odds: Floats, count: int) -> Floats:
    """`[count, 2]`: each example's `sum(|w| * l)` over its positive tokens, and over its negative ones."""
    sums, targets = np.zeros((count, 2)), [batch.targets for part in parts for batch in part]
    if targets:
        weight, owner = (
            np.concatenate([own.weight for own in targets]),
            np.concatenate([own.example_index for own in targets]),
        )
        with np.errstate(invalid="ignore"):
            np.add.at(sums, (owner, (weight < 0).astype(int)), np.abs(weight) * terms.token_losses(log_odds, weight))
    return sums


def idle_loss(model: nn.Module) -> Tensor:
    """Zero, after a forward pass: a process that has no rows must keep step with those that have."""
    step = StepLoss(model, [Example([0, 0], [0.0, 1.0], [0, 0] if has_encoder(model) else None)], ObjectiveSettings())
    return 0 * step(step.parts()[0], step.totals).loss


def listed(examples: Iterable[Example]) -> list[Example]:
    if isinstance(examples, Example | str | dict):
        raise SteelyardError("Pass a list of examples, as sy.encode returns it.")
    examples = list(examples)
    for index, example in enumerate(examples):
        if not isinstance(example, Example):
            raise SteelyardError(
                f"Example {index} is a {type(example).__name__}, not an sy.Example. Pass rows through sy.encode."
            )
    return examples


def shifted_rows(model: nn.Module, examples: Sequence[Example], paths: FastPaths) -> list[ShiftedExample]:
    """The examples as `model` meets them, checked against its limits."""
    if any(example.source is None and example.weights and example.weights[0] for example in examples):
        warn_once("Nothing predicts an example's first token, so its weight counts as 0.")
    rows = [paths.packing.shift(example, index) for index, example in enumerate(examples)]
    check_rows(model, rows)
    return rows


def _with_auxiliary(loss: Tensor, outputs: Sequence[ForwardOutput], weight_share: float) -> Tensor:
    auxiliary = [output.auxiliary_loss.to(loss) for output in outputs if output.auxiliary_loss is not None]
    return loss + weight_share * torch.stack(auxiliary).mean() if auxiliary else loss
