"""`Example`, which holds tokens with a signed weight each, and its form as NumPy arrays."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from steelyard.colours import token_texts, tokens_html
from steelyard.errors import SteelyardError

Number = TypeVar("Number", int, float)
Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]

MAX_WEIGHT = 1e250  # so that no sum of weights and losses overflows a float64
# The encoder's arguments that have a 0 or 1 for each source token. A model takes one if its config has the field.
SOURCE_INPUTS = {"global_attention_mask": "attention_window"}


@dataclass
class Example:
    """Tokens with one signed weight each. Arrays and tensors are accepted, and kept as lists.

    Attributes:
        tokens: Token ids, without padding.
        weights: `weights[i]` belongs to `tokens[i]`, unshifted. A positive weight makes the token more
            likely, a negative one less likely, and 0 makes it context. Nothing predicts a causal model's
            first token, so its weight counts as 0.
        source: The encoder's tokens, for an encoder-decoder model. `tokens` is then the target, without the
            decoder's start token.
        meta: The row's other columns. They never reach the model.
        global_attention_mask: For LED, 1 at each source token that attends globally. By default, the first does.
    """

    tokens: list[int]
    weights: list[float]
    source: list[int] | None = None
    meta: dict[str, Any] = field(default_factory=dict)
    global_attention_mask: list[int] | None = None

    def __post_init__(self) -> None:
        self.tokens = token_ids(self.tokens, "tokens")
        self.weights = _numbers(self.weights, float, "weights", "numbers")
        if self.source is not None:
            self.source = token_ids(self.source, "source")
            if not self.source:
                raise SteelyardError("source is empty. Give the encoder at least one token.")
        for name, values in source_inputs_of(self).items():
            setattr(self, name, _source_mask(values, name, len(self.source or ())))
        if len(self.tokens) != len(self.weights):
            raise SteelyardError(
                f"There are {len(self.tokens)} tokens but {len(self.weights)} weights. "
                "Give one weight for each token, unshifted."
            )
        if not within_weight_limit(self.weights):
            index = next(i for i, weight in enumerate(self.weights) if not within_weight_limit([weight]))
            raise SteelyardError(
                f"weights[{index}] is {self.weights[index]}. Give a finite number, of at most {MAX_WEIGHT:g} in size."
            )

    def _repr_html_(self) -> str:
        # `encode` attaches the tokenizer's `decode` to its examples. Other examples show their token ids.
        decode = vars(self).get("_decode")
        parts = [(self.tokens, self.weights)]
        if self.source:
            parts.insert(0, (self.source, [0.0] * len(self.source)))
        html = ""
        for tokens, weights in parts:
            texts = token_texts(tokens, decode) if decode else [f"{token} " for token in tokens]
            html += tokens_html(texts, weights)
        return html

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_decode", "_origin")}


@dataclass(frozen=True)
class Source:
    """The encoder's side of a seq2seq example."""

    tokens: NDArray[np.int32]  # [length]
    inputs: Mapping[str, NDArray[Any]]  # some of `SOURCE_INPUTS`, each [length]

    @classmethod
    def of(cls, tokens: Any, **inputs: Any) -> "Source":
        arrays = {name: np.asarray(values, dtype=np.int8) for name, values in inputs.items() if values is not None}
        return cls(np.asarray(tokens, dtype=np.int32), arrays)

    @cached_property
    def key(self) -> bytes:
        """Identifies equal sources, so that the encoder runs once for them."""
        arrays = [np.int64(len(self.tokens)), self.tokens, *self.inputs.values()]
        return b"".join(array.tobytes() for array in arrays)


