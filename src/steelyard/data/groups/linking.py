"""Finds the prompt of a bad answer whose row does not mark one, from a good example with the same first tokens."""

import numpy as np
import pyarrow as pa

from steelyard.data.groups.joined import JoinedSets
from steelyard.data.groups.prefix_hashes import is_among, prefix_hashes
from steelyard.data.store.columns import flat, in_context, with_array


def with_inferred_prompts_linked(joined: JoinedSets) -> JoinedSets:
    """Gives such a bad answer the prompt id of a good one that has the same tokens up to the bad one's first weight.

    There are two reasons why the ids may differ. In rows of pieces or tokens, a bad answer's start often has weight 0,
    so it looks like a part of the prompt. Also, a tokenised prompt has a different id from the same prompt as text.
    """
    columns = joined.columns
    good = columns["is_good"] & columns["starts_answer"] & (columns["prompt_id"] != 0)
    has_good_answer = np.isin(columns["prompt_id"], columns["prompt_id"][good])
    unmatched = columns["is_bad"] & columns["starts_answer"] & ~has_good_answer
    if not (columns["is_inferred"] & good).any():
        unmatched &= columns["is_inferred"]
    if not unmatched.any() or not good.any():
        return joined

    bad_by_context = _by_context(joined, unmatched)
    contexts = np.array(sorted(bad_by_context), dtype=np.uint64)
    prompt_ids = columns["prompt_id"].copy()
    starts = columns["answer_start"].copy()
    for context, candidates in _good_answers_with_prefix(joined, good, contexts).items():
        # The longest prompt is the most specific.
        start = max(own_start for _, own_start in candidates)
        members = [position for position, own_start in candidates if own_start == start]
        for position in (*members, *bad_by_context[context]):
            starts[position] = start
            prompt_ids[position] = prompt_ids[members[0]]
    # An answer's other examples take the id of its first.
    first = np.flatnonzero(columns["starts_answer"])
    id_of_answer = dict(zip(columns["answer"][first].tolist(), prompt_ids[first].tolist(), strict=True))
    for position in np.flatnonzero(~columns["starts_answer"]).tolist():
        prompt_ids[position] = id_of_answer.get(columns["answer"][position], prompt_ids[position])

    def linked(batch: pa.RecordBatch, positions: slice) -> pa.RecordBatch:
        batch = with_array(batch, "prompt_id", prompt_ids[positions])
        return with_array(batch, "answer_start", starts[positions])

    return joined.changed(linked)


def _by_context(joined: JoinedSets, selected: np.ndarray) -> dict[int, list[int]]:
    """Groups the selected examples by a hash of everything before their answer's first weight."""
    found: dict[int, list[int]] = {}
    for _, batch, positions in joined.batches():
        weights, lengths = flat(batch["weights"])
        weighted = np.flatnonzero((weights != 0) & ~in_context(batch) & np.repeat(selected[positions], lengths))
        example_of_token = np.searchsorted(np.cumsum(lengths), weighted, "right")
        examples, first = np.unique(example_of_token, return_index=True)
        keys = prefix_hashes(batch, inclusive=False)[weighted[first]]
        for key, example in zip(keys.tolist(), examples.tolist(), strict=True):
            found.setdefault(key, []).append(positions.start + example)
    return found


def _good_answers_with_prefix(
    joined: JoinedSets, good: np.ndarray, keys: np.ndarray
) -> dict[int, list[tuple[int, int]]]:
    """Lists, for each hash in `keys`, the position and the answer's start of each good example with that prefix."""
    found: dict[int, list[tuple[int, int]]] = {}
    for _, batch, positions in joined.batches():
        weights, lengths = flat(batch["weights"])
        ends = np.cumsum(lengths)
        # An inferred answer may turn out to begin with an earlier turn.
        in_earlier_turn = (weights != 0) & np.repeat(joined.columns["is_inferred"][positions], lengths)
        may_match = np.flatnonzero((~in_context(batch) | in_earlier_turn) & np.repeat(good[positions], lengths))
        hashes = prefix_hashes(batch, inclusive=False)
        for token in may_match[is_among(hashes[may_match], keys)].tolist():
            example = int(np.searchsorted(ends, token, "right"))
            offset = int(ends[example] - lengths[example])
            start = int(joined.columns["answer_start"][positions.start + example])
            if token - offset < start:
                start = int(np.flatnonzero(weights[offset:token] == 0).max(initial=-1)) + 1
            found.setdefault(int(hashes[token]), []).append((positions.start + example, start))
    return found
