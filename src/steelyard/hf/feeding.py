"""Presents examples as a Trainer's datasets and batches."""

from collections.abc import Sequence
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
from steelyard.training.data.reference import Reference, check_other_models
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
        self.stop_tokens, self.steps, self._sets = train_data.stop_tokens, train_data.steps, dict(train_data.sets)
        self.labels, self.objective = train_data.labels, settings.objective
        self._encoded = train_data.encoded
        self.rows_left_out = sum(rows_left_out(self._encoded[name].examples, kept) for name, kept in self._sets.items())
        self._given, self._model = named_sets(data), (tokenizer, config)
        self._groups = list(chain.from_iterable(train_data.steps.groups.values()))

    def __len__(self) -> int:
        return len(self._groups) if self._groups else sum(map(len, self._sets.values()))

    def __getitem__(self, index: int) -> BatchEncoding:
        members = self._members(index)
        examples = [self._sets[name][member] for name, member in members]
        # Grouping by length reads input_ids from a BatchEncoding, and remove_unused_columns strips only a dict.
        return BatchEncoding({"input_ids": _tokens(examples), "examples": examples, "members": members})

    def count_longer(self, length: int) -> int:
        """Counts the examples that have more than `length` tokens."""
        return sum(int((lengths_of(examples) > length).sum()) for examples in self._sets.values())

    def with_arrays(self, index: int) -> BatchEncoding:
        """Returns an item whose `members` are its examples' arrays, and so outlive this set."""
        item = self[index]
        item["members"] = self.steps.read(item["members"])
        return item

    def arrays(self, draws: Sequence[Sequence[Member]]) -> list[ExampleArrays]:
        return self.steps.arrays(draws)

    def as_eval_sets(self, settings: TrainSettings) -> list[EvalSet]:
        """Makes the set `train`, or of several training sets `NAME-train`."""
        names = {name: f"{name}-train" if len(self._sets) > 1 else "train" for name in self._sets}
        return [
            eval_set_from_training(names[name], examples, None, self._given[name], *self._model, settings)
            for name, examples in self._sets.items()
        ]

    def check_other_models(self, eval_sets: list[EvalSet], settings: TrainSettings) -> None:
        tokenizer, config = self._model
        check_other_models(self._sets, eval_sets, config, tokenizer, settings)

    def prepare(self, reference: Reference, eval_sets: list[EvalSet]) -> None:
        """Adds the objective's columns to what `steps` reads."""
        self.steps.sets = reference.prepare(self._sets, eval_sets)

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
        given = {"eval_dataset": {"data": data, "eval_kind": "auto" if trains_questions(settings) else "loss"}}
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
        return [example for index in range(len(data)) for example in data[index]["examples"]]
    return data


def collate(items: Sequence[BatchEncoding]) -> dict[str, Any]:
    """Joins items, which are packed only later. For each, `sizes` counts its examples and `members` locates them."""
    return {
        "examples": [example for item in items for example in item["examples"]],
        "sizes": [len(item["examples"]) for item in items],
        "members": [item.get("members") for item in items],
        "share": 1.0,
    }


def with_token_counts(batch: dict[str, Any]) -> dict[str, Any]:
    """Makes a batch in which the Trainer can count tokens and FLOPs."""
    tokens = torch.tensor([_tokens(batch["examples"])], dtype=torch.long)
    return batch | {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def without_repeats(batch: dict[str, Any], loader: Any, accelerator: Any) -> dict[str, Any]:
    """Returns the batch just drawn, less the items that Accelerate repeats to fill an epoch's last."""
    shard, sizes = getattr(loader, "batch_sampler", None), batch["sizes"]
    if not getattr(shard, "even_batches", False) or not accelerator.gradient_state.end_of_dataloader:
        return batch
    assert shard is not None
    drawn = len(getattr(shard.batch_sampler, "sampler", loader.dataset))
    left = drawn % (len(sizes) * shard.num_processes)
    if shard.drop_last or not left:
        return batch
    kept = max(left - shard.process_index * len(sizes), 0)
    return {
        "examples": batch["examples"][: sum(sizes[:kept])],
        "sizes": sizes[:kept],
        "members": batch["members"][:kept],
    }


def _tokens(examples: Sequence[Example]) -> list[int]:
    return [token for example in examples for part in (example.source or (), example.tokens) for token in part]
