"""Picks the few examples and positions that are measured. The choice does not depend on the order of the data."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel, Field

from steelyard.data.store.table import Examples, arrays_of, columns_of, lengths_of, skipping
from steelyard.example import ExampleArrays, Source
from steelyard.losses.base import REFERENCE_LOGPROBS

_POSITIONS = 16
_POSITIVE_EXAMPLES = 32
_PROMPTS = 6
_SCANNED_EXAMPLES = 256  # of each sign
_SHORT_TOKENS = 256  # up to this length, a shorter example is not preferred
# The token budget of the positions, and separately of the positive examples. The first of each is always taken.
_MEASURED_TOKENS = 8192
_PROMPT_TOKENS = 2048


class Context(BaseModel, frozen=True):
    """What a model reads before it predicts a token. For an encoder-decoder, `tokens` is the start of the target."""

    tokens: tuple[int, ...]
    source: tuple[int, ...] = ()
    source_inputs: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @classmethod
    def of(cls, example: ExampleArrays, end: int) -> "Context":
        tokens = example.tokens[:end].tolist()
        if example.source is None:
            return cls(tokens=tokens)
        inputs = tuple((name, tuple(values.tolist())) for name, values in example.source.inputs.items())
        return cls(tokens=tokens, source=example.source.tokens.tolist(), source_inputs=inputs)

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.source)

    def encoder_input(self) -> Source | None:
        return Source.of(self.source, **dict(self.source_inputs)) if self.source else None


class Position(BaseModel):
    """A context, with each token that starts a negative span or a bad answer there."""

    context: Context
    penalised: list[int]
    prompt: Context  # the prompt of the answer that holds this position

    @property
    def length(self) -> int:
        return self.context.length


class PositiveExample(BaseModel):
    """An example that keeps only its positive weights."""

    text: Context
    weights: list[float]
    reference_logprobs: list[float] = Field(default=[], exclude=True)  # of its positive tokens, if the run has them

    @property
    def length(self) -> int:
        return self.text.length

    def arrays(self) -> ExampleArrays:
        tokens = np.array(self.text.tokens, dtype=np.int32)
        return ExampleArrays(tokens, np.array(self.weights), self.text.encoder_input())


class Sample(BaseModel):
    """All that is measured. It holds its own tokens, since a resumed run may no longer have the same examples."""

    positions: list[Position]
    prompts: list[Context]
    positives: list[PositiveExample]
    negative_tokens: list[int]  # those that have a negative weight in some scanned example


Measured = TypeVar("Measured", Context, Position, PositiveExample)


def pick_sample(sets: Mapping[str, Examples], tokenizer: Any) -> Sample | None:
    """Returns None if no token is trained with a negative weight."""
    negatives = [_without_shared(examples, index) for examples, index in _shortest(sets, "negative")]
    positions = _within(_positions(negatives, tokenizer), _POSITIONS, _MEASURED_TOKENS)
    if not positions:
        return None
    positives = (_positive_part(arrays_of(examples, index)) for examples, index in _shortest(sets, "positive"))
    negative_tokens = np.concatenate([example.tokens[example.weights < 0] for example in negatives])
    return Sample(
        positions=positions,
        prompts=_within(dict.fromkeys(position.prompt for position in positions), _PROMPTS, _PROMPT_TOKENS),
        positives=_within(positives, _POSITIVE_EXAMPLES, _MEASURED_TOKENS),
        negative_tokens=np.unique(negative_tokens).tolist(),
    )


def _shortest(sets: Mapping[str, Examples], sign: str) -> list[tuple[Examples, int]]:
    """Lists the shortest distinct examples that have a weight of this sign. Ties are broken by the digest."""
    found = []
    for examples in sets.values():
        columns = columns_of(examples)
        indices = np.flatnonzero(columns[sign])
        digests, first = np.unique(columns["digest"][indices], return_index=True)
        distinct = indices[first]
        lengths = np.maximum(lengths_of(examples)[distinct], _SHORT_TOKENS)
        for at in np.argsort(lengths, kind="stable")[:_SCANNED_EXAMPLES]:
            sort_key = int(lengths[at]), int(digests[at])
            found.append((sort_key, examples, int(distinct[at])))
    found.sort(key=lambda entry: entry[0])
    return [(examples, index) for _, examples, index in found[:_SCANNED_EXAMPLES]]


def _without_shared(examples: Examples, index: int) -> ExampleArrays:
    """Removes the weight from the start that a bad answer shares with a good one. In DPO, that weight cancels out."""
    example = arrays_of(examples, index)
    is_own = arrays_of(skipping(examples, ("shared",)), index).weights != 0
    return example._replace(weights=np.where(is_own, example.weights, 0))


def _positions(negatives: Sequence[ExampleArrays], tokenizer: Any) -> list[Position]:
    """Takes the first span of each example, then the second of each, and so on. Equal contexts are joined."""
    positions: dict[tuple[bytes, bytes], Position] = {}
    in_turns = chain.from_iterable(zip_longest(*map(_span_starts, negatives)))
    for example, start in filter(None, in_turns):
        source_key = example.source.key if example.source else b""
        key = (source_key, example.tokens[:start].tobytes())
        token = int(example.tokens[start])
        if key not in positions and len(positions) < _POSITIONS:
            prompt = _prompt(example, start, tokenizer)
            positions[key] = Position(context=Context.of(example, start), penalised=[], prompt=prompt)
        if key in positions and token not in positions[key].penalised:
            positions[key].penalised.append(token)
    return list(positions.values())


def _span_starts(example: ExampleArrays) -> Iterator[tuple[ExampleArrays, int]]:
    starts = np.flatnonzero(np.diff((example.weights < 0).astype(np.int8), prepend=0) > 0)
    return ((example, start) for start in starts[:_POSITIONS].tolist())


def _prompt(example: ExampleArrays, start: int, tokenizer: Any) -> Context:
    """Returns the answer's prompt. Plain text has none, and is continued from the penalised position."""
    if example.source is not None:
        return Context.of(example, 0)
    end = example.answer_start if 1 < example.answer_start < start else start
    # `answer_start` is before any whitespace at the join, but the line break that ends a chat's prompt is part of it.
    while end < start and tokenizer.decode([int(example.tokens[end])]).isspace():
        end += 1
    return Context.of(example, end)


def _positive_part(example: ExampleArrays) -> PositiveExample:
    targets = np.flatnonzero(example.weights > 0)
    end = int(targets[-1]) + 1
    positive = PositiveExample(text=Context.of(example, end), weights=example.weights[:end].clip(min=0).tolist())
    if REFERENCE_LOGPROBS in example.columns:
        positive.reference_logprobs = example.columns[REFERENCE_LOGPROBS][targets].tolist()
    return positive


def _within(candidates: Iterable[Measured], count: int, tokens: int) -> list[Measured]:
    """Takes up to `count` candidates from the start, while they fit in `tokens`. The first one is always taken."""
    taken: list[Measured] = []
    for candidate in islice(candidates, count):
        tokens -= candidate.length
        if taken and tokens < 0:
            break
        taken.append(candidate)
    return taken
