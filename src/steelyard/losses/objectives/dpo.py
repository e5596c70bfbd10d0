"""`objective: dpo`: direct preference optimisation (Rafailov et al. 2023), with a weight on each token's log-ratio.

A pair's term is `-logsigmoid(beta * sum(w * (log p - log p_ref)))` over both answers, whose weights have opposite
signs. The tokens that both begin with are left out: with equal weights they would cancel.
"""

from collections.abc import Mapping

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.data.groups.ids import any_in_group
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.groups.pairs import Pair, check_group_sizes, pair_groups, pairs_of, wins
from steelyard.data.store.table import Examples, columns_of, scaled_by, select, stats_of
from steelyard.errors import SteelyardError, counted
from steelyard.example import ExampleArrays, Floats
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
        """A pair of which one answer is empty or cut off loses all weight."""
        examples = super().reweighted(examples)
        columns = columns_of(examples)
        is_empty = ~any_in_group(columns["top_weight"], columns["answer"])
        is_lost = any_in_group(is_empty, columns["row"])
        return scaled_by(examples, np.where(is_lost, 0.0, 1.0)) if is_lost.any() else examples

    @classmethod
    def grouped(cls, joined: JoinedSets, settings: ObjectiveSettings, max_answers: int) -> Mapping[str, Examples]:
        group_ids, columns = pair_groups(joined), joined.columns
        unpaired = group_ids < 0

        def described(flags: np.ndarray) -> str:
            rows = counted(len(np.unique(columns["row"][flags])), "row")
            return f"{rows} (the first: {joined.place(int(flags.argmax()))})"

        # There was a better answer, which was then too long or empty.
        dropped = [prompt_id for each in joined.sets.values() for prompt_id in stats_of(each).dropped_prompts]
        had_better = (columns["reward_group"] >= 0) | np.isin(columns["prompt_id"], np.array(dropped, dtype=np.uint64))
        is_lost = unpaired & (columns["negative"] > 0) & had_better
        if (rejected := unpaired & (columns["negative"] > 0) & ~is_lost).any():
            raise SteelyardError(
                "objective: dpo compares a rejected answer with a chosen one to the same prompt, and there is none "
                f"for {described(rejected)}. Set objective to kto, which needs no pairs. Chats that differ before "
                "their last reply make a pair as chosen and rejected."
            )
        if unpaired.all():
            remedy = "Raise max_length." if dropped else how_to_mark_bad_rows(joined)
            raise SteelyardError(f"objective: dpo needs pairs, and no row has a rejected answer. {remedy}")
        check_group_sizes(joined, group_ids, max_answers, "dpo", "Set objective to kto")
        sets = joined.with_groups(group_ids)
        if is_lost.any():
            warn(f"Left out {described(is_lost)} whose better answers are empty or too long.")
        left_out = is_lost if settings.sft_weight or settings.anchor else unpaired
        if (alone := unpaired & ~is_lost).any() and not settings.sft_weight:
            fate = "only anchor acts on them" if settings.anchor else "they are left out"
            warn(f"There is no rejected answer for {described(alone)}, so {fate}. To train on them, set sft_weight.")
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
        loss, spans = self.sft_loss(targets, log_odds, denominators), dict(targets.by_example())
        if pairs := self._pairs_in(spans):
            rewards = tensor_like(self.settings.beta * targets.weight, log_odds) * log_ratios(targets, log_odds)
            indices = [
                np.concatenate([np.arange(spans[i].start + count, spans[i].stop) for i, count in pair.shared.items()])
                for pair in pairs
            ]
            loss = loss - F.logsigmoid(sums_at(rewards, indices)).sum() / denominators["pairs"]
        return loss

    def metrics(self, targets: Targets, log_odds: Floats, denominators: Denominators) -> dict[str, float]:
        rewards = self.settings.beta * targets.weight * host_log_ratios(targets, log_odds)
        by_example = {index: rewards[span] for index, span in targets.by_example()}
        totals = np.zeros(len(self.metric_names))
        for pair in self._pairs_in(by_example):
            chosen, rejected = (sum(by_example[i].sum() for i in answer) for answer in (pair.chosen, pair.rejected))
            margin = pair.margin(by_example)
            totals += wins(margin), margin, chosen, -rejected
        return dict(zip(self.metric_names, (totals / (denominators["pairs"] or 1)).tolist(), strict=True))

    def _pairs_in(self, examples: Mapping[int, object]) -> list[Pair]:
        return [pair for pair in self.pairs if pair.chosen[0] in examples]


OBJECTIVE = DPO
