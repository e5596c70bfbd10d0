"""Checks and truncates tokenised rows, stores them, and counts what happened to them."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from steelyard.data.groups.compare import with_answers_compared
from steelyard.data.rows.fields import BadRows, NoUsableRows, RowError, RowWarnings
from steelyard.data.store.builder import ExamplesBuilder
from steelyard.data.store.schema import EncodingStats, TokenizedExample
from steelyard.data.store.table import Examples
from steelyard.data.tokens.limits import Limits
from steelyard.data.tokens.quoted_eos import QUOTED_EOS
from steelyard.data.tokens.truncation import OUTCOMES, truncate
from steelyard.errors import counted
from steelyard.logging import warn
from steelyard.settings.data import DataSettings


class TokenizedAnswer(NamedTuple):
    branches: list[TokenizedExample]  # only a chat has several
    prompt_id: int
    was_tokenized: bool = True  # the user gave it as tokens
    identity: Hashable = None  # the same for consecutive rows that hold parts of one answer


class ExampleWriter:
    def __init__(
        self, builder: ExamplesBuilder, settings: DataSettings, tokenizer: Any, limits: Limits, vocabulary: int
    ) -> None:
        self.stats = EncodingStats(max_length=limits.tokens, max_source_length=limits.source)
        self.bad = BadRows()
        self._builder = builder
        self._settings = settings
        self._bos: int | None = tokenizer.bos_token_id
        self._eos: int | None = tokenizer.eos_token_id
        self._limits = limits
        self._vocabulary = vocabulary
        self._warnings = RowWarnings()
        self._first_long_rows: dict[str, str] = {}
        self._chats = 0
        self._last_identity: Hashable = None

    def add(self, place: str, meta: dict[str, Any], answers: list[TokenizedAnswer], reward_group: int = -1) -> None:
        """Adds a row. If one of its answers is dropped for its length, all are."""
        outcomes: set[str] = set()
        all_parts = []
        try:
            for answer in answers:
                parts = []
                for branch in answer.branches:
                    parts += self._cut(branch, outcomes)
                all_parts.append(parts)
        except RowError as error:
            self.bad.add(place, error)
            return
        if "drop" in outcomes:
            outcomes = {"drop"}
        for outcome in sorted(outcomes):
            self.stats.long_rows[outcome] = self.stats.long_rows.get(outcome, 0) + 1
            self._first_long_rows.setdefault(outcome, place)
        if "drop" in outcomes:
            self.stats.dropped_prompts.append(answers[0].prompt_id)
            return
        self._count_eos(place, answers)
        self._builder.add_row(place, meta)
        for answer, parts in zip(answers, all_parts, strict=True):
            chat = -1
            if len(answer.branches) > 1:
                chat = self._chats
                self._chats += 1
                # `cut_end` may have removed the only trained turn of a branch.
                parts = [part for part in parts if any(part.weights)] or parts[:1]
            if answer.identity is not None and answer.identity == self._last_identity:
                self._builder.reopen_answer()
            self._last_identity = answer.identity
            self._builder.add_answer(parts, answer.prompt_id, chat, reward_group)

    def finish(self) -> Examples:
        stats = self.stats
        self.bad.finish(stats.rows, skip=self._settings.skip_bad_rows)
        if self.bad.count + stats.long_rows.get("drop", 0) == stats.rows:
            raise NoUsableRows(f"Every row is longer than max_length ({self._limits}). Raise it, or change long_rows.")
        stats.skipped = self.bad.count
        for outcome, count in stats.long_rows.items():
            first = self._first_long_rows[outcome]
            warn(f"{counted(count, 'row')} over {self._limits}: {OUTCOMES[outcome]} (the first: {first}).")
        self._warnings.emit()
        return with_answers_compared([self._builder.finish(stats)])[0]

    def _cut(self, example: TokenizedExample, outcomes: set[str]) -> list[TokenizedExample]:
        """Returns the example's parts, and adds what was done to it to `outcomes`."""
        highest = max(max(example.tokens, default=0), max(example.source or (), default=0))
        if highest >= self._vocabulary:
            raise RowError(
                f"it holds token {highest}, but the model has {self._vocabulary:,}. After adding "
                "tokens, call model.resize_token_embeddings(len(tokenizer))."
            )
        if example.is_cut:
            outcomes.add("cut_turns")
        parts, applied = truncate(example, self._limits, self._settings.long_rows, self._bos, self._eos)
        outcomes.update(applied)
        return parts

    def _count_eos(self, place: str, answers: list[TokenizedAnswer]) -> None:
        examples = [example for answer in answers for example in answer.branches]
        for example in examples:
            self.stats.inner_eos += example.inner_eos
            if example.quoted_eos:
                self._warnings.place = place
                self._warnings.add(QUOTED_EOS)
        if answers[0].was_tokenized and not any(self._eos in example.tokens[1:] for example in examples):
            self.stats.tokenized_without_eos += 1
