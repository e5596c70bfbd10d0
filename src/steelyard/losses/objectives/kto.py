"""`objective: kto`: Kahneman-Tversky optimisation (Ethayarajh et al. 2024), for answers that need not come in pairs.

With `r = sum(|w| * (log p - log p_ref))` over an answer, a chosen one's term is `sigmoid(-beta * (r - z))` and a
rejected one's `sigmoid(beta * (r - z))`. The baseline `z` is the mean `r` of the whole step's answers when each follows
a prompt other than its own, or 0 if that mean is negative. The other prompts are chosen before training, so the
baseline does not depend on how a step is split into micro-batches.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from steelyard.batching.targets import Targets
from steelyard.data.groups.ids import joined_columns, least_in_group
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.store.builder import examples_from
from steelyard.data.store.table import Examples, arrays_of, skipping, stats_of, with_column
from steelyard.errors import SteelyardError
from steelyard.example import ExampleArrays, Floats, Ints, Source
from steelyard.logging import refuse_unless_resuming
from steelyard.losses.answers import AnswerObjective, how_to_mark_bad_rows
from steelyard.losses.base import REFERENCE_LOGPROBS, Denominators, Score, with_logprobs
from steelyard.losses.terms import host_log_ratios, log_ratios, sums_at, tensor_like
from steelyard.settings.training import ObjectiveSettings

# The tokens of an example with another prompt put before its answer. For an encoder-decoder, only the other source.
_MISMATCHED = "mismatched_tokens"
_MISMATCHED_REFERENCE = "mismatched_reference_logprobs"  # the reference scores of the answer after that prompt
_PLACE = "An answer after another prompt, for kto's baseline,"


class KTO(AnswerObjective):
    used_settings = ("beta", "sft_weight", "negative_strength")
    skipped = ("context", "shared")  # unlike in DPO, the start that a bad answer shares with a good one does not cancel
    columns = (_MISMATCHED, _MISMATCHED_REFERENCE)
    metric_names = ("chosen_reward", "rejected_reward", "kto_baseline")

    @classmethod
    def uses_reference(cls, settings: ObjectiveSettings) -> bool:
        return True

    @classmethod
    def grouped(cls, joined: JoinedSets, settings: ObjectiveSettings, max_answers: int) -> Mapping[str, Examples]:
        """Keeps a row's examples together. An answer needs all its examples, and a pair can share its prompt."""
        if not joined.columns["negative"].any():
            problem = "objective: kto needs good and bad answers, and no row has a bad one."
            refuse_unless_resuming(SteelyardError(f"{problem} {how_to_mark_bad_rows(joined)}"))
        return joined.with_groups(least_in_group(joined.columns["row"], joined.columns["answer"]))

    @classmethod
    def prepare(cls, examples: Examples, reference_scores: Score) -> Examples:
        examples = with_column(examples, _MISMATCHED, _after_other_prompts(skipping(examples, ("context",))))
        mismatched = examples_from((_mismatched(arrays_of(examples, index)) for index in range(len(examples))), _PLACE)
        return with_logprobs(examples, _MISMATCHED_REFERENCE, reference_scores(mismatched))

    def __init__(self, examples: list[ExampleArrays], settings: ObjectiveSettings) -> None:
        self._prepared = examples
        # The mismatched tokens have another length than the example's own, so they must not reach the batches.
        for_batches = [
            example._replace(columns={REFERENCE_LOGPROBS: example.columns[REFERENCE_LOGPROBS]}) for example in examples
        ]
        super().__init__(for_batches, settings)

    def denominators(self) -> dict[str, float]:
        chosen = {example.answer for example in self.examples if (example.weights > 0).any()}
        rejected = {example.answer for example in self.examples if (example.weights < 0).any()}
        return super().denominators() | {"chosen": len(chosen), "rejected": len(rejected), "mismatched_log_ratio": 0.0}

    def measure(self, score: Score) -> dict[str, float]:
        logprobs = score(examples_from(map(_mismatched, self._prepared), _PLACE))
        total = 0.0
        for example, values in zip(self._prepared, logprobs, strict=True):
            weighted = example.weights != 0
            total += np.abs(example.weights[weighted]) @ (values - example.columns[_MISMATCHED_REFERENCE][weighted])
        return {"mismatched_log_ratio": float(total)}

    def loss(self, targets: Targets, log_odds: Tensor, denominators: Denominators) -> Tensor:
        answers, signs = self._answers(targets)
        ratios = sums_at(tensor_like(np.abs(targets.weight), log_odds) * log_ratios(targets, log_odds), answers)
        terms = (tensor_like(-self.settings.beta * signs, ratios) * (ratios - _baseline(denominators))).sigmoid()
        factors = np.where(signs > 0, 1.0, self.settings.negative_strength) / _num_answers(denominators)
        return (tensor_like(factors, terms) * terms).sum() + self.sft_loss(targets, log_odds, denominators)

    def metrics(self, targets: Targets, log_odds: Floats, denominators: Denominators) -> dict[str, float]:
        rewards = self.settings.beta * np.abs(targets.weight) * host_log_ratios(targets, log_odds)
        return {
            "chosen_reward": float(rewards[targets.weight > 0].sum()) / (denominators["chosen"] or 1),
            "rejected_reward": float(rewards[targets.weight < 0].sum()) / (denominators["rejected"] or 1),
            "kto_baseline": _baseline(denominators) * len(self._answers(targets)[0]) / _num_answers(denominators),
        }

    def _answers(self, targets: Targets) -> tuple[list[Ints], Floats]:
        """Returns each answer's targets, and its sign. A row with weights of both signs counts as two answers."""
        answer = np.array([example.answer for example in self.examples])[targets.example_index]
        keys = np.where(targets.weight > 0, 2 * answer + 1, 2 * answer)  # an odd key marks a chosen answer
        unique = np.unique(keys)
        signs = np.where(unique % 2 == 1, 1.0, -1.0)
        return [np.flatnonzero(keys == key) for key in unique], signs


