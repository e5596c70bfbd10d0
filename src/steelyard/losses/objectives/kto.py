"""`objective: kto`: Kahneman-Tversky optimisation (Ethayarajh et al. 2024), for answers that need not come in pairs.

With `r = sum(|w| * (log p - log p_ref))` over an answer, a chosen one's term is `sigmoid(-beta * (r - z))` and a
rejected one's `sigmoid(beta * (r - z))`. The baseline `z` is the mean `r` of the whole step's answers when each follows
a prompt other than its own, and at least 0. That is chosen before training, so that no micro-batch changes it.
"""

from collections.abc import Mapping

import numpy as np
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
from steelyard.losses.base import REFERENCE, Denominators, Score, with_logprobs
from steelyard.losses.terms import host_log_ratios, log_ratios, sums_at, tensor_like
from steelyard.settings.training import ObjectiveSettings

# The answer after another prompt: all its tokens, or an encoder-decoder's other source. Then its reference values.
_MISMATCHED, _MISMATCHED_REFERENCE = "mismatched_tokens", "mismatched_reference_logprobs"
_PLACE = "An answer after another prompt, for kto's baseline,"


class KTO(AnswerObjective):
    used_settings = ("beta", "sft_weight", "negative_strength")
    skipped = ("context", "shared")  # no term cancels a start that a good answer has too
    columns = (_MISMATCHED, _MISMATCHED_REFERENCE)
    metric_names = ("chosen_reward", "rejected_reward", "kto_baseline")

    @classmethod
    def uses_reference(cls, settings: ObjectiveSettings) -> bool:
        return True

    @classmethod
    def grouped(cls, joined: JoinedSets, settings: ObjectiveSettings, max_answers: int) -> Mapping[str, Examples]:
        """Keeps a row's examples together: those of one answer must be, and those of a pair share their prompt."""
        if not joined.columns["negative"].any():
            problem = "objective: kto needs good and bad answers, and no row has a bad one."
            refuse_unless_resuming(SteelyardError(f"{problem} {how_to_mark_bad_rows(joined)}"))
        return joined.with_groups(least_in_group(joined.columns["row"], joined.columns["answer"]))

    @classmethod
    def prepare(cls, examples: Examples, reference: Score) -> Examples:
        examples = with_column(examples, _MISMATCHED, _after_other_prompts(skipping(examples, ("context",))))
        mismatched = examples_from((_mismatched(arrays_of(examples, index)) for index in range(len(examples))), _PLACE)
        return with_logprobs(examples, _MISMATCHED_REFERENCE, reference(mismatched))

    def __init__(self, examples: list[ExampleArrays], settings: ObjectiveSettings) -> None:
        self._prepared = examples
        super().__init__([each._replace(columns={REFERENCE: each.columns[REFERENCE]}) for each in examples], settings)

    def denominators(self) -> dict[str, float]:
        chosen = {example.answer for example in self.examples if (example.weights > 0).any()}
        rejected = {example.answer for example in self.examples if (example.weights < 0).any()}
        return super().denominators() | {"chosen": len(chosen), "rejected": len(rejected), "mismatched_log_ratio": 0.0}

    def measure(self, score: Score) -> dict[str, float]:
        total, logprobs = 0.0, score(examples_from(map(_mismatched, self._prepared), _PLACE))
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
        keys = 2 * answer + (targets.weight > 0)
        unique = np.unique(keys)
        return [np.flatnonzero(keys == key) for key in unique], 2.0 * (unique % 2) - 1


def _num_answers(denominators: Denominators) -> float:
    return denominators["chosen"] + denominators["rejected"]


def _baseline(denominators: Denominators) -> float:
    return max(denominators["mismatched_log_ratio"] / _num_answers(denominators), 0.0)


def _after_other_prompts(examples: Examples) -> list[Ints]:
    """Puts each example's answer after a prompt that is not its own, if the set has one."""
    columns = joined_columns([examples])
    prompts: dict[int, tuple[int, ...]] = {}
    for index in np.flatnonzero(columns["starts_answer"] & (columns["prompt_id"] != 0)).tolist():
        example = arrays_of(examples, index)
        tokens = example.source.tokens if example.source else example.tokens[: _first_target(example)]
        prompt = tuple(tokens.tolist())
        prompt_id = int(columns["prompt_id"][index])
        prompts[prompt_id] = min(prompts.get(prompt_id, prompt), prompt)
    # Sorted, so that the order of the rows does not matter. Neighbours are alike, so the other one is half-way round.
    ordered = sorted(set(prompts.values()))
    following = dict(zip(ordered, ordered[len(ordered) // 2 :] + ordered[: len(ordered) // 2], strict=True))
    others = {prompt_id: np.array(following[prompt], dtype=np.int32) for prompt_id, prompt in prompts.items()}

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
