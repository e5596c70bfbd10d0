"""Presents examples as a Trainer's datasets and batches."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch.utils.data import Dataset
from transformers import BatchEncoding

from steelyard.data.readers.mixture import named_sets
from steelyard.data.store.table import lengths_of
from steelyard.errors import SteelyardError
from steelyard.evals.sets import EvalSet, eval_set_from_training, prepare_eval_sets
from steelyard.example import Example, ExampleArrays
from steelyard.losses.selection import trains_questions
from steelyard.settings.training import TrainSettings
from steelyard.training.data.prompts import samples_its_data
from steelyard.training.data.reference import ReferenceScores, check_other_models
from steelyard.training.data.step_provider import Member
from steelyard.training.data.stream import rows_left_out
from steelyard.training.data.train_data import TrainData

DRAWS_NO_SAMPLES = "A trainer does not sample its data. Give it the rows of sy.sample, or use sy.train."


class TrainItems(Dataset[BatchEncoding]):
    """What the Trainer's sampler draws from. An item is one example, or one preference group."""

    def __init__(self, data: Any, tokenizer: Any, config: Any, settings: TrainSettings) -> None:
        if samples_its_data(data, settings):
            raise SteelyardError(f"train_dataset asks for samples. {DRAWS_NO_SAMPLES}")
        train_data = TrainData(data, None, tokenizer, config, settings, evaluates_later=True)
        self.stop_tokens = train_data.stop_tokens
        self.steps = train_data.steps
        self.labels = train_data.labels
        self.objective = settings.objective
        self._sets = dict(train_data.sets)
        self._encoded = train_data.encoded
        self.rows_left_out = sum(rows_left_out(self._encoded[name].examples, kept) for name, kept in self._sets.items())
        self._given = named_sets(data)
        self._tokenizer = tokenizer
        self._config = config
        self._groups = list(chain.from_iterable(train_data.steps.groups.values()))

    def __len__(self) -> int:
        if self._groups:
            return len(self._groups)
        return sum(map(len, self._sets.values()))

    def __getitem__(self, index: int) -> BatchEncoding:
        members = self._members(index)
        examples = [self._sets[name][member] for name, member in members]
        # Grouping by length reads input_ids from a BatchEncoding, and remove_unused_columns strips only a dict.
        return BatchEncoding({"input_ids": _tokens(examples), "examples": examples, "members": members})

    def count_longer(self, length: int) -> int:
        """Counts the examples that have more than `length` tokens."""
        return sum(int((lengths_of(examples) > length).sum()) for examples in self._sets.values())

    def with_arrays(self, index: int) -> BatchEncoding:
        """Returns an item whose `members` hold its examples' arrays, so that it can be used after this set is gone."""
        item = self[index]
        item["members"] = self.steps.read(item["members"])
        return item

    def arrays(self, draws: Sequence[Sequence[Member]]) -> list[ExampleArrays]:
        return self.steps.arrays(draws)

    def as_eval_sets(self, settings: TrainSettings) -> list[EvalSet]:
        """Makes the evaluation set `train`. If there are several training sets, each gives one named `NAME-train`."""
        eval_sets = []
        for name, examples in self._sets.items():
            eval_name = f"{name}-train" if len(self._sets) > 1 else "train"
            given = self._given[name]
            eval_set = eval_set_from_training(eval_name, examples, None, given, self._tokenizer, self._config, settings)
            eval_sets.append(eval_set)
        return eval_sets

    def check_other_models(self, eval_sets: list[EvalSet], settings: TrainSettings) -> None:
        check_other_models(self._sets, eval_sets, self._config, self._tokenizer, settings)

    def prepare(self, reference_scores: ReferenceScores, eval_sets: list[EvalSet]) -> None:
        """Adds the objective's columns to the sets that `steps` reads."""
        self.steps.sets = reference_scores.prepare(self._sets, eval_sets)

    def _members(self, index: int) -> list[Member]:
        if self._groups:
            return self._groups[index]
        for name, examples in self._sets.items():
            if index < len(examples):
                return [(name, index)]
            index -= len(examples)
        raise IndexError(index)


class EvalItems(Dataset[BatchEncoding]):
    """A loss set, or under the objective `choices` a set of questions, tokenised once."""

    def __init__(self, data: Any, tokenizer: Any, config: Any, settings: TrainSettings) -> None:
        eval_kind = "auto" if trains_questions(settings) else "loss"
        given = {"eval_dataset": {"data": data, "eval_kind": eval_kind}}
        self.eval_set: EvalSet = prepare_eval_sets(given, tokenizer, config, settings)[0]
        assert self.eval_set.evaluator is not None
        self._examples = self.eval_set.evaluator.examples

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> BatchEncoding:
        examples = [self._examples[index]]
        return BatchEncoding({"input_ids": _tokens(examples), "examples": examples})


def as_data(data: Any) -> Any:
    """Turns a trainer's items back into examples. Other data stays as it is."""
    if isinstance(data, TrainItems | EvalItems):
        return _examples_in(data[index] for index in range(len(data)))
    return data


def collate(items: Sequence[BatchEncoding]) -> dict[str, Any]:
    """Joins items into a batch of examples, which are packed only later.

    For each item, `sizes` counts its examples, and `members` says where they are in the training sets.
    """
    return {
        "examples": _examples_in(items),
        "sizes": [len(item["examples"]) for item in items],
        "members": [item.get("members") for item in items],
        "share": 1.0,
    }


def with_token_counts(batch: dict[str, Any]) -> dict[str, Any]:
    """Makes a batch in which the Trainer can count tokens and FLOPs."""
    tokens = torch.tensor([_tokens(batch["examples"])], dtype=torch.long)
    return batch | {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def without_repeats(batch: dict[str, Any], loader: Any, accelerator: Any) -> dict[str, Any]:
    """Removes the items that Accelerate repeats to fill an epoch's last batch. Call it just after drawing `batch`."""
    shard: Any = getattr(loader, "batch_sampler", None)
    sizes = batch["sizes"]
    if not getattr(shard, "even_batches", False) or not accelerator.gradient_state.end_of_dataloader:
        return batch
    items_in_epoch = len(getattr(shard.batch_sampler, "sampler", loader.dataset))
    remainder = items_in_epoch % (len(sizes) * shard.num_processes)  # the last batch's new items, on all ranks
    if shard.drop_last or not remainder:
        return batch
    kept = max(remainder - shard.process_index * len(sizes), 0)
    return {
        "examples": batch["examples"][: sum(sizes[:kept])],
        "sizes": sizes[:kept],
        "members": batch["members"][:kept],
    }


def _examples_in(items: Iterable[BatchEncoding]) -> list[Example]:
    return list(chain.from_iterable(item["examples"] for item in items))


def _tokens(examples: Sequence[Example]) -> list[int]:
    tokens: list[int] = []
    for example in examples:
        tokens.extend(example.source or ())
        tokens.extend(example.tokens)
    return tokens
