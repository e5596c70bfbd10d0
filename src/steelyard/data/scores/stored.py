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
_MAX_TOTAL = 1.02  # of a position's probabilities, which a server may have rounded
_REMEDY = "Score the rows with this tokenizer and these settings on data, or set teacher."


class _Scores(NamedTuple):
    """Those of a row's first weighted tokens."""

    logprobs: Floats  # [tokens]
    top: Ints  # [tokens, entries], where -1 is unused
    top_logprobs: Floats  # [tokens, entries]


def with_stored_scores(examples: Examples, tokenizer: Any, vocabulary: int, *, skip_bad_rows: bool) -> Examples:
    """Adds the entries `TEACHER`. A row whose scores are not those of its weighted tokens is a bad row."""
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
        places = [np.flatnonzero(example.weights) for example in arrays]
        tokens = np.concatenate([example.tokens[at] for example, at in zip(arrays, places, strict=True)])
        try:
            of_row = reader.entries(row, tokens)
        except RowError as error:
            bad.add(place_of(examples, members[0]), error)
            continue
        kept += members.tolist()
        start = 0
        for at in places:
            part = slice(start, start + len(at))
            entry_tokens = of_row.tokens[part]
            entries.append(Entries(at[: len(entry_tokens)].astype(np.int32), entry_tokens, of_row.logprobs[part]))
            start += len(at)
    if not has_scores:
        raise SteelyardError(
            "objective: distill needs a teacher. Set teacher; or give rows from score with top_logprobs; or give "
            "rows with a server's logprobs, in a column of that name."
        )
    bad.finish(len(starts), skip=skip_bad_rows)
    return with_entries(select(examples, np.array(kept)), TEACHER, entries)


def _has_scores(row: Mapping[str, Any]) -> bool:
    return row.get(LOGPROBS) is not None or row.get("token_logprobs") is not None


class _ScoreReader:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._texts = TokenTexts(tokenizer)
        self._end_tokens = end_tokens_of(tokenizer)
        self._vocabulary = vocabulary

    def entries(self, row: Mapping[str, Any], tokens: Ints) -> Entries:
        """Returns the entries of a row's weighted `tokens`. The last of those may have none."""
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
        if differing := np.flatnonzero(stored[:count] != tokens[:count]).tolist():
            raise self._mismatch(differing[0], self._texts.text_of(stored[differing[0]]), tokens)
        if len(stored) != len(tokens):
            raise _other_count(len(stored), tokens)
        logprobs, top_logprobs = (np.array(list(unpacked(row[name])), dtype=float) for name in (LOGPROBS, TOP_LOGPROBS))
        top = np.array(list(unpacked(row[TOP_TOKEN_IDS])), dtype=np.int32)
        if logprobs.shape != stored.shape or top.shape != top_logprobs.shape or len(top) != len(stored):
            raise ValueError
        return _Scores(logprobs, top, top_logprobs)

    def _from_texts(self, row: Mapping[str, Any], tokens: Ints) -> _Scores:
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
        # The teacher stopped there, so the ending is trained as certain; but not if it was cut off.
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
            if each.text is None and abs(by_token.get(tokens[index], each.logprob) - each.logprob) > 0.01:
                raise self._mismatch(index, "another token", tokens)
            top[index, : len(by_token)] = list(by_token)
            top_logprobs[index, : len(by_token)] = list(by_token.values())
        return _Scores(logprobs, top, top_logprobs)

    def _without_context(self, echoed: list[ServerToken], tokens: Ints) -> list[ServerToken]:
        """Takes the last tokens of a text that the server has echoed, as many as are weighted."""
        count = len(tokens) - (tokens[-1] in self._end_tokens) + self._is_end(echoed[-1].text)
        return echoed[max(len(echoed) - count, 1) :]

    def _is_end(self, text: str | None) -> bool:
        return text is not None and any(self._texts.is_token(text, token) for token in self._end_tokens)

    def _checked(self, entries: Entries) -> Entries:
        """Refuses what is no distribution, and leaves out the tokens with which a teacher's vocabulary is padded."""
        is_used = entries.tokens >= 0
        with np.errstate(over="ignore"):
            probabilities = np.where(is_used, np.exp(entries.logprobs, dtype=float), 0)
        ordered = np.sort(entries.tokens, axis=1)
        has_repeat = ((ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)).any(axis=1)
        if wrong := np.flatnonzero(~(probabilities.sum(axis=1) <= _MAX_TOTAL) | has_repeat).tolist():
            raise RowError(
                f"its scores of weighted token {wrong[0]:,} are no log-probabilities of distinct tokens. {_REMEDY}"
            )
        is_padding = entries.tokens >= self._vocabulary
        lost = (probabilities * is_padding).sum(axis=1, keepdims=True)
        if (lost > 0.5).any():
            raise RowError(f"its teacher would write tokens that this model lacks. {_REMEDY}")
        logprobs = (entries.logprobs - np.log1p(-lost)).astype(np.float32)
        return Entries(entries.at, np.where(is_padding, -1, entries.tokens), logprobs)

    def _mismatch(self, index: int, stored: str, tokens: Ints) -> RowError:
        before = "".join(map(self._texts.text_of, tokens[max(index - 5, 0) : index].tolist()))
        return RowError(
            f"weighted token {index:,}, after {shown(before)}, is {shown(self._texts.text_of(tokens[index]))}, but its "
            f"scores are those of {shown(stored)}. {_REMEDY}"
        )


def _other_count(stored: int, tokens: Ints) -> RowError:
    return RowError(f"it has scores for {stored:,} tokens, and {len(tokens):,} weighted tokens. {_REMEDY}")
