"""`objective: distill`: the KL divergence from a teacher at each weighted position, times the position's weight."""

from collections.abc import Mapping

from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.scores.stored import TEACHER
from steelyard.data.store.table import Examples
from steelyard.errors import SteelyardError
from steelyard.losses.base import Denominators, Objective
from steelyard.losses.divergence import Divergence
from steelyard.settings.training import ObjectiveSettings


class Distillation(Objective):
    used_settings = ("divide_by", "sft_weight", "teacher")
    uses_teacher = True

    @classmethod
    def grouped(cls, joined: JoinedSets, settings: ObjectiveSettings, max_answers: int) -> Mapping[str, Examples]:
        if (is_negative := joined.columns["negative"] > 0).any():
            raise SteelyardError(
                f"objective: distill follows the teacher, so it cannot push text down, and "
                f"{joined.place(int(is_negative.argmax()))} has a negative weight. Leave the bad answers out."
            )
        return joined.sets

    def divergences(self, denominators: Denominators) -> list[Divergence]:
        denominator = denominators[self.settings.divide_by]
        return [Divergence(TEACHER, self.examples, denominator, self.settings.sft_weight)]

    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        """The divergence is all of the loss."""
        return log_odds.new_zeros(())


OBJECTIVE = Distillation
