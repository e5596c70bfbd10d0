"""Rows that the user has tokenised: `input_ids`, with weights, labels or masks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from steelyard.data.formats.base import Format, Prompt
from steelyard.data.formats.formatter import Formatter
from steelyard.data.meaning import Meaning
from steelyard.data.rows.fields import Fields, RowError
from steelyard.data.rows.values import as_list, as_scalar, is_blank
from steelyard.data.store.schema import TokenizedExample
from steelyard.data.tokens.inference import end_tokens_of, inferred
from steelyard.data.tokens.limits import is_seq2seq, vocabulary_size
from steelyard.data.tokens.text_example import TextExample
from steelyard.data.weights.marks import take_marks
from steelyard.errors import SteelyardError
from steelyard.example import SOURCE_INPUTS, Example, token_ids

_IGNORED_LABEL = -100
_WEIGHT_COLUMNS = ("weights", "loss_weights", "token_weights", "loss_weight", "loss_scale")
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


class Tokens(Format):
    """The tokens stay as they are given, except that padding is removed."""

    order = 10
    fields = ("input_ids",)

    def __init__(self, formatter: Formatter) -> None:
        super().__init__(formatter)
        tokenizer = formatter.tokenizer
        self._vocabulary = vocabulary_size(tokenizer, formatter.config)
        self._bos = tokenizer.bos_token_id
        self._eos = tokenizer.eos_token_id
        self._pad = self._eos if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        self._end_tokens = end_tokens_of(tokenizer)

    def meanings(self, fields: Fields) -> list[Meaning]:
        examples = [self._seq2seq(fields)] if is_seq2seq(self.formatter.config) else self._causal(fields)
        return [Meaning.of_tokens(inferred(example, self._end_tokens)) for example in examples]

    def prompt(self, fields: Fields) -> Prompt:
        take_marks(fields, "row")  # Otherwise, a flag for the whole row would be read as a mask of its tokens.
        first, *others = self.meanings(fields)
        if others:
            raise RowError("it packs several texts, and a prompt is one. Give each a row of its own.")
        assert first.answers[0].tokenized is not None
        return tokenized_prompt(first.answers[0].tokenized, self.formatter)

    def _causal(self, fields: Fields) -> list[Example]:
        """Returns the row's example, or one for each text that is packed into it."""
        tokens = _flat_list(fields.take("input_ids"), "input_ids")
        has_attention_mask = not is_blank(fields.get("attention_mask"))
        attention_mask = _mask(fields, "attention_mask", tokens, "input_ids", default=1)
        labels = _column(fields, "labels", tokens, "input_ids") or []
        weights = self._weights(fields, tokens, "input_ids")
        for index, (token, label) in enumerate(zip(tokens, labels, strict=False)):
            if attention_mask[index] and label not in (token, _IGNORED_LABEL):
                raise RowError(
                    f"labels[{index}] is {label}, but input_ids[{index}] is {token}. "
                    "Give labels unshifted: the token itself, or -100."
                )
            if label == _IGNORED_LABEL:
                weights[index] = 0.0
        kept = [index for index in range(len(tokens)) if attention_mask[index]]
        if not has_attention_mask:
            kept = self._without_trained_padding(tokens, weights)
        with _as_row_error():
            whole = Example(token_ids([tokens[i] for i in kept], "input_ids"), [weights[i] for i in kept])
        self._check_vocabulary(whole)
        borders = _packing_borders(fields, tokens, kept)
        if len(borders) <= 2:
            return [whole]
        texts = [Example(whole.tokens[start:stop], whole.weights[start:stop]) for start, stop in pairwise(borders)]
        # Padding may have positions of its own, and then it looks like a text with nothing to train.
        return [text for text in texts if any(text.weights[1:])] or texts[:1]

    def _seq2seq(self, fields: Fields) -> Example:
        """Takes `input_ids` as the source, and `labels` as the target."""
        source = _flat_list(fields.take("input_ids"), "input_ids")
        labels = fields.take("labels")
        attention_mask = _column(fields, "attention_mask", source, "input_ids")
        columns = {name: _column(fields, name, source, "input_ids") for name in SOURCE_INPUTS}
        kept = [index for index in range(len(source)) if attention_mask is None or attention_mask[index]]
        target = [] if labels is None else _flat_list(labels, "labels")
        weights = self._weights(fields, target, "labels")
        while target[-1:] == [_IGNORED_LABEL]:
            target.pop()
        if _IGNORED_LABEL in target:
            raise RowError("labels holds -100 before its end, which hides a token from the decoder. Use weights of 0.")
        end = max(self._without_trained_padding(target, weights), default=-1) + 1
        inputs: Any = {name: [values[index] for index in kept] for name, values in columns.items() if values}
        with _as_row_error():
            source = token_ids([source[i] for i in kept], "input_ids")
            example = Example(token_ids(target[:end], "labels"), weights[:end], source, **inputs)
        self._check_vocabulary(example)
        return example

    def _weights(self, fields: Fields, tokens: list[Any], tokens_name: str) -> list[float]:
        """Multiplies the row's per-token weights and masks, and negates those under its `negative_mask`."""
        weights = [1.0] * len(tokens)
        applied = []
        for name in filter(fields.has, _WEIGHT_COLUMNS):
            factors = _column(fields, name, tokens, tokens_name)
            if not factors or factors in applied:  # The same weights under a second name count only once.
                continue
            applied.append(factors)
            try:
                weights = [weight * float(factor) for weight, factor in zip(weights, factors, strict=True)]
            except (TypeError, ValueError, OverflowError):
                raise RowError(f"{name} must be a flat list of numbers.") from None
        for name in filter(fields.has, _LOSS_MASKS):
            trained = _mask(fields, name, tokens, tokens_name, default=1)
            weights = [weight if is_trained else 0.0 for weight, is_trained in zip(weights, trained, strict=True)]
        negative = _mask(fields, "negative_mask", tokens, tokens_name, default=0)
        if any(negative):
            # As in a negative row, stopping after bad text is not itself bad.
            for index in np.flatnonzero(negative).tolist():
                weights[index] = 0.0 if tokens[index] in (self._eos, self._pad) else -abs(weights[index])
        return weights

    def _without_trained_padding(self, tokens: list[Any], weights: list[float]) -> list[int]:
        """Returns the indices to keep of a row without an attention mask. A pad that is also BOS or EOS stays once."""
        start = 0
        stop = len(tokens)
        while start < stop and tokens[start] == self._pad:
            start += 1
        while start < stop and tokens[stop - 1] == self._pad:
            stop -= 1
        if start == stop:
            return list(range(len(tokens)))
        if self._pad == self._eos:  # The first of the trailing pads is the EOS.
            stop = min(stop + 1, len(tokens))
        if not any(weights[1:start]) and not any(weights[stop : len(tokens)]):
            return list(range(len(tokens)))
        if self._pad in (self._bos, self._eos):  # The last of the leading pads may begin the text.
            start = max(start - 1, 0)
        self.warnings.add("Pad tokens at a row's ends are left out. The tokenizer's attention_mask would mark them.")
        return list(range(start, stop))

    def _check_vocabulary(self, example: Example) -> None:
        highest = max(example.tokens + (example.source or []), default=0)
        if highest >= self._vocabulary:
            raise RowError(
                f"input_ids holds {highest}, but there are {self._vocabulary:,} tokens. "
                "Tokenise with this model's tokenizer."
            )


