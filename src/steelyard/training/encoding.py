"""Encodes a run's training sets for its objective, once for all ranks."""

import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from steelyard.data.encode import examples_of, is_encoded
from steelyard.data.groups.shared import mask_conflicts
from steelyard.data.rows.fields import NoUsableRows
from steelyard.data.sources.mixture import data_sets, named_sets
from steelyard.data.store.builder import is_memory_mapped
from steelyard.data.store.table import Examples, columns_of, lengths_of, place_of, select
from steelyard.distributed.process_group import ALONE, Ranks
from steelyard.errors import SteelyardError, counted
from steelyard.evals.sets import needs_whole_rows
from steelyard.logging import warn
from steelyard.losses.selection import objective_class
from steelyard.settings.data import DataSettings
from steelyard.settings.evaluation import EvalSetSettings
from steelyard.settings.training import TrainSettings
from steelyard.training.questions import encode_questions

_MAX_SENT_TOKENS = 10**8  # a broadcast passes through a GPU's memory whole


def encode_sets(
    data: Any, tokenizer: Any, config: Any, settings: TrainSettings, ranks: Ranks = ALONE
) -> dict[str, Examples]:
    """Encodes every row of each training set, with the weights that the objective trains with."""
    objective, encoded = objective_class(settings), {}
    if objective.unit == "question":
        for name, each in data_sets(named_sets(data), settings, EvalSetSettings).items():
            rows = _compared_across_ranks(each.data, name, ranks)
            encode = partial(encode_questions, name, rows, tokenizer, config, each.settings)
            encoded[name] = _encode_on_main(encode, ranks)
        return encoded
    for name, given in data_sets(named_sets(data), settings, DataSettings).items():
        if objective.unit == "answer" and given.settings.prompt_weight:
            raise SteelyardError(
                f"prompt_weight cannot apply to {settings.objective}, which judges answers. Leave it out."
            )
        options = {"whole_rows": needs_whole_rows(settings), "progress": settings.progress and ranks.is_main}
        rows = _compared_across_ranks(given.data, name, ranks)
        encode = partial(examples_of, rows, tokenizer, config, given.settings, **options)
        encoded[name] = _encode_on_main(encode, ALONE if is_encoded(given.data) else ranks)
    masked = mask_conflicts(list(encoded.values())) if len(encoded) > 1 else encoded.values()
    return dict(zip(encoded, map(objective.reweighted, masked), strict=True))


def with_weight(examples: Examples, name: str) -> Examples:
    """Leaves out the examples that have no weighted token."""
    weighted = columns_of(examples)["top_weight"] > 0
    if not weighted.any():
        raise NoUsableRows(
            f"No row of {name} has a weighted token, so there is nothing to train. Check the weights and "
            "max_length; a row's first token cannot be trained."
        )
    if weighted.all():
        return examples
    first = place_of(examples, int(weighted.argmin()))
    count = len(np.unique(columns_of(examples)["row"][~weighted]))
    warn(f"Left out {counted(count, 'row')} with no weight (the first: {first}).")
    return select(examples, weighted)


def warn_if_ranks_differ(start: Any, name: str, ranks: Ranks) -> None:
    """Compares the ranks' copies of a set. `start` is its first row on this rank, or a fingerprint."""
    if any(other != start for other in ranks.all_gather(start)):
        warn(
            f"The ranks were given different rows as {name}, and only those of rank 0 are trained. Give all rows to "
            "every rank; Steelyard splits each step among them."
        )


def _compared_across_ranks(data: Any, name: str, ranks: Ranks) -> Any:
    """Looks at the first row of data that a script may have split by rank, and returns the data whole."""
    # Another iterable may wrap a generator, whose first row would then be lost.
    can_peek = isinstance(data, list | tuple | Iterator) or hasattr(data, "with_format")
    if ranks.size == 1 or not can_peek or isinstance(data, Mapping) or is_encoded(data):
        return data
    first = list(islice(data, 1))
    warn_if_ranks_differ(json.dumps(first, default=lambda _: None, skipkeys=True), name, ranks)
    return chain(first, data) if isinstance(data, Iterator) else data


def _encode_on_main(encode: Callable[[], Examples], ranks: Ranks) -> Examples:
    """Has rank 0 encode. The others are sent the result, or find it in the cache if it went there."""
    if ranks.size == 1:
        return encode()
    examples = None

    def encode_and_pack() -> bytes | None:
        nonlocal examples
        examples = encode()
        if not is_memory_mapped(examples) and lengths_of(examples).sum() <= _MAX_SENT_TOKENS:
            with suppress(pickle.PicklingError, TypeError, AttributeError):  # a row's meta may be any object
                return pickle.dumps(examples)
        return None

    packed = ranks.on_main(encode_and_pack)
    if examples is None:
        examples = pickle.loads(packed) if packed else encode()
    return examples
