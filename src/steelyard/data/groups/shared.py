"""Marks the negative tokens that are positive elsewhere. Unlikelihood skips them, so no token is pulled both ways."""

from bisect import bisect_left
from itertools import groupby

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from steelyard.data.groups.joined import JoinedSets
from steelyard.data.groups.prefix_hashes import Hashes, is_among, prefix_hashes
from steelyard.data.store.columns import flat, is_before, mask_of, with_mask
from steelyard.example import Ints, shared_length


def with_shared_mask(joined: JoinedSets) -> JoinedSets:
    """Marks the tokens with which bad text begins, if good text in any of the sets begins with the same tokens."""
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
    """Compares each bad answer with the good answers to its prompt. Returns two token indices, each `[examples]`.

    The first is where the bad answer starts to differ from all the good ones. The second is the end of the syntax that
    it opens with, such as a tool call's tag. That syntax is penalised like text, because it may be the only mistake.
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
    by_prompt = members[np.argsort(prompt_id[members])].tolist()
    for _, same_prompt in groupby(by_prompt, key=lambda position: prompt_id[position]):
        examples = {position: joined[position] for position in same_prompt}
        answers = {position: each.tokens[each.answer_start :].tobytes() for position, each in examples.items()}
        good = sorted(answer for position, answer in answers.items() if is_good[position])
        for position, example in examples.items():
            if not is_bad[position]:
                continue
            place = bisect_left(good, answers[position])  # the longest shared prefix is with a neighbour when sorted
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
    negative = np.concatenate([prefix_hashes(batch, inclusive=True)[_maskable(batch)] for batch in batches])
    negative.sort()
    conflicts = []
    for batch in batches:
        weights, _ = flat(batch["weights"])
        positive = prefix_hashes(batch, inclusive=True)[weights > 0]
        conflicts.append(positive[is_among(positive, negative)])
    return np.sort(np.concatenate(conflicts))


def _maskable(batch: pa.RecordBatch) -> NDArray[np.bool_]:
    """Returns `[tokens]`: true for the negative tokens of the examples without `exact_weights`."""
    weights, lengths = flat(batch["weights"])
    return (weights < 0) & ~np.repeat(batch["exact_weights"].to_numpy(zero_copy_only=False), lengths)
