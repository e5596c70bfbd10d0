"""Reads a set's rows ahead of encoding, so that a holdout can be split off before anything is tokenised."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from steelyard.data.chat.messages import Conversation
from steelyard.data.encode import key_of
from steelyard.data.formats.formatter import Formatter
from steelyard.data.groups.holdout import Candidates, is_too_large, tasks_of
from steelyard.data.groups.ids import Flags, joined_groups
from steelyard.data.meaning import Answer, Meaning, chat_prompt_ids
from steelyard.data.readers.digest import RowsDigest
from steelyard.data.readers.opening import DataReader
from steelyard.data.reading import Purpose, RowReader, rollout_rows
from steelyard.data.rows.fields import BadRow, Row, RowError, RowWarnings, fields_of
from steelyard.data.store.cache import Arrays, cached_arrays
from steelyard.data.store.schema import digest
from steelyard.data.weights.pieces import text_of
from steelyard.data.weights.rewards import Reward, advantages
from steelyard.errors import SteelyardError
from steelyard.example import Ints
from steelyard.logging import without_warnings
from steelyard.settings.data import DataSettings

_ANSWER = np.dtype([("row", np.int64), ("prompt_id", np.uint64), ("has_prompt", bool), ("is_bad", bool)])


class RowSurvey(NamedTuple):
    """What a holdout needs to know about a set's rows. A bad row is not a candidate, and is reported later."""

    num_rows: int  # each rollout counts as one
    rows_digest: str
    candidates: Candidates


def survey_of(
    data_reader: DataReader, tokenizer: Any, config: Any, settings: DataSettings, purpose: Purpose, share: float
) -> RowSurvey:
    """Reads all rows, unless the result is in the cache. `share` is the share of the rows to hold out."""

    def read() -> Arrays:
        reader = RowReader(data_reader, Formatter(settings, tokenizer, config, RowWarnings()), purpose)
        survey = _Surveyor().survey(reader, RowsDigest(data_reader), settings, share)
        return {"num_rows": survey.num_rows, "rows_digest": survey.rows_digest, **survey.candidates._asdict()}

    with without_warnings():  # The same warnings are given later, when the rows are encoded.
        key = key_of(data_reader, tokenizer, config, settings, purpose, "survey", share)
        arrays = cached_arrays(key, read)
    candidates = Candidates(*(arrays[name] for name in Candidates._fields))
    return RowSurvey(int(arrays["num_rows"]), str(arrays["rows_digest"]), candidates)


class _Surveyor:
    """Goes through the rows of one set, once."""

    def __init__(self) -> None:
        self._num_rows = 0
        self._rewards: dict[int, Reward] = {}
        # Each item is a row's number, and the prompt id of one of its earlier trained replies.
        self._earlier_prompts: list[tuple[int, int]] = []

    def survey(self, reader: RowReader, rows_digest: RowsDigest, settings: DataSettings, share: float) -> RowSurvey:
        answers = np.fromiter(self._answers(reader, rows_digest.following(reader.rows())), _ANSWER)
        reward_group = np.full(len(answers), -1)
        if self._rewards:
            answers, reward_group = self._with_advantages(answers, settings)
        tasks = self._with_earlier_prompts(answers, tasks_of(answers["row"], reward_group), share)
        candidates = Candidates(answers["row"], tasks, answers["prompt_id"], answers["is_bad"] & answers["has_prompt"])
        return RowSurvey(self._num_rows, rows_digest.result(), candidates)

    def _answers(self, reader: RowReader, rows: Iterator[Row | BadRow]) -> Iterator[tuple[int, int, bool, bool]]:
        """Yields the fields of `_ANSWER` for each answer that would be trained."""
        for number, row in enumerate(rows):
            self._num_rows += 1
            try:
                read = reader(fields_of(row), row.place)
            except RowError:
                continue
            if read.reward:
                self._rewards[number] = read.reward
            for meaning, prompt_id in zip(read.meanings, read.prompt_ids, strict=True):
                if isinstance(meaning.context, Conversation) and meaning.context.trained_turns:
                    ids = chat_prompt_ids(meaning.context)
                    self._earlier_prompts += [(number, ids[turn]) for turn in meaning.context.trained_turns]
                for answer in meaning.answers:
                    weights = list(meaning.weights(answer))
                    if read.weight and any(weights):
                        is_bad = answer.is_rejected or read.weight < 0 or min(weights) < 0
                        yield number, prompt_id or _content_id(meaning, answer), prompt_id != 0, is_bad

    def _with_advantages(self, answers: Any, settings: DataSettings) -> tuple[Any, Ints]:
        """Leaves out the rollouts that have no advantage, and returns the others with their groups."""
        values = np.zeros(len(self._rewards))
        groups = np.zeros(len(self._rewards), dtype=np.int64)
        with suppress(SteelyardError):  # It is raised if no group has a signal.
            values, groups = advantages(list(self._rewards.values()), settings)
        rollout = np.searchsorted(list(self._rewards), answers["row"])
        answers["is_bad"] |= values[rollout] < 0
        is_trained = values[rollout] != 0
        return answers[is_trained], groups[rollout][is_trained]

    def _with_earlier_prompts(self, answers: Any, tasks: Ints, share: float) -> Ints:
        """Puts a chat in one task with the rows that are its beginning, unless many chats begin that way."""
        position_of_row = dict(zip(answers["row"].tolist(), range(len(answers)), strict=True))
        position_of_prompt = dict(zip(answers["prompt_id"].tolist(), range(len(answers)), strict=True))
        counts = Counter(prompt_id for _, prompt_id in self._earlier_prompts)
        links = []
        for row, prompt_id in self._earlier_prompts:
            if row in position_of_row and prompt_id in position_of_prompt:
                is_common = is_too_large(np.array([counts[prompt_id]]), share * len(answers), len(answers))[0]
                if not is_common:
                    links.append((position_of_row[row], position_of_prompt[prompt_id]))
        if not links:
            return tasks
        # Each link adds two extra entries, one in each of its tasks. The second grouping gives both the same number,
        # which joins the two tasks. Every real answer has a number of its own there.
        members = np.concatenate([tasks, tasks[np.ravel(links)]])
        linked = np.concatenate([np.arange(len(tasks)), len(tasks) + np.arange(2 * len(links)) // 2])
        return joined_groups(members, linked)[: len(tasks)]


def selected_rows(data_reader: DataReader, settings: DataSettings, chosen: Flags) -> DataReader:
    """Returns a reader of the chosen rows, numbered as in `RowSurvey`. It already applies `max_rows`."""

    def read(expected: Collection[str]) -> Iterator[Row | BadRow]:
        return compress(rollout_rows(data_reader, expected, settings), chosen.tolist())

    transform = f"{data_reader.transform} {settings.max_rows} {digest(chosen.tobytes())}"
    return replace(data_reader, read=read, transform=transform)


def _content_id(meaning: Meaning, answer: Answer) -> int:
    """Hashes a text that has no prompt, so that all its copies stay on the same side of the holdout."""
    if answer.tokenized:
        return digest(repr(answer.tokenized.tokens).encode())
    if isinstance(meaning.context, Conversation):
        return chat_prompt_ids(meaning.conversation_with(answer))[-1]
    return digest(text_of(answer.pieces).encode())
