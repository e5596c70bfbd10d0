"""Marks the negative tokens that are positive elsewhere. Unlikelihood skips them, so no token is pulled both ways."""

from bisect import bisect_left
from itertools import groupby

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steelyard.batching.layouts import shared_length
from steelyard.data.groups.joined import JoinedSets
from steelyard.data.groups.prefix_hashes import Hashes, is_among, prefix_hashes
from steelyard.data.store.columns import flat, is_before, mask_of, with_mask
from steelyard.example import Ints


def with_shared_mask(joined: JoinedSets) -> JoinedSets:
    """Marks negative text for as long as it runs along positive text, of the same set or of another."""
    shared_ends, opening_ends = _answer_starts(joined)
    conflicts = _conflicting_prefixes(joined)

    def marked(batch: pa.RecordBatch, positions: slice) -> pa.RecordBatch:
        weights, lengths = flat(batch["weights"])
        shared = mask_of(batch, "shared") | (is_before(shared_ends[positions], lengths) & (weights < 0))
        candidates = np.flatnonzero(_maskable(batch) & ~shared)
        shared[candidates] = is_among(prefix_hashes(batch, inclusive=True)[candidates], conflicts)
        syntax = mask_of(batch, "syntax") & ~is_before(opening_ends[positions], lengths)
        return with_mask(with_mask(batch, "shared", shared), "syntax", syntax)

    return joined.changed(marked)


def _answer_starts(joined: JoinedSets) -> tuple[Ints, Ints]:
    """Compares each bad answer with the good ones to its prompt. Returns two places in each example, `[examples]`.

    The first is where it differs from all of them. The second ends the syntax that it opens with, such as a tool call's
    tag, which counts as text: how it opens may be all that is wrong with it.
    """
    columns = joined.columns
    prompt_id = columns["prompt_id"]
    is_answer = columns["starts_answer"] & (prompt_id != 0)
    is_good = is_answer & columns["is_good"] & ~columns["has_bad_text"]
    is_bad = is_answer & columns["is_bad"]
    has_both = np.isin(prompt_id, np.intersect1d(prompt_id[is_good], prompt_id[is_bad]))
    members = np.flatnonzero((is_good | is_bad) & has_both)
    shared_ends = np.zeros(len(prompt_id), dtype=np.int64)
    opening_ends = np.zeros(len(prompt_id), dtype=np.int64)
    for _, same_prompt in groupby(members[np.argsort(prompt_id[members])].tolist(), key=prompt_id.__getitem__):
        examples = {position: joined[position] for position in same_prompt}
        answers = {position: each.tokens[each.answer_start :].tobytes() for position, each in examples.items()}
        good = sorted(answer for position, answer in answers.items() if is_good[position])
        for position in filter(is_bad.__getitem__, examples):
            example, answer = examples[position], answers[position]
            place = bisect_left(good, answer)  # the longest shared start is with a neighbour in sorted order
            neighbours = (np.frombuffer(other, np.int32) for other in good[max(place - 1, 0) : place + 1])
            shared = max(shared_length(example.tokens[example.answer_start :], other) for other in neighbours)
            shared_ends[position] = example.answer_start + shared
            is_text = (example.weights < 0) & (example.columns["syntax"] == 0)
            if not example.weights[: example.answer_start].any():
                opening_ends[position] = is_text.argmax()
    return shared_ends, opening_ends


def _conflicting_prefixes(joined: JoinedSets) -> Hashes:
    """Returns the sorted hashes of the prefixes whose last token is negative in one example and positive in another."""
    batches = [batch for _, batch, _ in joined.batches()]
    negative = np.sort(np.concatenate([prefix_hashes(each, inclusive=True)[_maskable(each)] for each in batches]))
    conflicts = []
    for batch in batches:
        positive = prefix_hashes(batch, inclusive=True)[flat(batch["weights"])[0] > 0]
        conflicts.append(positive[is_among(positive, negative)])
    return np.sort(np.concatenate(conflicts))


def _maskable(batch: pa.RecordBatch) -> NDArray[np.bool_]:
    weights, lengths = flat(batch["weights"])
    return (weights < 0) & ~np.repeat(batch["exact_weights"].to_numpy(zero_copy_only=False), lengths)
