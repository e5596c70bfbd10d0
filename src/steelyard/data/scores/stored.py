"""Turns the scores that are stored in a set's rows into the teacher's entries for its examples."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.rows.fields import BadRows, RowError, shown
from steelyard.data.rows.values import unpacked
from steelyard.data.scores.columns import LOGPROBS, TOKEN_IDS, TOP_LOGPROBS, TOP_TOKEN_IDS
from steelyard.data.scores.server import ServerToken, TokenTexts, server_tokens
from steelyard.data.store.table import Examples, arrays_of, columns_of, meta_of, place_of, select, with_entries
from steelyard.data.tokens.inference import end_tokens_of
from steelyard.errors import SteelyardError
from steelyard.example import Entries, Floats, Ints

TEACHER = "teacher"  # the name of the entries
_MAX_TOTAL = 1.02  # the most that a position's probabilities may sum to, since a server may have rounded them
_LOGPROB_TOLERANCE = 0.01  # between a token's own log-probability and its value among the top tokens
_MAX_PADDING_PROBABILITY = 0.5
_SHOWN_TOKENS = 5
_REMEDY = "Score the rows with this tokenizer and these settings on data, or set teacher."


class _Scores(NamedTuple):
    """The teacher's scores for a row's first weighted tokens."""

    logprobs: Floats  # [tokens]
    top: Ints  # [tokens, entries], where -1 is unused
    top_logprobs: Floats  # [tokens, entries]


def with_stored_scores(examples: Examples, tokenizer: Any, vocabulary: int, *, skip_bad_rows: bool) -> Examples:
    """Adds the `TEACHER` entries. A row whose scores do not match its weighted tokens is a bad row."""
    reader = _ScoreReader(tokenizer, vocabulary)
    starts = np.flatnonzero(np.diff(columns_of(examples)["row"], prepend=-1))
    bad = BadRows()
    kept: list[int] = []
    entries: list[Entries] = []
    has_scores = False
    for members in np.split(np.arange(len(examples)), starts[1:]):
        row = meta_of(examples, members[0])
        has_scores |= _has_scores(row)
        arrays = [arrays_of(examples, index) for index in members]
        positions = [np.flatnonzero(example.weights) for example in arrays]
        tokens = np.concatenate([example.tokens[at] for example, at in zip(arrays, positions, strict=True)])
        try:
            row_entries = reader.entries(row, tokens)
        except RowError as error:
            bad.add(place_of(examples, members[0]), error)
            continue
        kept += members.tolist()
        entries += _split_by_example(row_entries, positions)
    if not has_scores:
        raise SteelyardError(
            "objective: distill needs a teacher. Set teacher; or give rows from score with top_logprobs; or give "
            "rows with a server's logprobs, in a column of that name."
        )
    bad.finish(len(starts), skip=skip_bad_rows)
    return with_entries(select(examples, np.array(kept)), TEACHER, entries)


def _split_by_example(row_entries: Entries, positions: list[Ints]) -> list[Entries]:
    """Divides a row's entries among its examples. `positions` has the indices of each example's weighted tokens."""
    entries = []
    start = 0
    for at in positions:
        part = slice(start, start + len(at))
        tokens = row_entries.tokens[part]
        entries.append(Entries(at[: len(tokens)].astype(np.int32), tokens, row_entries.logprobs[part]))
        start += len(at)
    return entries


def _has_scores(row: Mapping[str, Any]) -> bool:
    return row.get(LOGPROBS) is not None or row.get("token_logprobs") is not None


class _ScoreReader:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._texts = TokenTexts(tokenizer)
        self._end_tokens = end_tokens_of(tokenizer)
        self._vocabulary = vocabulary

    def entries(self, row: Mapping[str, Any], tokens: Ints) -> Entries:
        """Returns the entries for a row's weighted `tokens`. The last tokens may have none."""
        if not len(tokens):
            return Entries.of_top([], [], [], np.zeros((0, 0)), np.zeros((0, 0)))
        if not _has_scores(row):
            raise RowError(f"it has no {LOGPROBS}. {_REMEDY}")
        try:
            is_ours = row.get(TOP_TOKEN_IDS) is not None
            scores = self._from_ids(row, tokens) if is_ours else self._from_texts(row, tokens)
            count = len(scores.logprobs)
            entries = Entries.of_top(np.arange(count), tokens[:count], *scores)
        except RowError:
            raise
        except (TypeError, ValueError, KeyError, IndexError, AttributeError, OverflowError):
            raise RowError(
                f"its {LOGPROBS} and {TOP_LOGPROBS} are in no known form. Give them as score or an OpenAI-compatible "
                "server returns them, with one item for each token."
            ) from None
        return self._checked(entries)

    def _from_ids(self, row: Mapping[str, Any], tokens: Ints) -> _Scores:
        stored = np.array(unpacked(row[TOKEN_IDS]), dtype=np.int64)
        count = min(len(stored), len(tokens))
        differing = np.flatnonzero(stored[:count] != tokens[:count]).tolist()
        if differing:
            raise self._mismatch(differing[0], self._texts.text_of(stored[differing[0]]), tokens)
        if len(stored) != len(tokens):
            raise _other_count(len(stored), tokens)
        logprobs = np.array(list(unpacked(row[LOGPROBS])), dtype=float)
        top_logprobs = np.array(list(unpacked(row[TOP_LOGPROBS])), dtype=float)
        top = np.array(list(unpacked(row[TOP_TOKEN_IDS])), dtype=np.int32)
        if logprobs.shape != stored.shape or top.shape != top_logprobs.shape or len(top) != len(stored):
            raise ValueError
        return _Scores(logprobs, top, top_logprobs)

    def _matched_server_tokens(self, row: Mapping[str, Any], tokens: Ints) -> list[ServerToken]:
        """Reads a server's tokens, and checks that they are the weighted `tokens`, apart from any end tokens."""
        stored = server_tokens(row)
        if stored[0].logprob is None and stored[0].text is not None:
            stored = self._without_context(stored, tokens)
        if not any(each.top for each in stored):
            raise RowError(f"it has no {TOP_LOGPROBS}. Set top_logprobs when you score it, or ask the server for them.")
        for index, (each, token) in enumerate(zip(stored, tokens.tolist(), strict=False)):
            if each.text is not None and not self._texts.is_token(each.text, token):
                raise self._mismatch(index, each.text, tokens)
        # A server may or may not list the token that ended the answer.
        if len(stored) == len(tokens) + 1 and self._is_end(stored[-1].text):
            stored.pop()
        unscored = tokens[len(stored) :].tolist()
        if len(stored) > len(tokens) or any(token not in self._end_tokens for token in unscored):
            raise _other_count(len(stored), tokens)
        return stored

    def _from_texts(self, row: Mapping[str, Any], tokens: Ints) -> _Scores:
        stored = self._matched_server_tokens(row, tokens)
        # If the teacher stopped by itself, unscored end tokens get probability 1. If it was cut off, they get no entry.
        count = len(stored) if row.get("finish_reason") == "length" else len(tokens)
        logprobs = np.zeros(count)
        top = np.full((count, max(len(each.top) for each in stored)), -1)
        top_logprobs = np.zeros(top.shape)
        for index, each in enumerate(stored):
            if each.logprob is None:
                raise RowError(f"its log-probability of weighted token {index:,} is null. {_REMEDY}")
            logprobs[index] = each.logprob
            is_inside = self._texts.is_inside_a_character(tokens, index)
            by_token = {self._texts.token_of(text, inside_a_character=is_inside): value for text, value in each.top}
            top_logprob = by_token.get(tokens[index], each.logprob)
            if each.text is None and abs(top_logprob - each.logprob) > _LOGPROB_TOLERANCE:
                raise self._mismatch(index, "another token", tokens)
            top[index, : len(by_token)] = list(by_token)
            top_logprobs[index, : len(by_token)] = list(by_token.values())
        return _Scores(logprobs, top, top_logprobs)

    def _without_context(self, echoed: list[ServerToken], tokens: Ints) -> list[ServerToken]:
        """Drops the context from a text that the server has echoed, and keeps the part that is weighted."""
        count = len(tokens)
        # Either side may lack the end token.
        if tokens[-1] in self._end_tokens:
            count -= 1
        if self._is_end(echoed[-1].text):
            count += 1
        return echoed[max(len(echoed) - count, 1) :]

    def _is_end(self, text: str | None) -> bool:
        return text is not None and any(self._texts.is_token(text, token) for token in self._end_tokens)

    def _checked(self, entries: Entries) -> Entries:
        """Refuses scores that are not a distribution, and drops the tokens that only pad the teacher's vocabulary."""
        is_used = entries.tokens >= 0
        with np.errstate(over="ignore"):
            probabilities = np.where(is_used, np.exp(entries.logprobs, dtype=float), 0)
        ordered = np.sort(entries.tokens, axis=1)
        has_repeat = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(axis=1)
        is_distribution = probabilities.sum(axis=1) <= _MAX_TOTAL  # false for NaN
        wrong = np.flatnonzero(~is_distribution | has_repeat).tolist()
        if wrong:
            raise RowError(
                f"its scores of weighted token {wrong[0]:,} are no log-probabilities of distinct tokens. {_REMEDY}"
            )
        is_padding = entries.tokens >= self._vocabulary
        lost = (probabilities * is_padding).sum(axis=1, keepdims=True)
        if (lost > _MAX_PADDING_PROBABILITY).any():
            raise RowError(f"its teacher would write tokens that this model lacks. {_REMEDY}")
        logprobs = (entries.logprobs - np.log1p(-lost)).astype(np.float32)
        return Entries(entries.at, np.where(is_padding, -1, entries.tokens), logprobs)

    def _mismatch(self, index: int, stored: str, tokens: Ints) -> RowError:
        before = "".join(map(self._texts.text_of, tokens[max(index - _SHOWN_TOKENS, 0) : index].tolist()))
        return RowError(
            f"weighted token {index:,}, after {shown(before)}, is {shown(self._texts.text_of(tokens[index]))}, but its "
            f"scores are those of {shown(stored)}. {_REMEDY}"
        )


def _other_count(stored: int, tokens: Ints) -> RowError:
    return RowError(f"it has scores for {stored:,} tokens, and {len(tokens):,} weighted tokens. {_REMEDY}")