def _num_answers(denominators: Denominators) -> float:
    return denominators["chosen"] + denominators["rejected"]


def _baseline(denominators: Denominators) -> float:
    return max(denominators["mismatched_log_ratio"] / _num_answers(denominators), 0.0)


def _other_prompts(examples: Examples, columns: Mapping[str, NDArray[Any]]) -> dict[int, Ints]:
    """Chooses for each prompt id the tokens of another prompt of the set, if the set has one."""
    prompts: dict[int, tuple[int, ...]] = {}
    for index in np.flatnonzero(columns["starts_answer"] & (columns["prompt_id"] != 0)).tolist():
        example = arrays_of(examples, index)
        tokens = example.source.tokens if example.source else example.tokens[: _first_target(example)]
        prompt = tuple(tokens.tolist())
        prompt_id = int(columns["prompt_id"][index])
        prompts[prompt_id] = min(prompts.get(prompt_id, prompt), prompt)
    # The prompts are sorted, so that the order of the rows does not matter. Neighbours are then alike, so each prompt
    # gets the one that is half of the list away.
    ordered = sorted(set(prompts.values()))
    half = len(ordered) // 2
    other = dict(zip(ordered, ordered[half:] + ordered[:half], strict=True))
    return {prompt_id: np.array(other[prompt], dtype=np.int32) for prompt_id, prompt in prompts.items()}


def _after_other_prompts(examples: Examples) -> list[Ints]:
    """Puts each example's answer after a prompt that is not its own, if the set has one."""
    columns = joined_columns([examples])
    others = _other_prompts(examples, columns)

    limit = stats_of(examples).max_length
    result = []
    for index, prompt_id in enumerate(columns["prompt_id"].tolist()):
        example = arrays_of(examples, index)
        if example.source:
            result.append(others.get(prompt_id, example.source.tokens))
        elif prompt_id in others:
            tokens = np.append(others[prompt_id], example.tokens[_first_target(example) :])
            result.append(tokens[-limit:] if limit else tokens)
        else:
            result.append(example.tokens)
    return result


def _first_target(example: ExampleArrays) -> int:
    return int(np.flatnonzero(example.weights)[0])


def _mismatched(example: ExampleArrays) -> ExampleArrays:
    """Returns the example's answer after the other prompt that `prepare` chose."""
    tokens = example.columns[_MISMATCHED]
    if example.source:
        return ExampleArrays(example.tokens, example.weights, Source.of(tokens))
    weights = example.weights[_first_target(example) :]
    return ExampleArrays(tokens, np.pad(weights, (len(tokens) - len(weights), 0)))


OBJECTIVE = KTO