class Entries(NamedTuple):
    """Another model's top-k log-probabilities at some of an example's tokens. An entry is one token with its value."""

    at: NDArray[np.int32]  # [positions], ascending indices into the example's tokens
    tokens: NDArray[np.int32]  # [positions, entries], without repeats. The example's own is first; -1 is padding
    logprobs: NDArray[np.float32]  # [positions, entries]

    @classmethod
    def of_top(cls, at: Any, own: Any, own_logprobs: Any, top: Any, top_logprobs: Any) -> "Entries":
        """Joins the example's own tokens, `[positions]`, with the likeliest ones, which may include them."""
        own = np.asarray(own)[:, None]
        tokens = np.concatenate([own, np.where(top == own, -1, top)], axis=1)
        logprobs = np.concatenate([np.reshape(own_logprobs, (-1, 1)), top_logprobs], axis=1)
        return cls(np.asarray(at, dtype=np.int32), tokens.astype(np.int32), logprobs.astype(np.float32))


class ExampleArrays(NamedTuple):
    """An example as NumPy arrays, on its way from the dataset to the batch. A causal example's first weight is 0."""

    tokens: NDArray[np.int32]  # [length]
    weights: Floats  # [length]
    source: Source | None = None
    columns: Mapping[str, NDArray[Any]] = {}  # any further value of each token, [length]
    group: int | None = None  # examples of one group share a micro-batch; -1 for none, None if not worked out
    is_target: NDArray[np.bool_] | None = None  # [length], the tokens to score; by default those with a weight
    answer: int | None = None  # the same for the examples of one answer, such as a chat's branches
    answer_start: int = 0  # the tokens before it are the answer's context
    is_wholly_bad: bool = False  # its answer is bad as a whole, and not in marked spans
    entries: Mapping[str, Entries] = {}  # by the model that gave them: "teacher" or "reference"


def as_arrays(example: Example | ExampleArrays) -> ExampleArrays:
    if isinstance(example, ExampleArrays):
        return example
    source = None
    if example.source is not None:
        source = Source.of(example.source, **source_inputs_of(example))
    weights = trainable_weights(example.weights, has_source=source is not None)
    return ExampleArrays(np.array(example.tokens, dtype=np.int32), np.array(weights, dtype=np.float64), source)


def trainable_weights(weights: list[float], *, has_source: bool) -> list[float]:
    """Zeroes the weight of a causal example's first token, which nothing predicts."""
    if has_source or not weights:
        return weights
    return [0.0, *weights[1:]]


def source_inputs_of(example: Example) -> dict[str, list[int]]:
    return {name: getattr(example, name) for name in SOURCE_INPUTS if getattr(example, name) is not None}


def within_weight_limit(weights: Iterable[float]) -> bool:
    """Whether every weight is a number of at most `MAX_WEIGHT` in size."""
    # This is `all(abs(w) <= MAX_WEIGHT for w in weights)` without a slow Python loop. NaN fails the comparison too.
    return all(map(MAX_WEIGHT.__ge__, map(abs, weights)))


def _source_mask(values: Any, name: str, length: int) -> list[int]:
    mask = _numbers(values, float, name, "0 and 1")
    if len(mask) != length or not set(mask) <= {0, 1}:
        raise SteelyardError(f"{name} has {len(mask):,} items for {length:,} source tokens. Give a 0 or 1 for each.")
    return list(map(int, mask))


def token_ids(values: Iterable[Any], name: str) -> list[int]:
    ids = _numbers(values, operator.index, name, "whole numbers")
    if ids and max(ids) >= 2**31:
        raise SteelyardError(f"{name} holds {max(ids)}, which is no token id. Give the ids that the tokenizer made.")
    if ids and min(ids) < 0:
        raise SteelyardError(
            f"{name} holds {min(ids)}, which is no token id. To leave a token untrained, give it weight 0."
        )
    return ids


def _numbers(values: Any, convert: Callable[[Any], Number], name: str, kind: str) -> list[Number]:
    try:
        if hasattr(values, "tolist"):
            values = values.tolist()
        return list(map(convert, values))
    except (TypeError, ValueError, OverflowError):
        raise SteelyardError(f"{name} must be a flat list of {kind}.") from None


def shared_length(first: Ints, second: Ints) -> int:
    """Returns the length of the two sequences' common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
