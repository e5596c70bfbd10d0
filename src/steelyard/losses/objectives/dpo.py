"""`objective: dpo`: direct preference optimisation (Rafailov et al. 2023), with a weight on each token's log-ratio.

A pair's term is `-logsigmoid(beta * sum(w * (log p - log p_ref)))` over both answers, whose weights have opposite
signs. The tokens that both begin with are left out: with equal weights they would cancel.
"""

from collections.abc import Mapping

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.data.groups.ids import any_in_group
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.groups.pairs import Pair, check_group_sizes, pair_groups, pairs_of, wins
from steelyard.data.store.table import Examples, columns_of, scaled_by, select, stats_of
from steelyard.errors import SteelyardError, counted
from steelyard.example import ExampleArrays, Floats, Ints
from steelyard.logging import warn
from steelyard.losses.answers import AnswerObjective, how_to_mark_bad_rows
from steelyard.losses.base import Denominators
from steelyard.losses.terms import host_log_ratios, log_ratios, sums_at, tensor_like
from steelyard.settings.training import ObjectiveSettings


class DPO(AnswerObjective):
    used_settings = ("beta", "sft_weight")
    skipped = ("context",)
    metric_names = ("reward_acc", "reward_margin", "chosen_reward", "rejected_reward")

    @classmethod
    def uses_reference(cls, settings: ObjectiveSettings) -> bool:
        return True

    @classmethod
    def reweighted(cls, examples: Examples) -> Examples:
        """Sets all weights of a pair to 0 if one of its answers is empty or cut off."""
        examples = super().reweighted(examples)
        columns = columns_of(examples)
        is_empty = ~any_in_group(columns["top_weight"], columns["answer"])
        is_lost = any_in_group(is_empty, columns["row"])
        if not is_lost.any():
            return examples
        return scaled_by(examples, np.where(is_lost, 0.0, 1.0))

    @classmethod
    def grouped(cls, joined: JoinedSets, settings: ObjectiveSettings, max_answers: int) -> Mapping[str, Examples]:
        group_ids = pair_groups(joined)
        columns = joined.columns
        unpaired = group_ids < 0
        is_negative = columns["negative"] > 0

        # A rejected answer is lost if it had a better answer, which was left out for being too long or empty.
        dropped: list[int] = []
        for examples in joined.sets.values():
            dropped.extend(stats_of(examples).dropped_prompts)
        had_better = (columns["reward_group"] >= 0) | np.isin(columns["prompt_id"], np.array(dropped, dtype=np.uint64))
        is_lost = unpaired & is_negative & had_better
        is_alone = unpaired & ~is_lost
        if (is_alone & is_negative).any():
            rows = _describe_rows(joined, is_alone & is_negative)
            raise SteelyardError(
                "objective: dpo compares a rejected answer with a chosen one to the same prompt, and there is none "
                f"for {rows}. Set objective to kto, which needs no pairs. Chats that differ before "
                "their last reply make a pair as chosen and rejected."
            )
        if unpaired.all():
            remedy = "Raise max_length." if dropped else how_to_mark_bad_rows(joined)
            raise SteelyardError(f"objective: dpo needs pairs, and no row has a rejected answer. {remedy}")
        check_group_sizes(joined, group_ids, max_answers, "dpo", "Set objective to kto")

        if is_lost.any():
            warn(f"Left out {_describe_rows(joined, is_lost)} whose better answers are empty or too long.")
        if is_alone.any() and not settings.sft_weight:
            rows = _describe_rows(joined, is_alone)
            outcome = "only anchor acts on them" if settings.anchor else "they are left out"
            warn(f"There is no rejected answer for {rows}, so {outcome}. To train on them, set sft_weight.")

        sets = joined.with_groups(group_ids)
        left_out = is_lost if settings.sft_weight or settings.anchor else unpaired
        for name, flags in joined.split(left_out).items():
            if flags.all():
                raise SteelyardError(
                    f"objective: dpo finds no pair in {name}. Set sft_weight to train it, or remove it."
                )
            sets[name] = select(sets[name], ~flags)
        return sets

    def __init__(self, examples: list[ExampleArrays], settings: ObjectiveSettings) -> None:
        super().__init__(examples, settings)
        self.pairs = pairs_of(examples)

    def denominators(self) -> dict[str, float]:
        return super().denominators() | {"pairs": len(self.pairs)}

    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        loss = self.sft_loss(targets, log_odds, denominators)
        spans = dict(targets.by_example())
        pairs = self._pairs_in(spans)
        if not pairs:
            return loss
        rewards = tensor_like(self.settings.beta * targets.weight, log_odds) * log_ratios(targets, log_odds)
        margins = sums_at(rewards, [_unshared_targets(pair, spans) for pair in pairs])  # [pairs]
        return loss - F.logsigmoid(margins).sum() / denominators["pairs"]

    def metrics(self, targets: Targets, log_odds: Floats, denominators: Denominators) -> dict[str, float]:
        rewards = self.settings.beta * targets.weight * host_log_ratios(targets, log_odds)
        by_example = {index: rewards[span] for index, span in targets.by_example()}
        totals = np.zeros(len(self.metric_names))
        for pair in self._pairs_in(by_example):
            chosen = sum(by_example[index].sum() for index in pair.chosen)
            rejected = sum(by_example[index].sum() for index in pair.rejected)
            margin = pair.margin(by_example)
            totals += (wins(margin), margin, chosen, -rejected)  # in the order of `metric_names`
        means = totals / (denominators["pairs"] or 1)
        return dict(zip(self.metric_names, means.tolist(), strict=True))

    def _pairs_in(self, examples: Mapping[int, object]) -> list[Pair]:
        return [pair for pair in self.pairs if pair.chosen[0] in examples]


def _unshared_targets(pair: Pair, spans: Mapping[int, slice]) -> Ints:
    """Returns the indices of a pair's targets, without those that both answers begin with."""
    parts = [np.arange(spans[index].start + count, spans[index].stop) for index, count in pair.shared.items()]
    return np.concatenate(parts)


def _describe_rows(joined: JoinedSets, flags: NDArray[np.bool_]) -> str:
    """Counts the rows of the flagged examples, and names the first, for a message."""
    rows = counted(len(np.unique(joined.columns["row"][flags])), "row")
    return f"{rows} (the first: {joined.place(int(flags.argmax()))})"


OBJECTIVE = DPO
