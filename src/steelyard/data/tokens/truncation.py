"""Truncates, splits or drops the examples that are over a model's limits."""

from dataclasses import replace

import numpy as np

from steelyard.data.rows.fields import RowError
from steelyard.data.store.schema import TokenizedExample
from steelyard.data.tokens.limits import Limits

OUTCOMES = {
    "cut_prompt": "cut at the start of the prompt",
    "cut_end": "cut at the end",
    "cut_source": "cut at the end of the source",
    "cut_turns": "cut at turn borders, keeping the system prompt and tools",
    "split": "split into parts",
    "drop": "dropped",
}
_OVERLAP_DIVISOR = 8  # Each later part of a split example begins with at least an eighth as context.


def truncate(
    example: TokenizedExample, limits: Limits, policy: str, bos: int | None, eos: int | None
) -> tuple[list[TokenizedExample], list[str]]:
    """Applies the `long_rows` policy. Returns the example's parts, and the `OUTCOMES` that made them."""
    if example.source is not None:
        return _truncate_seq2seq(example, limits, policy, bos, eos)
    if not limits.tokens or len(example.tokens) <= limits.tokens:
        return [example], []
    parts, outcome = _truncate_causal(example, limits.tokens, policy, bos)
    return parts, [outcome]


def _truncate_causal(
    example: TokenizedExample, limit: int, policy: str, bos: int | None
) -> tuple[list[TokenizedExample], str]:
    if policy == "error":
        raise RowError(f"it has {len(example.tokens):,} tokens. Raise max_length ({limit:,}), or change long_rows.")
    if policy == "drop":
        return [], policy
    weighted = np.flatnonzero(example.weights)
    if policy == "cut_end" or not len(weighted) or weighted[-1] < limit:
        return [_cut_end(example, limit)], "cut_end"
    num_bos = 1 if example.tokens[0] == bos else 0  # Each part keeps the BOS.
    room = limit - num_bos
    first_weight = int(weighted[0])
    end = int(weighted[-1]) + 1

    def part(start: int, first_target: int, stop: int, done: int = 0) -> TokenizedExample:
        """Takes `tokens[start:stop]`, trained from `first_target` on. Earlier parts hold the tokens before `done`."""
        context = num_bos + first_target - start
        return replace(
            example,
            tokens=example.tokens[:num_bos] + example.tokens[start:stop],
            weights=[0.0] * context + example.weights[first_target:stop],
            syntax=example.syntax and [False] * context + example.syntax[first_target:stop],
            shared=example.shared and [False] * context + example.shared[first_target:stop],
            parts=example.parts and [0] * context + example.parts[first_target:stop],
            answer_start=num_bos + max(example.answer_start, done, start) - start,
            is_cut=True,
        )

    # A weighted prompt is cut only if the user has asked for `cut_prompt`.
    first = first_weight
    if policy == "cut_prompt" and 0 < example.answer_start < end:
        first = example.answer_start
    if policy != "split" and end - first < room:
        return [part(end - room, max(first_weight, end - room + 1), end)], "cut_prompt"
    if policy == "cut_prompt":
        raise RowError(
            f"its weighted part is {end - first:,} tokens long, which leaves no prompt within max_length "
            f"({limit:,}). Raise that, or set long_rows to split."
        )
    # Each later part repeats some tokens as context, because the first token of a part cannot be trained.
    overlap = max(1, room // _OVERLAP_DIVISOR)
    parts = []
    done = 0
    while done < end:
        index = int(weighted[np.searchsorted(weighted, done)])
        start = num_bos if index < limit else min(index - overlap, end - room)
        parts.append(part(start, index, start + room, done))
        done = start + room
    return parts, "split"


def _truncate_seq2seq(
    example: TokenizedExample, limits: Limits, policy: str, bos: int | None, eos: int | None
) -> tuple[list[TokenizedExample], list[str]]:
    outcomes = []
    source = example.source or []
    inputs = {}
    for name, mask in example.source_inputs.items():  # A row's mask may stop at its last 1.
        if any(mask[len(source) :]):
            raise RowError(f"{name} marks a token beyond the source's {len(source):,}. Fix it.")
        inputs[name] = (mask + [0] * len(source))[: len(source)]
    if limits.source and len(source) > limits.source:
        if policy == "error":
            raise RowError(
                f"its source has {len(source):,} tokens. Raise max_source_length ({limits.source:,}), "
                "or change long_rows."
            )
        # The cut keeps the special token at that end.
        if policy == "cut_prompt":
            start = 1 if source[0] == bos else 0
            outcome = "cut_prompt"
        else:
            start = limits.source - 1 if source[-1] == eos else limits.source
            outcome = "cut_source"
        stop = start + len(source) - limits.source
        source = source[:start] + source[stop:]
        inputs = {name: mask[:start] + mask[stop:] for name, mask in inputs.items()}
        outcomes.append(outcome)
    example = replace(example, source=source, source_inputs=inputs)
    if limits.tokens and len(example.tokens) > limits.tokens:
        if policy not in ("cut_end", "drop") and any(example.weights[limits.tokens :]):
            raise RowError(
                f"its target has {len(example.tokens):,} tokens, and the limit is {limits.tokens:,}. "
                "Raise max_target_length if the model allows it, or set long_rows to cut_end or drop."
            )
        example = _cut_end(example, limits.tokens)
        outcomes.append("cut_end")
    if outcomes and policy == "drop":
        return [], ["drop"]
    return [example], outcomes


def _cut_end(example: TokenizedExample, limit: int) -> TokenizedExample:
    return replace(
        example,
        tokens=example.tokens[:limit],
        weights=example.weights[:limit],
        syntax=example.syntax[:limit],
        shared=example.shared[:limit],
        parts=example.parts[:limit],
    )
