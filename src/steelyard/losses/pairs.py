"""The base of the objectives that compare a chosen answer with a rejected one."""

from collections.abc import Container, Mapping

import numpy as np
from numpy.typing import NDArray

from steelyard.data.groups.ids import any_in_group
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.groups.pairs import Pair, check_group_sizes, pair_groups, pairs_of
from steelyard.data.store.table import Examples, columns_of, scaled_by, select, stats_of
from steelyard.errors import SteelyardError, counted
from steelyard.example import ExampleArrays
from steelyard.logging import warn
from steelyard.losses.answers import AnswerObjective, how_to_mark_bad_rows
from steelyard.settings.training import ObjectiveSettings


class PairObjective(AnswerObjective):
    """Pairs the answers, refuses data without pairs, and keeps each pair in one micro-batch.

    In `loss`, sum over the pairs that `pairs_in` returns, and divide by `denominators["pairs"]`.
    """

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
                f"objective: {settings.objective} compares a rejected answer with a chosen one to the same prompt, "
                f"and there is none for {rows}. Set objective to kto, which needs no pairs. To pair two chats "
                "that differ before their last reply, put them in one row, as chosen and rejected."
            )
        if unpaired.all():
            remedy = "Raise max_length." if dropped else how_to_mark_bad_rows(joined)
            raise SteelyardError(
                f"objective: {settings.objective} needs pairs, and no row has a rejected answer. {remedy}"
            )
        check_group_sizes(joined, group_ids, max_answers, str(settings.objective), "Set objective to kto")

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
                    f"objective: {settings.objective} finds no pair in {name}. "
                    "Set sft_weight to train it, or remove it."
                )
            sets[name] = select(sets[name], ~flags)
        return sets

    def __init__(self, examples: list[ExampleArrays], settings: ObjectiveSettings) -> None:
        super().__init__(examples, settings)
        self.pairs = pairs_of(examples)

    def denominators(self) -> dict[str, float]:
        return super().denominators() | {"pairs": len(self.pairs)}

    def pairs_in(self, example_indices: Container[int]) -> list[Pair]:
        """Returns the pairs of the micro-batch that has these examples."""
        return [pair for pair in self.pairs if pair.chosen[0] in example_indices]


def _describe_rows(joined: JoinedSets, flags: NDArray[np.bool_]) -> str:
    """Counts the rows of the flagged examples, and names the first, for a message."""
    rows = counted(len(np.unique(joined.columns["row"][flags])), "row")
    return f"{rows} (the first: {joined.place(int(flags.argmax()))})"