def tokenized_prompt(example: TokenizedExample, formatter: Formatter) -> Prompt:
    """Splits an example into a prompt and a reference text, which is its answer. Without context, it is all prompt."""
    if (example.source is not None) != is_seq2seq(formatter.config):
        raise RowError("it was encoded for another kind of model. Pass model= to sy.encode.")
    start = example.answer_start
    if example.source is None and start <= 1:
        start = len(example.tokens)
    reference_texts = []
    if max(example.weights[start:], default=0) > 0:
        reference_texts.append(formatter.tokenizer.decode(example.tokens[start:], skip_special_tokens=True))
    prompt = replace(example, tokens=example.tokens[:start], weights=[0.0] * start, syntax=[], parts=[])
    return Prompt(TextExample([], tokenized=prompt), reference_texts)


@contextmanager
def _as_row_error() -> Iterator[None]:
    try:
        yield
    except SteelyardError as error:
        raise RowError(str(error)) from None


def _packing_borders(fields: Fields, tokens: list[Any], kept: list[int]) -> list[int]:
    """Finds where each packed text begins among the `kept` tokens, and where the last one ends."""
    if not fields.has("position_ids", "seq_lengths"):
        return [0, len(kept)]
    starts = np.zeros(0, dtype=np.int64)
    try:
        if positions := _column(fields, "position_ids", tokens, "input_ids"):
            starts = np.flatnonzero(np.diff(np.array(positions, dtype=np.int64)[kept]) <= 0) + 1
        lengths = fields.take("seq_lengths")
        if not is_blank(lengths):
            ends = np.cumsum(np.array(_flat_list(lengths, "seq_lengths"), dtype=np.int64))
            total = ends[-1] if len(ends) else 0
            if not len(kept) <= total <= len(tokens) or (np.diff(ends, prepend=0) <= 0).any():
                raise RowError(f"seq_lengths does not divide the {len(tokens):,} input_ids. Give each text's length.")
            if ends[-1] == len(tokens):  # The lengths include the padding.
                ends = np.searchsorted(kept, ends)
            starts = np.union1d(starts, ends)
    except RowError:
        raise
    except (TypeError, ValueError, OverflowError):
        raise RowError("position_ids and seq_lengths must be flat lists of whole numbers.") from None
    return sorted({0, *np.minimum(starts, len(kept)).tolist(), len(kept)})


def _flat_list(value: Any, name: str) -> list[Any]:
    """Reads a list, also as a batch of one from `return_tensors`, or as the scalar tensors of `list(tensor)`."""
    items = as_list(value, name, "[1, 2, 3]")
    if len(items) == 1 and isinstance(items[0], list | tuple):
        items = list(items[0])
    if items and hasattr(items[0], "tolist"):
        return list(map(as_scalar, items))
    return items


def _column(fields: Fields, name: str, tokens: list[Any], tokens_name: str) -> list[Any] | None:
    value = fields.take(name)
    if is_blank(value):
        return None
    values = _flat_list(value, name)
    if len(values) != len(tokens):
        raise RowError(f"{name} has {len(values)} items for {len(tokens)} {tokens_name}. Give one for each.")
    return values


def _mask(fields: Fields, name: str, tokens: list[Any], tokens_name: str, *, default: int) -> list[Any]:
    values = _column(fields, name, tokens, tokens_name)
    if not values:
        return [default] * len(tokens)
    if any(value not in (0, 1) for value in values):
        raise RowError(f"{name} may hold only 0 and 1. Put other numbers in weights.")
    return values


FORMAT = Tokens
