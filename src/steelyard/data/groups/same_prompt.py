"""Gives all the answers that are compared the same part of their prompt, if it had to be cut for one of them."""

from typing import Any

import numpy as np
import pyarrow as pa

from steelyard.data.groups.ids import any_in_group
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.store.columns import flat
from steelyard.data.store.schema import MASKS, digest
from steelyard.errors import counted
from steelyard.example import ExampleArrays, Ints
from steelyard.logging import warn

_COMPARED_TOKENS = 4


def with_same_prompts(joined: JoinedSets) -> JoinedSets:
    """Gives each answer the shortest prompt that truncation left to any of them. A trained prompt is not cut."""
    columns = joined.columns
    prompt_id = columns["prompt_id"]
    starts = columns["answer_start"]
    members = columns["starts_answer"] & (prompt_id != 0) & (columns["source_length"] == 0)
    members &= any_in_group(columns["is_bad"], prompt_id) & any_in_group(members & columns["is_cut"], prompt_id)
    shortest: dict[int, int] = {}
    for position in sorted(np.flatnonzero(members & columns["is_cut"]).tolist(), key=starts.__getitem__):
        shortest.setdefault(prompt_id[position], position)

    prompts = {}
    for position in np.flatnonzero(members).tolist():
        other = shortest[prompt_id[position]]
        if starts[position] > starts[other]:
            example = joined[position]
            if not example.weights[: example.answer_start].any():
                prompts[position] = _shortened_prompt(example, joined[other])
    if not prompts:
        return joined
    # Truncation has already warned of the rows that were too long themselves.
    is_in_cut_row = any_in_group(columns["is_cut"], columns["row"])
    uncounted = [position for position in prompts if not is_in_cut_row[position]]
    if uncounted:
        warn(
            f"The prompt of {counted(len(uncounted), 'answer')} is cut to match that of a longer answer, so that "
            f"the two can be compared (the first: {joined.place(uncounted[0])}). To keep it, raise max_length."
        )

    def shortened(batch: pa.RecordBatch, positions: slice) -> pa.RecordBatch:
        changes = {}
        for position in range(positions.start, positions.stop):
            if position in prompts:
                changes[position - positions.start] = prompts[position]
        return _with_prompts(batch, changes) if changes else batch

    return joined.changed(shortened)


def _shortened_prompt(example: ExampleArrays, other: ExampleArrays) -> Ints:
    own = example.tokens[: example.answer_start]
    prompt = other.tokens[: other.answer_start]
    compared = min(_COMPARED_TOKENS, len(prompt) - 1)
    if np.array_equal(own[len(own) - compared :], prompt[len(prompt) - compared :]):
        return prompt
    # An answer's first token may include the end of the prompt, so this example keeps its own tokens.
    num_bos = 1 if own[0] == prompt[0] else 0
    return np.concatenate([own[:num_bos], own[len(own) - len(prompt) + num_bos :]])


def _with_prompts(batch: pa.RecordBatch, prompts: dict[int, Ints]) -> pa.RecordBatch:
    """Replaces the tokens before the answers of some examples."""
    columns: dict[str, Any] = {name: batch[name] for name in batch.schema.names}
    for name in ("tokens", "weights", "parts", *MASKS):
        values, lengths = flat(batch[name])
        columns[name] = np.split(values, np.cumsum(lengths)[:-1])
    for name in ("answer_start", "digest", "is_cut"):
        columns[name] = batch[name].to_pylist()
    for index, prompt in prompts.items():
        start = columns["answer_start"][index]
        tokens = np.concatenate([prompt, columns["tokens"][index][start:]])
        columns["tokens"][index] = tokens
        for name in ("weights", "parts", *MASKS):
            values = columns[name][index]
            if len(values):
                columns[name][index] = np.pad(values[start:], (len(prompt), 0))
        columns["answer_start"][index] = len(prompt)
        columns["digest"][index] = digest(tokens.tobytes())
        columns["is_cut"][index] = True
    return pa.RecordBatch.from_pydict(columns, batch.schema)
